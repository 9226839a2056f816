"""Encoders and a language model on separate ranks, which Megatron's bridges join in one pipeline.

Its stages pass dicts by module, and a bridge splits or joins the replicas' rows.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import schedules
from megatron.core.utils import unwrap_model
from torch import Tensor, nn

from mpcl.integrations.megatron import private
from mpcl.integrations.megatron.modules import Modules, scale_gradient, size_of
from mpcl.step import Key, Layout, Message, Step, patched
from mpcl.step.stage import Turn
from mpcl.validation import describe

_KINDS = {
    "p2p_communicator": "MultiModulePipelineCommunicator",
    "pg_collection": "MultiModuleProcessGroupCollection",
}


def modules_of(parts: Sequence[nn.Module], keywords: dict[str, Any]) -> Modules:
    # By name, as older versions lack one of the classes.
    kinds = [{x.__name__ for x in type(keywords.get(name)).__mro__} for name in _KINDS]
    are_given = [kind in found for kind, found in zip(_KINDS.values(), kinds, strict=True)]
    if not any(are_given):
        return Modules(parts, keywords)
    if private.BEFORE_0_21 or not all(are_given):
        raise ValueError(
            "modules on separate ranks need megatron-core 0.21, and both "
            + " and ".join(f"{name}={kind}(...)" for name, kind in _KINDS.items())
        )
    return SeparateModules(parts, keywords)


class SeparateModules(Modules):
    def __init__(self, parts: Sequence[nn.Module], keywords: dict[str, Any]) -> None:
        self._communicator = communicator = keywords["p2p_communicator"]
        self._grids, self._names = communicator.module_to_grid_map, [*communicator.rank_module_map]
        self._language = _language_model_of(communicator)
        super().__init__(parts, keywords)
        self.are_apart, self._is_encoder = True, self._language not in self._names
        self._stages, pp = communicator.total_stages, self.groups.pp
        # Megatron counts from the first stage, and so gives the shallower of two encoders more
        # warm-up than its bridge can take.
        later = size_of(self._grids[self._language], "pp") * self._is_encoder
        self._stage = self._stages - later - (pp.size() - pp.rank())
        self._outgoing = {
            bridge.src_module_name: bridge
            for bridge in communicator.bridge_comms
            if bridge.src_module_name in self._names and self.groups.is_last_stage()
        }
        self._splits: dict[tuple[Key, str], Sequence[int] | None] = {}
        self._factor = self._replicas(self._names[0]) / self._replicas(self._language)

    def adjust(self, layout: Layout) -> None:
        super().adjust(layout)
        layout.runs_loss &= not self._is_encoder
        layout.stage, layout.stages = self._stage, self._stages
        layout.in_flight, layout.everyone = self._stages - self._stage, dist.group.WORLD

    def check(self, step: Step) -> None:
        super().check(step)
        if step.towers:
            raise ValueError(
                "the bridges make all ranks one model, which leaves none for another tower. Pass "
                "the loss itself, without SeparateTowers."
            )
        name = self._keywords["pg_collection"].language_model_module_name
        if name != (wanted := None if self._is_encoder else self._language):
            raise ValueError(
                f"this rank's pg_collection needs language_model_module_name={wanted!r}."
            )
        configs = self._config, self._communicator.config
        if len(self._parts) > 1 or self._config.overlap_p2p_comm:
            raise ValueError(
                "modules on separate ranks have no virtual stages or overlap_p2p_comm."
            )
        if not all(x.variable_seq_lengths and x.pipeline_dtype for x in configs):
            raise ValueError(
                "modules on separate ranks need variable_seq_lengths=True and a pipeline_dtype, "
                "in the model's config and in the communicator's."
            )

    def meet(self, step: Step, loss_scale: Callable[[], Tensor | float]) -> None:
        scale = float(loss_scale()) if step.training else 1.0
        spans = step.meet(**step.counts._asdict(), scale=0 if self._is_encoder else scale)
        if spans["first"].varies or spans["once"].varies:
            raise ValueError(
                "the ranks differ in num_microbatches. Give every module the same, and scale "
                "micro_batch_size by its data-parallel size instead."
            )
        # Each module's optimizer has a loss scale of its own, which its own overflows lower.
        if self._config.grad_scale_func:
            self._factor *= scale / spans["scale"].high

    def schedule(self, usual: Callable[..., Any]) -> Callable[..., Any]:
        return schedules.forward_backward_pipelining_without_interleaving

    def message(self, device: torch.device) -> Message:
        language = None if self._is_encoder else super().message(device).specs[0][0]
        return _ByModule(self._communicator, self._outgoing, language, device)

    def received(self, tensors: list[Any]) -> list[Tensor]:
        """A bridge's tensor is no leaf, and in a forward-only run asks for no gradient."""
        (by_module,) = tensors
        for name, x in by_module.items():
            # The schedule reads the gradients from this very dict.
            by_module[name] = (x[0] if isinstance(x, list) else x).detach().requires_grad_()
        return list(by_module.values())

    def note_output(self, turn: Turn) -> None:
        """Fan-out splits the rows by a mark on the tensor, which a detached one has lost."""
        for name in self._outgoing if isinstance(turn.output, Mapping) else ():
            self._splits[turn.key, name] = private.bridge_message_split(turn.output.get(name))

    def sent(self, turn: Turn) -> Any:
        if turn.has_failed:  # its gradient may have another shape, or never come
            return {name: x.detach() for name, x in turn.result.items()}
        for name in self._outgoing:
            private.splitting_bridge_message(turn.result[name], self._splits[turn.key, name])
            scale_gradient(turn.result[name], self._factor)
        return turn.result

    @contextmanager
    def in_step(self) -> Iterator[None]:
        communicator = self._communicator
        with super().in_step(), ExitStack() as stack:
            stack.enter_context(private.replaced(type(communicator), "current_stage", self._stage))
            for bridge in communicator.bridge_comms:
                # For that the schedule would read the data itself, in either pass.
                stack.enter_context(private.replaced(bridge, "skip_shape_exchange", False))
                if not self._is_encoder and len(bridge.src_tp_leaders) > len(
                    bridge.dest_tp_leaders
                ):
                    stack.enter_context(_fanning_in(bridge))
            if self._replicas(self._names[0]) > size_of(self._grids[self._language], "dp"):
                for model in self._mimos:
                    stack.enter_context(private.without_bridge_splits(model))
            yield

    def _replicas(self, name: str) -> int:
        return size_of(self._grids[name], "dp", "cp")

    def _collection(self) -> Any:
        return self._keywords["pg_collection"][self._names[0]]

    def _collection_of(self, wrapper: nn.Module, schedules: Any) -> Any:
        return self._collection()

    def _composites(self) -> list[nn.Module]:
        return unwrap_model(list(self._parts))


def _language_model_of(communicator: Any) -> str:
    """Every rank has the same communicator, and so refuses alike."""
    grids, topology = communicator.module_to_grid_map, communicator.topology
    last = [name for name in grids if not topology[name]]
    if len(last) != 1 or any(list(topology[name]) not in ([], last) for name in grids):
        raise ValueError(
            f"the topology must be encoders that each feed one language model; got {topology}. "
            "Towers that meet only at the loss need no bridge: use mpcl.SeparateTowers."
        )
    ranks = {name: range(x.rank_offset, x.rank_offset + x.size) for name, x in grids.items()}
    # Encoders may share their ranks if they share their layout too.
    layouts = {(n in last, x.rank_offset, *x.shape, *x.dim_names): n for n, x in grids.items()}
    taken = sorted(rank for name in layouts.values() for rank in ranks[name])
    if taken != list(range(dist.get_world_size())):
        raise ValueError(
            "every rank must be in one module's grid, or in those of encoders with the same "
            f"shape; got {ranks}."
        )
    return last[0]


@contextmanager
def _fanning_in(bridge: Any) -> Iterator[None]:
    """It would split a gradient evenly among senders that had unequally many images."""
    axis = 0 if bridge.tensor_ndim == 2 else bridge.dim_mapping["b"]
    rows: deque[list[int]] = deque()

    def note(shapes: list[Any]) -> list[Any]:
        # A sender without an image, or with a fault, cannot know the width.
        full = max(shapes, key=math.prod)
        shapes = [x if math.prod(x) else (*full[:axis], 0, *full[axis + 1 :]) for x in shapes]
        if torch.is_grad_enabled():  # in the second pass
            rows.append([x[axis] for x in shapes])
        return shapes

    def splitting(send: Callable[..., Any]) -> Callable[..., Any]:
        def send_split(gradient: Tensor, *args: Any, **kwargs: Any) -> Any:
            # Only the leader of its tensor- and context-parallel peers has received.
            sizes = rows.popleft() if rows else None
            return send(
                private.splitting_bridge_message(gradient.contiguous(), sizes), *args, **kwargs
            )

        return send_split

    with ExitStack() as stack:
        stack.enter_context(private.receiving_shapes(bridge, note))
        for name in ("send_backward", "send_backward_recv_forward"):
            stack.enter_context(patched(bridge, name, splitting(getattr(bridge, name))))
        yield


class _ByModule(Message):
    """A tensor for each of this rank's modules. Its shape travels ahead of it.

    Args:
        bridges: by module, where the tensor leaves it.
        language: the shape of the language model's placeholder. An encoder's has no rows.
    """

    def __init__(
        self,
        communicator: Any,
        bridges: Mapping[str, Any],
        language: list[int] | None,
        device: torch.device,
    ) -> None:
        self._names, self._bridges = [*communicator.rank_module_map], bridges
        config, specs = communicator.config, []
        for bridge in map(bridges.get, self._names):
            shape = language or [0] * (bridge.tensor_ndim - 1 if bridge else 1) + [
                config.hidden_size
            ]
            specs.append((shape, bridge.comm_dtype if bridge else config.pipeline_dtype))
        super().__init__(specs, device, is_tuple=True)

    def check(self, output: Any) -> None:
        by_module = output if isinstance(output, dict) else {}
        if {name for name, x in by_module.items() if isinstance(x, Tensor)} != {*self._names}:
            raise ValueError(
                f"this stage must return a dict with a tensor for each of {self._names}; got "
                f"{describe(output)}. A MimoModel does after as_embedder."
            )
        for name, (_, dtype) in zip(self._names, self.specs, strict=True):
            x, bridge = by_module[name], self._bridges.get(name)
            # Between a module's stages, a last size of 1 marks a tensor of two dimensions.
            fits = x.ndim == bridge.tensor_ndim if bridge else x.ndim == 2 or x.shape[2:] > (1,)
            if x.dtype != dtype or x.ndim > 3 or not fits:
                raise ValueError(
                    f"{name!r} returned {x.dtype} of shape {list(x.shape)}, but the next stage "
                    f"receives {dtype} in {bridge.tensor_ndim if bridge else '2 or 3'} dimensions. "
                    "Set the communicator's pipeline_dtype, bridge_comm_dtypes or "
                    "module_output_ndim, which is 2 for a MimoModel's encoders."
                )
            if bridge and x.requires_grad and not bridge.requires_backward:
                raise ValueError(
                    f"{name!r} learns, but its bridge sends no gradient. Freeze it, or leave it "
                    "out of bridge_requires_backward."
                )

    def blank(self) -> Any:
        return dict(zip(self._names, super().blank(), strict=True))
