"""The state of the Adam inside an engine's optimizer, be it torch's or apex's."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MOMENTS = ("exp_avg", "exp_avg_sq")


def start(adam: Any, step: int, masters: Iterable[Tensor] | None = None) -> None:
    for master in masters or (x for group in adam.param_groups for x in group["params"]):
        adam.state[master] = {name: torch.zeros_like(master) for name in MOMENTS}
        if isinstance(adam, torch.optim.Adam | torch.optim.AdamW):
            place = master.device if adam.defaults["fused"] else "cpu"
            adam.state[master]["step"] = torch.tensor(float(step), device=place)
    for group in adam.param_groups:
        group["step"] = step  # apex counts by group


def steps(adam: Any) -> int:
    """Not always the job's: DeepSpeed skips some, and at stage 0 in bf16 begins with one."""
    counts = [state["step"] for state in adam.state.values() if "step" in state]
    return int(max(counts or [group.get("step", 0) for group in adam.param_groups]))


def state_of(adam: Any, master: Tensor, kind: str) -> Tensor:
    """A weight that never had a gradient has moments of zero."""
    if kind == "weight":
        return master.detach()
    return adam.state[master][kind] if adam.state.get(master) else torch.zeros_like(master)
