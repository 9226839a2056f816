"""Has DDP and FSDP2 reduce every gradient, whichever parameters a microbatch or rank used."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from mpcl.comm import GroupLike
from mpcl.step import private
from mpcl.step.output import copying_outputs
from mpcl.step.patch import patched
from mpcl.step.sequential import Collectives


class Replicas:
    """The DDP modules of one step.

    Left to itself, DDP expects the last forward to go through it and to reach every parameter.
    Here every forward runs under `no_sync`, and the reducer is armed just before the last backward.
    """

    def __init__(self, model: nn.Module) -> None:
        if any(map(private.is_composable_ddp, model.modules())):
            raise ValueError(
                "mpcl does not support the composable replicate(). "
                "Wrap the model in torch.nn.parallel.DistributedDataParallel."
            )
        self.wrappers = [m for m in model.modules() if isinstance(m, DistributedDataParallel)]
        self._parameters = {ddp: private.ddp_parameters(ddp) for ddp in self.wrappers}
        # The caller's own `no_sync` holds.
        self._syncing = [ddp for ddp in self.wrappers if ddp.require_backward_grad_sync]
        static = [ddp for ddp in self._syncing if ddp.static_graph]
        self.is_static = bool(static)
        # DDP records a static graph in its first backward, which fails under `no_sync`.
        self.records_graph = not all(map(private.has_recorded_graph, static))
        # Parameters that this rank gave no gradient, and DDP zeros or another rank's.
        self.unused: list[Tensor] = []

    def parameters(self) -> list[Tensor]:
        """Those that DDP reduces, and those that it was told to leave to the user."""
        found = [p for parameters in self._parameters.values() for p in parameters]
        for ddp in self.wrappers:
            found += [p for n, p in ddp.module.named_parameters() if n in ddp.parameters_to_ignore]
        return found

    def replicated(self) -> list[Tensor]:
        """Those whose gradient must end the same on all ranks of the first wrapper's group."""
        group = self.wrappers[0].process_group if self.wrappers else None
        plain = (x for x in self._syncing if x.process_group is group)
        return [p for x in plain if not private.has_comm_hook(x) for p in self._parameters[x]]

    def begin(self) -> None:
        """What DDP would communicate in a forward: the buffers, and its buckets' new order."""
        for ddp in self.wrappers:
            private.ddp_before_forward(ddp)
            ddp.require_forward_param_sync = False

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Surrounds a step."""
        self.begin()
        try:
            with ExitStack() as stack:
                for ddp in self.wrappers:
                    stack.enter_context(ddp.no_sync())
                yield
        except BaseException:
            for ddp in self.wrappers:
                private.reset_reducer(ddp)  # it may be waiting for a backward that will not come
                ddp.require_forward_param_sync = True
            raise
        for ddp in self.wrappers:
            ddp.require_forward_param_sync = ddp in self._syncing

    def reduce_static(self, surrogate: Tensor, backward: Callable[[Tensor], None]) -> None:
        """A static graph is the user's word that every microbatch uses the same parameters."""
        for ddp in self._syncing:
            ddp.require_backward_grad_sync = True
            surrogate = private.ddp_after_forward(ddp, surrogate)
            ddp.require_backward_grad_sync = ddp.require_forward_param_sync = False
        backward(surrogate)
        for ddp in self._syncing:
            private.check_reduced(ddp)

    def reduce(self, backward: Callable[[], None]) -> None:
        """Run the last backward, and reduce every parameter's gradient."""
        if not self._syncing:
            backward()
        for ddp in self._syncing:
            # Only the first overlaps with backward: two could interleave differently on each rank.
            self._reduce(ddp, backward if ddp is self._syncing[0] else lambda: None)

    def _reduce(self, ddp: DistributedDataParallel, backward: Callable[[], None]) -> None:
        parameters = self._parameters[ddp]
        missed = dict.fromkeys(parameters)
        without = dict.fromkeys(p for p in parameters if p.grad is None)

        def reached(parameter: Tensor) -> Callable[[Any, Any], None]:
            def hook(_: Any, gradients: Sequence[Tensor | None]) -> None:
                missed.pop(parameter, None)
                if gradients[0] is not None:
                    without.pop(parameter, None)

            return hook

        with ExitStack() as stack:
            with _learning(parameters):
                for p in parameters:
                    stack.enter_context(get_gradient_edge(p).node.register_hook(reached(p)))
                searches = ddp.find_unused_parameters
                ddp.reducer.prepare_for_backward([_Reach.apply(*parameters)] if searches else [])
            backward()
        if missed:
            # The user's hooks would get None.
            with _learning(list(missed)), private.without_hooks(missed):
                _Reach.apply(*missed).backward()
        self.unused += without


@contextmanager
def _learning(parameters: Sequence[Tensor]) -> Iterator[None]:
    """DDP waits for a parameter that was frozen after it was wrapped, too."""
    frozen = [p.requires_grad_() for p in parameters if not p.requires_grad]
    try:
        yield
    finally:
        for p in frozen:
            p.requires_grad_(False)


class _Reach(torch.autograd.Function):
    """A backward that runs the reducer's hooks, and gives the parameters no gradient."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class Shards:
    """The FSDP2 modules of one step. Each of `units` is a group of parameters gathered together."""

    def __init__(self, model: nn.Module) -> None:
        self.roots = list(_outermost(model))
        self._modules = [m for root in self.roots for m in root.modules() if _is_sharded(m)]
        self.units = list(dict.fromkeys(x for m in self._modules for x in private.fsdp_units(m)))
        for module in self._modules:
            average_by_sums(module)
        # A forward without a backward, as in evaluation, leaves the root whole.
        self.reshard()
        self._parameters = [p for unit in self.units for p in unit.fsdp_params]
        self._names = {p: name for name, p in model.named_parameters()} if self.units else {}
        # Parameters that had no gradient, and those of them that were reduced as zeros.
        self._without = {p for p in self._parameters if p.sharded_param.grad is None}
        self._zeroed: set[Any] = set()

    def group(self) -> GroupLike:
        # Experts may be sharded over fewer ranks than hold the batch.
        mesh = max((unit.mesh_info.mesh for unit in self.units), key=lambda mesh: mesh.size())
        if mesh.ndim == 1:
            return mesh.get_group()
        return (
            dist.group.WORLD if mesh.size() == dist.get_world_size() else private.mesh_group(mesh)
        )

    def parameters(self) -> list[Tensor]:
        return [p.sharded_param for p in self._parameters]

    def wholes(self, experts: bool = True) -> list[Tensor]:
        """The gathered parameters, which are the graphs' leaves."""
        most = max((unit.mesh_info.mesh.size() for unit in self.units), default=0)
        units = (x for x in self.units if experts or x.mesh_info.mesh.size() == most)
        found = (private.whole_parameter(p) for unit in units for p in unit.fsdp_params)
        return [x for x in found if x is not None]

    def unused(self) -> list[Tensor]:
        """Parameters that this rank gave no gradient, and FSDP2 zeros or another rank's."""
        return [p.sharded_param for p in self._zeroed & self._without]

    @contextmanager
    def watching(self, collectives: Collectives, skip: nn.Module | None) -> Iterator[None]:
        """Surrounds a step. `skip` copies its outputs already."""

        def pre_forward(index: int, run: Callable[..., Any], *args: Any) -> Any:
            collectives.note(index)
            result = run(*args)
            collectives.note_gathered(self._named_wholes(self.units[index]))
            return result

        def post_backward(index: int, run: Callable[..., Any], *args: Any) -> Any:
            if self._fill(self.units[index]):
                collectives.note(-2 - index)
            return run(*args)

        with ExitStack() as stack:
            for index, unit in enumerate(self.units):
                for wrapper in (pre_forward, post_backward):
                    method = functools.partial(wrapper, index, getattr(unit, wrapper.__name__))
                    stack.enter_context(patched(unit, wrapper.__name__, method))
            for module in self._modules:
                if module is not skip:
                    stack.enter_context(copying_outputs(module))
            try:
                yield
            except BaseException:
                # Left whole, a module would hide its sharded gradients from `zero_grad`.
                for unit in self.units:
                    unit.reshard()
                raise

    def take_forward_order(self) -> list[Any]:
        return [x for unit in self.units for x in private.take_forward_order(unit)]

    def placeholder(self, root: nn.Module) -> Tensor:
        """A loss that reaches no parameter, but has the root reduce as an output would."""
        value = torch.zeros((), device=self.units[0].device, requires_grad=True).clone()
        value.register_hook(private.fsdp_backward_hook(root))
        return value

    def reduce_leftovers(self) -> None:
        """A unit that reentrant checkpointing ran twice has reduced only its first gradient."""
        if any(unit.reduce_grads and any(map(_has_grad, unit.fsdp_params)) for unit in self.units):
            for root in self.roots:
                private.finish_fsdp_backward(root)

    def reshard(self) -> None:
        """As a backward does. A unit that stayed whole would miss the optimizer's update."""
        for unit in self.units:
            if unit.reshard_after_backward:
                unit.reshard()

    def check(self) -> None:
        """Refuse unless FSDP2 is as a plain step leaves it."""
        for unit in self.units:
            for p in unit.fsdp_params:
                name, whole = self._names.get(p.sharded_param), private.whole_parameter(p)
                if whole is not None and whole.requires_grad > p.sharded_param.requires_grad:
                    raise ValueError(
                        f"forward switches requires_grad of {name}, and FSDP2 would lose its "
                        "gradient. Let all that learns keep requires_grad=True, or use DDP."
                    )
                if unit.reshard_after_backward and not unit.is_sharded:
                    raise ValueError(
                        f"{name} was left gathered, so the next step would use its old value. "
                        "Run the sharded modules only inside the model's forward."
                    )

    def _named_wholes(self, unit: Any) -> Iterator[tuple[str, Tensor]]:
        for p in unit.fsdp_params:
            yield self._names.get(p.sharded_param, "a parameter"), p.unsharded_param

    def _fill(self, unit: Any) -> bool:
        """FSDP2 reduces only what has a gradient, which a skipped branch makes differ by rank."""
        used = {p for p in unit.fsdp_params if _has_grad(p)}
        if not (used or private.has_begun_backward(unit)):
            return False
        self._without -= used
        for p in unit.fsdp_params:
            if p not in used and p.sharded_param.requires_grad:
                p.unsharded_param.grad = torch.zeros_like(p.unsharded_param)
                self._zeroed.add(p)
        return True


def average_by_sums(module: Any) -> None:
    """For an FSDP2 module on the CPU: torch 2.8's gloo sums when it is asked to average."""
    if _is_sharded(module) and any(x.device.type == "cpu" for x in private.fsdp_units(module)):
        module.set_force_sum_reduction_for_comms(True)


def _has_grad(parameter: Any) -> bool:
    whole = private.whole_parameter(parameter)
    return whole is not None and not (
        whole.grad is None and parameter.unsharded_accumulated_grad is None
    )


def _is_sharded(module: nn.Module) -> bool:
    # A program that uses FSDP has imported it, and the others need not wait for that.
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return False
    if isinstance(module, fsdp.FullyShardedDataParallel):
        raise ValueError(
            "cached_backward does not support FullyShardedDataParallel. "
            "Shard the model with torch.distributed.fsdp.fully_shard."
        )
    return isinstance(module, fsdp.FSDPModule)


def _outermost(module: nn.Module) -> Iterator[nn.Module]:
    if _is_sharded(module):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child)
