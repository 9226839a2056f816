"""This rank's modules, each of which may have its own DDP and data-parallel size.

A `MimoModel`'s encoders and language model are such. Any other model is one module.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from megatron.core.distributed import finalize_model_grads
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import get_model_config, unwrap_model
from torch import Tensor, nn

from mpcl.integrations.megatron import private, settings
from mpcl.integrations.megatron.groups import Groups
from mpcl.integrations.megatron.message import MegatronMessage
from mpcl.integrations.megatron.mimo import is_mimo
from mpcl.step import Layout, Message, Step, patched
from mpcl.step.stage import Turn


class Modules:
    """Modules that share their ranks. `bridges.SeparateModules` are those that do not.

    Where modules are wrapped one by one, every wrapper ends with the mean over its own replicas,
    and a gradient is rescaled as it crosses into an encoder.
    """

    def __init__(self, parts: Sequence[nn.Module], keywords: dict[str, Any]) -> None:
        self._parts, self._keywords, self._config = parts, keywords, get_model_config(parts[0])
        self.groups = Groups.of(self._collection(), parts[0])
        self._mimos = [
            x for x in unwrap_model(list(parts)) if is_mimo(x) and not private.BEFORE_0_21
        ]
        self._inside = [module for model in self._composites() for module in model.modules()]
        self._inner = list(filter(private.is_data_parallel, self._inside))
        self.wrappers: list[Any] = [*filter(private.is_data_parallel, parts), *self._inner]
        # Whether the step, and not the schedule, normalises the gradients.
        self.are_apart = bool(self._inner)
        # The encoders whose data-parallel size is not the language model's, with that size.
        self._uneven: dict[nn.Module, int] = {
            model.modality_submodules[name]: size_of(bridge.src_grid, "dp")
            for model in self._mimos
            for (name, _), bridge in model.colocated_comms.items()
            if bridge.scale > 1
        }

    @property
    def replicated(self) -> list[nn.Module]:
        """The wrappers whose replicas are the data-parallel group's ranks."""
        return [x for x in self.wrappers if x not in self._uneven]

    def adjust(self, layout: Layout) -> None:
        if self._inner:
            layout.reduced = [x for wrapper in self.wrappers for x in wrapper.parameters()]
        if self._uneven:  # an encoder's collectives then cross the language model's replicas
            layout.lockstep_axes = [*layout.lockstep_axes, self.groups.dp]
        for config in self._configs():
            obstacle = settings.obstacle_to_keeping(config, self.wrappers)
            layout.cannot_keep = layout.cannot_keep or obstacle
            layout.dtypes = {*layout.dtypes, *settings.compute_dtypes(config)}

    def check(self, step: Step) -> None:
        found = [self.groups.tp.size(), self.groups.dp.size()]
        for bridge in (x for model in self._mimos for x in model.colocated_comms.values()):
            if (sizes := [size_of(bridge.dest_grid, axis) for axis in ("tp", "dp")]) != found:
                raise ValueError(
                    f"the language model's grid has the tensor- and data-parallel sizes {sizes}, "
                    f"but the schedule's groups have {found}. Pass the language model's groups to "
                    "the schedule, as pg_collection."
                )
        for config in self._configs():
            settings.refuse_in_any_module(config, not step.training)
            if step.training and self.are_apart and settings.weighs_by_tokens(config):
                raise ValueError(
                    "under calculate_per_token_loss, MoE's auxiliary loss needs one count of "
                    "tokens, which modules with a DDP each do not share. Set "
                    "calculate_per_token_loss=False."
                )
        for encoder, size in self._uneven.items() if step.training else ():
            if encoder not in self._inner and any(x.requires_grad for x in encoder.parameters()):
                raise ValueError(
                    f"an encoder has {size} replicas and the language model "
                    f"{self.groups.dp.size()}, so one DDP cannot reduce both. Wrap each of "
                    "modality_submodules and language_model in a DDP with its own pg_collection."
                )

    def meet(self, step: Step, loss_scale: Callable[[], Tensor | float]) -> None:
        """Once the step has started."""

    def schedule(self, usual: Callable[..., Any]) -> Callable[..., Any]:
        return usual

    def message(self, device: torch.device) -> Message:
        return MegatronMessage(self._config, self.groups, self._keywords, device)

    def received(self, tensors: list[Any]) -> list[Tensor]:
        """The leaves among what the schedule gives to `set_input_tensor`."""
        return [x for x in tensors if x is not None]

    def note_output(self, turn: Turn) -> None:
        """After each forward."""

    def sent(self, turn: Turn) -> Any:
        """What a stage before the last returns to the schedule."""
        return turn.result

    @contextmanager
    def in_step(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.are_apart and (own := self._config.finalize_model_grads_func):
                finalize = functools.partial(self._finalize, own)
                stack.enter_context(patched(self._config, "finalize_model_grads_func", finalize))
            for encoder, size in self._uneven.items():
                # MimoModel calls `forward` itself, which runs no hook.
                forward = _rescaling(encoder.forward, size / self.groups.dp.size())
                stack.enter_context(patched(encoder, "forward", forward))
            yield

    def _collection(self) -> Any:
        return self._keywords.get("pg_collection")

    def _collection_of(self, wrapper: nn.Module, schedules: Any) -> Any:
        return getattr(unwrap_model(wrapper), "pg_collection", None) or schedules

    def _composites(self) -> list[nn.Module]:
        """The models whose modules have configs, and may have wrappers, of their own."""
        return self._mimos

    def _configs(self) -> list[Any]:
        found = (vars(module).get("config") for module in self._inside)
        return list({id(x): x for x in found if isinstance(x, TransformerConfig)}.values())

    def _finalize(
        self, own: Callable[..., None], model: Any, tokens: Any, pg_collection: Any, **options: Any
    ) -> None:
        """Megatron's takes one module. The user's may normalise in any of several ways."""
        with ExitStack() as stack:
            for wrapper in self.wrappers:
                stack.enter_context(patched(wrapper, "scale_gradients", lambda _: None))
            if own is not finalize_model_grads:
                own(model, tokens, pg_collection=pg_collection, **options)
            for wrapper in self.wrappers if own is finalize_model_grads else ():
                own([wrapper], pg_collection=self._collection_of(wrapper, pg_collection), **options)
        for wrapper in self.wrappers:
            if wrapper.config.calculate_per_token_loss:  # it has summed
                replicas = self._uneven.get(wrapper, self.groups.dp.size() * self.groups.cp.size())
                device = torch.cuda.current_device()
                wrapper.scale_gradients(
                    torch.full((), 1 / replicas, dtype=torch.float64, device=device)
                )


def size_of(grid: Any, *axes: str) -> int:
    """Of a `HyperCommGrid`, which need not name an axis of one rank."""
    return math.prod(n for axis, n in zip(grid.dim_names, grid.shape, strict=True) if axis in axes)


def scale_gradient(x: Tensor | None, factor: float) -> None:
    if x is not None and x.requires_grad and factor != 1:
        x.register_hook(lambda gradient: gradient * factor)


def _rescaling(forward: Callable[..., Any], factor: float) -> Callable[..., Any]:
    def rescaling(*args: Any, **kwargs: Any) -> Any:
        scale_gradient(output := forward(*args, **kwargs), factor)
        return output

    return rescaling
