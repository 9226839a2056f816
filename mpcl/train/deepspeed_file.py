"""Fits a DeepSpeed file to the job, as Hugging Face's Trainer does.

"auto" takes the job's value, and any other value must agree with it.

DeepSpeed's schedulers take their first two steps at their lowest rate, which is usually 0. An
optimizer that is offloaded to the CPU is PyTorch's AdamW, not DeepSpeed's compiled one.
"""

import copy
import difflib
from typing import Any

from mpcl.train.config import Config
from mpcl.train.errors import JobError


def fit_to_job(config: Config, width: int = 0) -> dict[str, Any]:
    """What `deepspeed.initialize` gets beside the trainer's AdamW. `width` is the model's."""
    engine, adam, is_zero = config.engine, config.optimizer, config.engine.name == "zero"
    file = {key: x for key, x in engine.deepspeed.items() if x not in ("auto", {"enabled": "auto"})}
    file, is_bf16 = copy.deepcopy(file), engine.precision == "bf16"
    # Under ZeRO, DeepSpeed does see one microbatch: the rank's whole batch, which mpcl splits.
    calls = 1 if is_zero and file.get("gradient_accumulation_steps") == 1 else config.microbatches
    warmup = adam.warmup_steps
    # For each key: the setting that decides it, the value for "auto", and others that agree.
    agreed: dict[str, tuple[Any, ...]] = {
        "train_batch_size": ("batch.size", config.batch.size),
        "train_micro_batch_size_per_gpu": ("batch.microbatch", config.local_rows // calls),
        "gradient_accumulation_steps": ("batch.size and batch.microbatch", calls),
        "gradient_clipping": ("optimizer.clip", adam.clip),
        "bf16.enabled": ("engine.precision", is_bf16),
        "bfloat16.enabled": ("engine.precision", is_bf16),
        "fp16.enabled": ("", False),
        "amp.enabled": ("", False),
        "optimizer.type": ("", "adamw", "adam"),  # DeepSpeed's Adam decays as AdamW does
        "optimizer.params.adam_w_mode": ("", True),
        "optimizer.params.bias_correction": ("", True),
        "optimizer.params.amsgrad": ("", False),
        "optimizer.params.lr": ("optimizer.lr", adam.lr),
        "optimizer.params.betas": ("optimizer.beta1 and optimizer.beta2", [adam.beta1, adam.beta2]),
        "optimizer.params.eps": ("optimizer.eps", adam.eps),
        "optimizer.params.weight_decay": ("optimizer.weight_decay", adam.weight_decay),
        "scheduler.type": ("", "WarmupLR", "WarmupDecayLR", "WarmupCosineLR"),
        "scheduler.params.warmup_max_lr": ("optimizer.lr", adam.lr),
        "scheduler.params.warmup_num_steps": ("optimizer.warmup_steps", max(1, warmup), warmup),
        "scheduler.params.total_num_steps": ("steps", config.steps),
    }
    free = {
        "scheduler.params.warmup_min_lr": 0,
        "zero_optimization.reduce_bucket_size": width * width,
        "zero_optimization.stage3_prefetch_bucket_size": int(0.9 * width * width),
        "zero_optimization.stage3_param_persistence_threshold": 10 * width,
    }
    problems = []
    for key in (*agreed, *free):
        section, (*parents, name) = file, key.split(".")
        for parent in parents:
            if not isinstance(section := section.get(parent, {}), dict):
                raise JobError(f"engine.deepspeed.{key}: {parent} must be a section of settings")
        setting, *values = agreed.get(key) or ("", free[key])
        given = section.get(name)
        spelt = str(given).lower() if key == "optimizer.type" else given
        if given == "auto":
            section[name] = values[0]
        elif key in agreed and given is not None and spelt not in values:
            cause = f"the trainer has only {' or '.join(map(repr, values))}. Write that"
            cause = f"the job has {values[0]!r}. Change {setting}" if setting else cause
            problems.append(f'{key} is {given!r}, but {cause}, or write "auto" in its place')
    if "scheduler" in file and adam.min_lr:
        problems.append(
            "scheduler takes the place of optimizer.min_lr. Leave that unset, or keep the job's "
            "cosine with engine.deepspeed.scheduler=auto"
        )
    # DeepSpeed ignores a section that it does not know, and publishes no list of them all.
    known = {"data_types", *(key.partition(".")[0] for key in (*agreed, *free))}
    for key in engine.deepspeed.keys() - known:
        for match in difflib.get_close_matches(key.lower(), known, n=1, cutoff=0.8):
            problems.append(f"{key} is unknown to DeepSpeed; did you mean {match!r}?")
    if problems:
        raise JobError("\n".join(f"engine.deepspeed.{problem}" for problem in problems))
    # It only reorders the shards, but DeepSpeed then gives and takes the wrong weights' state.
    file.get("zero_optimization", {}).pop("round_robin_gradients", None)
    # Published files copy fp16's loss scaling into bf16, which has none.
    unused = ("loss_scale", "initial_scale_power", "hysteresis")
    bf16 = {key: x for key, x in file.get("bf16", {}).items() if not any(y in key for y in unused)}
    ours = ("optimizer", "fp16", "amp", "bfloat16", "gradient_accumulation_steps")
    return {key: x for key, x in file.items() if key not in ours} | {
        "train_batch_size": config.batch.size,
        "train_micro_batch_size_per_gpu": config.local_rows if is_zero else config.batch.microbatch,
        "gradient_clipping": adam.clip,
        "bf16": bf16 | {"enabled": is_bf16},
        "zero_force_ds_cpu_optimizer": False,
    }
