"""Measures the ways to take one SigLIP step on several microbatches."""

import copy
import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

import mpcl
from mpcl.losses import reference
from mpcl.step.checks import FIRST_AUDITS
from mpcl.step.graph import Graph
from mpcl.tools.bench import meters
from mpcl.tools.bench.report import Record
from mpcl.tools.bench.towers import Towers

Microbatches = Sequence[dict[str, Tensor]]
# The largest difference from one graph's gradient, relative to its norm.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 5e-2}
_LOSS = mpcl.SigLipLoss(group="local")


def _attention_flops(products: int, query: Sequence[int], *_: Any, **__: Any) -> int:
    return 2 * products * math.prod(query) * query[-2]


# What the counter has only for GPUs. Backward computes the scores again.
_CPU_ATTENTION = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: partial(_attention_flops, 2),
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: partial(
        _attention_flops, 5
    ),
}


class Way(NamedTuple):
    name: str
    run: Callable[[], object]
    model: Towers


def measure(model: Towers, rows: int, microbatches: int, repeats: int) -> list[Record]:
    """A record for each way. Its ratios are to plain accumulation on the same model."""
    device = model.bias.device
    meters.keep_freed_memory()
    ways = _ways(model, [model.pairs(rows // microbatches) for _ in range(microbatches)])
    for _ in range(FIRST_AUDITS):  # after which a step is an ordinary one
        for way in (way for way in ways if way.name.endswith("mpcl")):
            way.run()
    records = {way: _inspect(way) for way in ways}
    _compare_gradients(records, _TOLERANCE[model.dtype])
    sound = [way for way in ways if not records[way]["problem"]]
    # In turns, so that a change in the machine's speed touches all alike.
    times: dict[Way, list[float]] = {way: [] for way in sound}
    for _ in range(repeats):
        for way in sound:
            _reset(way.model)
            times[way].append(meters.seconds(way.run, device))
    for way in sound:
        plain = next(x for x in sound if x.model is way.model)
        ratios = (x / y for x, y in zip(times[way], times[plain], strict=True))
        records[way] |= {
            "seconds": statistics.median(times[way]),
            "all_seconds": times[way],
            "time_ratio": statistics.median(ratios),
            "flops_ratio": records[way]["flops"] / records[plain]["flops"],
        }
    setting = {"rows": rows, "microbatches": microbatches, **model.shape._asdict()}
    setting["threads"] = torch.get_num_threads()
    dtype = str(model.dtype).removeprefix("torch.")
    return [{**setting, "dtype": dtype, **record} for record in records.values()]


def _ways(model: Towers, pairs: Microbatches) -> list[Way]:
    images, texts = ([{name: x[name]} for x in pairs] for name in ("images", "texts"))
    half = len(pairs) // 2
    with Graph(model.bias.device, model.buffers()) as graph:
        _output = model(**pairs[0])  # which holds the graph until it is measured
    size = f"{math.ceil((half + 0.5) * graph.size / 2**20)}MiB"
    # Models of their own, since switching `requires_grad` would make each step an audit.
    frozen, recomputed = copy.deepcopy(model), copy.deepcopy(model)
    frozen.image.requires_grad_(False)
    recomputed.recomputes = True

    def ours(name: str, model: Towers, given: Microbatches = pairs, **options: Any) -> Way:
        return Way(name, partial(mpcl.cached_backward, model, _LOSS, given, **options), model)

    def common(prefix: str, model: Towers) -> list[Way]:
        return [
            Way(f"{prefix}accumulation", partial(_accumulate, model, pairs), model),
            Way(f"{prefix}one graph", partial(_one_graph, model, pairs), model),
            ours(f"{prefix}mpcl", model),
            ours(f"{prefix}mpcl keep=0", model, keep=0),
        ]

    return [
        *common("", model),
        *(ours(f"mpcl keep={keep}", model, keep=keep) for keep in (half, size, "all")),
        ours("mpcl once", model, texts, once=images, keep=0),
        *common("frozen: ", frozen),
        ours("frozen: mpcl keep=0MiB", frozen, [*images, *texts], keep="0MiB"),
        *common("recomputed: ", recomputed),
    ]


def _accumulate(model: Towers, pairs: Microbatches) -> None:
    """The step that mpcl is compared with. Its negatives are only one microbatch."""
    for microbatch in pairs:
        (reference.siglip_loss(**_wide(model(**microbatch))) / len(pairs)).backward()


def _one_graph(model: Towers, pairs: Microbatches) -> None:
    """The right gradient in one pass, which keeps every microbatch's activations."""
    outputs = [_wide(model(**microbatch)) for microbatch in pairs]
    joined: Any = {name: torch.cat([x[name] for x in outputs]) for name in _LOSS.positional[:2]}
    reference.siglip_loss(**outputs[0] | joined).backward()


def _wide(output: dict[str, Tensor]) -> dict[str, Any]:
    return {name: x.float() for name, x in output.items()}


def _reset(model: Towers) -> None:
    # The gradients exist already, and do not count as the step's memory.
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None


def _inspect(way: Way) -> Record:
    """Everything but the time."""
    record: Record = {"contender": way.name, "problem": None}
    model = way.model
    try:
        _reset(model)
        with FlopCounterMode(display=False, custom_mapping=_CPU_ATTENTION) as counter:
            way.run()
        _reset(model)
        record["peak_bytes"] = meters.peak_tensor_bytes(way.run, model.bias.device)
    except torch.OutOfMemoryError:
        return record | {"problem": "out of memory"}
    gradients = [p.grad.flatten().cpu() for p in model.parameters() if p.grad is not None]
    return record | {"flops": counter.get_total_flops(), "gradient": torch.cat(gradients)}


def _compare_gradients(records: dict[Way, Record], tolerance: float) -> None:
    expected = None
    for way, record in records.items():
        gradient = record.pop("gradient", None)
        if way.name.endswith("one graph"):
            expected = gradient
        elif "mpcl" in way.name and gradient is not None and expected is not None:
            record["error"] = float((gradient - expected).norm() / expected.norm())
            if not record["error"] <= tolerance:
                record["problem"] = "its gradient is not one graph's"
