"""Puts a loss's state into Megatron-LM's checkpoints."""

import copy
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from megatron.core import parallel_state
from torch import nn

from mpcl.comm import Peers, resolve
from mpcl.integrations.megatron import private
from mpcl.step.loss_state import load_saved_state, state_to_save
from mpcl.step.whole_batch import WholeBatch

# On the checkpoint's `args`, which every format of Megatron's stores whole and gives back.
_ATTRIBUTE = "mpcl_loss_state"


@contextmanager
def carrying_state(loss: object, rebound: Callable[[Any, Any], Any]) -> Iterator[None]:
    """`rebound(old, new)` is a block in which every module has `new` in place of `old`."""
    has_state = isinstance(loss, WholeBatch) or (isinstance(loss, nn.Module) and loss.state_dict())
    if not (has_state and importlib.util.find_spec("megatron.training")):
        yield
        return
    checkpointing = importlib.import_module("megatron.training.checkpointing")
    save, generate, load = private.checkpoint_functions(checkpointing)
    saving: dict[str, Any] = {}

    def save_checkpoint(*args: Any, **kwargs: Any) -> Any:
        """All ranks come here, but in the "torch" format only some go on to make a state dict."""
        stages = resolve(kwargs.get("pp_group") or parallel_state.get_pipeline_model_parallel_group)
        saving.update(state_to_save(loss, _replicas(kwargs.get("dp_group")), stages))
        try:
            return save(*args, **kwargs)
        finally:
            saving.clear()

    def generate_state_dict(*args: Any, **kwargs: Any) -> Any:
        state = generate(*args, **kwargs)
        if saving:
            state["args"] = copy.copy(state["args"])
            setattr(state["args"], _ATTRIBUTE, dict(saving))
        return state

    def load_base_checkpoint(*args: Any, **kwargs: Any) -> Any:
        state, _, is_release, *_ = result = load(*args, **kwargs)
        stored = getattr((state or {}).get("args"), _ATTRIBUTE, None)
        # A first look reads only the settings, and fine-tuning starts from the weights alone.
        if stored and not (kwargs.get("rank0") or kwargs.get("finetune") or is_release):
            load_saved_state(loss, stored, _replicas(None))
        return result

    with (
        rebound(save, save_checkpoint),
        rebound(generate, generate_state_dict),
        rebound(load, load_base_checkpoint),
    ):
        yield


def _replicas(group: Any) -> Peers:
    return resolve(group or parallel_state.get_data_parallel_group)
