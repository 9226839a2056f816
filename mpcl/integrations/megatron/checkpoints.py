"""Puts a loss's state into the checkpoints of Megatron-LM and Megatron-Bridge."""

import copy
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state
from torch import nn

from mpcl.comm import Peers, gather_objects, resolve
from mpcl.extras import require
from mpcl.integrations.megatron import private
from mpcl.step import patched
from mpcl.step.loss_state import load_saved_state, state_of_rank, state_to_save
from mpcl.step.whole_batch import WholeBatch

# On Megatron-LM's `args` and on Bridge's `TrainState`, which every format stores and gives back.
_ATTRIBUTE = "mpcl_loss_state"
_BRIDGE = "megatron.bridge.training.checkpointing"
# Its `(old, new)` is a block in which every module has `new` in place of `old`.
_Rebound = Callable[[Any, Any], Any]


@contextmanager
def carrying_state(loss: object, rebound: _Rebound) -> Iterator[Callable[[], None]]:
    """Yields a check to run before each step."""
    has_state = isinstance(loss, WholeBatch) or (isinstance(loss, nn.Module) and loss.state_dict())
    # Bridge is slow to import, and a program that has it installed may not use it.
    has_bridge = "megatron.bridge" in sys.modules

    def check() -> None:
        if has_state and not has_bridge and _BRIDGE in sys.modules:
            raise RuntimeError(
                "Megatron-Bridge was imported inside mpcl's install(), so its checkpoints would "
                "lack the loss's state. Import megatron.bridge before the block."
            )

    with ExitStack() as stack:
        if has_state and importlib.util.find_spec("megatron.training"):
            stack.enter_context(_in_megatron_lm(loss, rebound))
        if has_state and has_bridge:
            stack.enter_context(_in_bridge(loss, rebound))
        yield check


@contextmanager
def _in_megatron_lm(loss: object, rebound: _Rebound) -> Iterator[None]:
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


@contextmanager
def _in_bridge(loss: object, rebound: _Rebound) -> Iterator[None]:
    bridge = importlib.import_module(_BRIDGE)
    require("megatron-bridge", bridge, "save_checkpoint load_checkpoint TrainState")
    save, load, kind = bridge.save_checkpoint, bridge.load_checkpoint, bridge.TrainState
    get_state, set_state = kind.state_dict, kind.load_state_dict
    saving: dict[str, Any] = {}

    def save_checkpoint(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(save).bind(*args, **kwargs).arguments
        groups = _bridge_groups(given)
        state = state_to_save(loss, resolve(groups.dp), resolve(groups.pp))
        saving.update(_of_language_model(state, _has_language_model(given)))
        try:
            return save(*args, **kwargs)
        finally:
            saving.clear()

    def state_dict(self: Any) -> dict[str, Any]:
        return get_state(self) | ({_ATTRIBUTE: dict(saving)} if saving else {})

    def load_state_dict(self: Any, state: dict[str, Any]) -> None:
        """Rank 0 reads it, and sends the whole object to the others."""
        set_state(self, state)
        setattr(self, _ATTRIBUTE, state.get(_ATTRIBUTE))

    def load_checkpoint(*args: Any, **kwargs: Any) -> Any:
        result = load(*args, **kwargs)
        given = inspect.signature(load).bind(*args, **kwargs).arguments
        # Fine-tuning reads no TrainState.
        stored = getattr(given["state"].train_state, _ATTRIBUTE, None)
        if stored and _has_language_model(given):
            load_saved_state(loss, stored, resolve(_bridge_groups(given).dp))
        return result

    with (
        rebound(save, save_checkpoint),
        rebound(load, load_checkpoint),
        patched(kind, "state_dict", state_dict),
        patched(kind, "load_state_dict", load_state_dict),
    ):
        yield


def _bridge_groups(given: dict[str, Any]) -> Any:
    utils = importlib.import_module("megatron.bridge.training.utils.pg_utils")
    return given.get("pg_collection") or utils.get_pg_collection(given["model"])


def _has_language_model(given: dict[str, Any]) -> bool:
    """Under MIMO and `use_dist_train` an encoder has ranks of its own, which run no loss."""
    dist_train = getattr(given["state"].cfg.model, "dist_train", None)
    is_vision = not getattr(dist_train, "has_language_module", True)
    return given.get("module_name") in (None, "language") and not is_vision


def _of_language_model(state: dict[str, Any], has_it: bool) -> dict[str, Any]:
    """Rank 0 writes, and may be an encoder's."""
    world = resolve(dist.group.WORLD)
    source = gather_objects(world, has_it).index(True)
    return state_of_rank(world, source, state) if source else state


def _replicas(group: Any) -> Peers:
    return resolve(group or parallel_state.get_data_parallel_group)
