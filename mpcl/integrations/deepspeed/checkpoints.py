"""Puts a loss's state into DeepSpeed's checkpoints.

`load_checkpoint` has run before mpcl sees the engine, and keeps neither its path nor its
`client_state`. So the state travels in the optimizer's first group, which it does restore.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from deepspeed import DeepSpeedEngine
from torch import Tensor, nn

from mpcl.comm import resolve
from mpcl.step.loss_state import is_state_of, load_saved_state, state_to_save
from mpcl.step.private import version

_KEY = "mpcl_loss_state"


@contextmanager
def carrying_state(engine: DeepSpeedEngine, loss: object) -> Iterator[None]:
    """Give the block's loss what a checkpoint has brought, and have the next ones take its state.

    Steps may take turns between several losses, of which one may have state that advances.
    """
    if not isinstance(loss, nn.Module) or engine.basic_optimizer is None:
        yield
        return
    stored = _group(engine).get(_KEY)
    if is_loaded := stored is not None and is_state_of(loss, stored):
        load_saved_state(loss, stored, resolve(engine.data_parallel_group))
    before = {x: version(x) for x in loss.buffers()}
    yield
    holders = _holders(loss)
    if not holders:
        return
    advancing = {
        m for m, buffers in holders.items() if any(before.get(x) != version(x) for x in buffers)
    }
    if not isinstance(engine.save_checkpoint, _SaveCheckpoint):
        engine.save_checkpoint = _SaveCheckpoint(engine)
    save = engine.save_checkpoint
    is_anothers = stored is not None and not is_loaded
    if advancing and (is_anothers or (save.advancing and save.advancing.isdisjoint(holders))):
        raise ValueError(
            "the engine or its checkpoint holds the state of another loss, and has room for one. "
            "Put both losses in one nn.Module that chooses between them, or resume with "
            "load_optimizer_states=False."
        )
    if is_loaded:
        del _group(engine)[_KEY]
    if advancing or not save.advancing:
        save.loss, save.advancing = loss, advancing


class _SaveCheckpoint:
    def __init__(self, engine: DeepSpeedEngine) -> None:
        self._engine, self._save = engine, engine.save_checkpoint
        self.loss: object = None
        self.advancing: set[nn.Module] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        group, replicas = _group(self._engine), resolve(self._engine.data_parallel_group)
        # One that is there has been loaded since its loss's last step, and is the newer.
        state = _KEY not in group and state_to_save(self.loss, replicas)
        if not state:
            return self._save(*args, **kwargs)
        group[_KEY] = state
        try:
            return self._save(*args, **kwargs)
        finally:
            del group[_KEY]


def _group(engine: DeepSpeedEngine) -> dict[str, Any]:
    return engine.basic_optimizer.param_groups[0]


def _holders(loss: nn.Module) -> dict[nn.Module, list[Tensor]]:
    """Without the bare modules in which stored queues wait, or a SwAV that only counts."""
    modules = (m for m in loss.modules() if type(m) is not nn.Module)
    buffers = {m: list(m.buffers(recurse=False)) for m in modules if getattr(m, "has_state", True)}
    return {m: own for m, own in buffers.items() if own}
