"""Describes a job in words, from its config alone."""

from mpcl.train.config import Config


def describe(config: Config, more: dict[str, str] | None = None) -> str:
    engine, batch = config.engine, config.batch
    name = {
        "megatron": "Megatron",
        "zero": f"DeepSpeed ZeRO-{engine.zero_stage}",
        "pipeline": f"DeepSpeed pipeline with ZeRO-{engine.zero_stage}",
    }[engine.name]
    together = batch.size if batch.negatives == "batch" else batch.microbatch * engine.replicas
    towers = "; ".join(
        f"{tower} tower of depth {size.depth}, width {size.width}"
        for tower, size in config.towers.items()
    )
    lines = {
        "job": f"{config.loss.name} on {config.data.train}, {config.steps} steps",
        "model": config.model.pretrained or towers,
        "engine": f"{name}, {engine.precision}",
        "ranks": f"{engine.ranks} = {engine.stages} pipeline × {engine.replicas} data-parallel",
    }
    if engine.name == "megatron" and engine.deepspeed:
        lines["engine"] += "; it ignores engine.deepspeed"
    elif isinstance(scheduler := engine.deepspeed.get("scheduler"), dict) and "type" in scheduler:
        lines["engine"] += f"; the rate follows the file's {scheduler['type']}"
    for stage in range(engine.stages):
        first, last = stage * engine.replicas, (stage + 1) * engine.replicas - 1
        lines[f"stage {stage}"] = f"ranks {first} to {last}" if last > first else f"rank {first}"
    lines["batch"] = (
        f"{batch.size} = {engine.replicas} data-parallel × {config.microbatches} microbatches "
        f"× {batch.microbatch} rows; the loss sees {together} rows at once"
    )
    lines["output"] = config.output
    return "\n".join(f"{key:<8} {value}" for key, value in (lines | (more or {})).items())
