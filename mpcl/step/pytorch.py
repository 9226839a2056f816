"""The step in plain PyTorch, under DDP and under FSDP2."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mpcl.comm import Span
from mpcl.step import private
from mpcl.step.keep import Keep
from mpcl.step.layout import Key, Layout
from mpcl.step.objective import LossLike
from mpcl.step.output import Outputs
from mpcl.step.replay import ReplayTolerance
from mpcl.step.replicas import highest
from mpcl.step.sequential import Engine, run_step
from mpcl.step.step import Step
from mpcl.step.wrappers import Replicas, Shards

# In half precision `.grad` takes this many terms before it is moved to the total.
_TERMS = 8
# What DeepSpeed's optimizers leave on a parameter.
_DEEPSPEED_MARKS = frozenset(["ds_id", "param_idx_in_group", "_hp_mapping"])


def cached_backward(
    model: nn.Module,
    loss: LossLike,
    chunks: Iterable[Any],
    *,
    keep: Keep = "auto",
    once: Iterable[Any] = (),
    outputs: Outputs = None,
    scaler: torch.amp.GradScaler | None = None,
    replay_tolerance: ReplayTolerance = "auto",
) -> Tensor:
    """Add the gradient of the whole batch's loss to `.grad`, one microbatch at a time.

    It takes the place of the forward, the loss and `backward()`, and every rank calls it. The batch
    is all microbatches of all ranks. Each microbatch either keeps its graph until the loss is
    known, or runs forward a second time with the same random state. That replay is gradient caching
    (Gao et al., 2021, arXiv:2101.06983).

    Args:
        model: A module that maps a microbatch to the loss's arguments. It returns a tuple of the
            positional ones, or a dict with some or all of them by name. Features, `[rows, width]`,
            are joined over the microbatches, and the scale and the bias are averaged. The module
            may be, or hold, DDP and FSDP2 modules, compiled or not. A loss's `group=None` then
            stands for their group.
        loss: An mpcl loss, or a function inside [`mpcl.whole_batch`][]. Any other callable gets,
            for each argument, a list of the microbatches' values.
        chunks: This rank's microbatches. A tuple runs as `model(*x)`, a dict as `model(**x)`, and
            anything else, a list included, as `model(x)`. Ranks may pass different numbers of them,
            but at least one, which may have no rows. The iterable is read once. An iterator's
            microbatches are copied, since it may reuse its tensors, and a list's are not.
        keep: How many microbatches keep their graph, and so run forward only once. It trades memory
            for time, and never changes the gradient. `"auto"` keeps as many as memory safely
            allows. You can also pass a count, `"all"`, or a size for each rank such as `"12GiB"`,
            in units from `B` to `TB` or `TiB`. A rank's only microbatch is always kept.
        once: More microbatches, which give only the loss's first argument: SigLIP's images or a
            retrieval loss's queries. Each runs forward and backward once, and keeps nothing. The
            loss must be `SigLipLoss`, `RetrievalLoss` without `all_pairs` or further directions, or
            `MatryoshkaLoss` around either, and not a subclass with its own `forward`. If one rank
            has such a microbatch, every rank must have one.
        outputs: A function `outputs(output, microbatch)` that returns the loss's arguments, for a
            model that returns something else. It may read the model's parameters, even sharded
            ones.
        scaler: A gradient scaler. The gradients are scaled as by `scaler.scale(loss).backward()`,
            so go on with `scaler.step` and `scaler.update`.
        replay_tolerance: How far a replay's output may be from the first forward's, relative to its
            norm, before the step raises [`mpcl.ReplayError`][]. `None` turns the check off.
            `"auto"` goes by the narrowest dtype among the output, the parameters and autocast: it
            is 1e-9 for float64, 1e-4 for float32, 4e-3 for float16 and TF32, and 2e-2 for bfloat16.
            Outputs that are not finite pass, since a loss scaler must see them.

    Returns:
        The loss of the whole batch, as a detached scalar that is the same on every rank.

    These details hold for what the model returns:

    - An argument may nest tensors in tuples, lists, dicts and dataclasses. Token features are
      padded to one length before they are joined.
    - `"microbatch_loss": {name: (sum, count)}` adds a term to the loss. A term may come from some
      microbatches only, and `None` stands for none. Every rank returns the same names.
    - `"report": {name: number}` is averaged into `loss.stats`. A value of `None` leaves that
      microbatch out of the mean.
    - Under `once`, if a query has several passages, return `passage_counts` beside the passages.

    These hold for `keep`:

    - On a GPU a graph's size is what the allocator holds after its forward. On a CPU it is what
      autograd saved.
    - Each rank may have its own `keep`, but under `"auto"` all replicas replay whatever any of them
      must.
    - In its first two steps `"auto"` keeps no graph beside `once`. Without a pipeline it then keeps
      none for an unsharded model over 1 GiB either.
    - Rank 0 logs once what it kept, to the logger `"mpcl"`. That is a warning under `"auto"`, and
      has the level `INFO` otherwise.
    - From the third step `"auto"` uses the device's free memory, less what a step needs and a
      margin of 15% or at least 2 GiB. On a CPU it uses 2 GiB for each rank. No graph outlives its
      step.
    - If the first pass runs out of memory, the step drops its graphs and tries again, and later
      steps keep half as much. Under FSDP2, ZeRO 3 and tensor parallelism it cannot try again, so
      the margin is 25%, and all ranks keep the same number of graphs.
    - A microbatch that runs only a frozen tower builds no graph, so it runs once under `"auto"` or
      any size, even `"0B"`.

    These hold for the gradients:

    - DDP broadcasts its buffers once in a step. A microbatch may miss parameters, with or without
      `find_unused_parameters`, and one that no rank used keeps `grad=None`. With `static_graph`,
      the first step synchronises every microbatch.
    - A parameter that no wrapper reduces is averaged over the ranks. It is left to you if it
      differs between them, if DDP is told to ignore it, or under `grad_reduction="sum"`.
    - Every rank must use the same parameters from outside the model. They are matched by their
      values, so two heads that each run on one rank look like one head that differs between ranks.
    - Past 8 microbatches, half-precision gradients are summed with compensation, which takes one
      more copy of them.
    - FSDP2 reduces the gradients after every microbatch, so they stay sharded.
    - Activation checkpointing needs `use_reentrant=False` if a layer runs twice in one forward, as
      a shared encoder does. Otherwise DDP, ZeRO 2 and 3, and the FSDP2 of torch 2.8 raise an error.

    Examples:
        >>> class Towers(torch.nn.Linear):
        ...     def forward(self, images, texts):  # returns the loss's arguments
        ...         return super().forward(images), super().forward(texts), 10.0
        >>> model, images, texts = Towers(4, 2), torch.randn(8, 4), torch.randn(8, 4)
        >>> microbatches = zip(images.split(2), texts.split(2))
        >>> value = mpcl.cached_backward(model, mpcl.ClipLoss(), microbatches)
        >>> torch.allclose(value, mpcl.ClipLoss()(*model(images, texts)))
        True
    """
    if not isinstance(model, nn.Module):
        raise ValueError(
            f"model must be an nn.Module; got {type(model).__name__}. Wrap the towers in one, so "
            "that their buffers and their DDP or FSDP2 wrappers can be found."
        )
    engine = PyTorch(model, scaler)
    options: Any = {"keep": keep, "replay_tolerance": replay_tolerance}
    return run_step(engine, loss, chunks, once, outputs, **options).value


class PyTorch(Engine):
    def __init__(self, model: nn.Module, scaler: torch.amp.GradScaler | None) -> None:
        _refuse_deepspeed(model)
        self._shards, self._replicas = shards, replicas = Shards(model), Replicas(model)
        # As they are now: FSDP2 swaps them for whole ones during the step.
        self._parameters = dict(model.named_parameters())
        self._scaler, self._half_sums = scaler, _HalfSums(self._parameters.values())
        self._orders: dict[Key, list[Any]] = {}
        devices = (parameter.device for parameter in self._parameters.values())
        layout = Layout(
            parts=[model],
            device=next(devices, torch.device("cpu")),
            pads=replicas.records_graph,
            averages=False,
            skips_overflow=scaler is not None and scaler.is_enabled(),
            reduced=[*replicas.parameters(), *shards.parameters()],
            outside_kinds=(Tensor,),
            loss_may_learn=True,
            may_switch=not (shards.units or replicas.is_static),
        )
        if shards.units:
            layout.group = shards.group()
            layout.averages = shards.units[0].gradient_divide_factor is None
            # It may keep its shards on the host.
            layout.device, layout.stored = shards.units[0].device, self._parameters
            layout.dtypes = {unit.mp_policy.param_dtype for unit in shards.units}
        if replicas.wrappers:
            layout.group = replicas.wrappers[0].process_group
            layout.averages = not private.has_comm_hook(replicas.wrappers[0])
        super().__init__(model, layout)
        if shards.units:
            self.run_in_lockstep()
            root = private.uncompiled(model)
            self.sharded_root = root if root in shards.roots else None

    @contextmanager
    def running(self, step: Step) -> Iterator[None]:
        with self._replicas.deferring(), self._shards.watching(self.collectives, self.sharded_root):
            yield

    def loss_scale(self) -> float:
        return self._scaler.get_scale() if self._scaler else 1.0

    def after_first_forward(self, key: Key) -> None:
        self._orders[key] = self._shards.take_forward_order()

    def before_backward(self, key: Key, is_kept: bool) -> None:
        private.repeat_forward_order(self._orders[key] if is_kept else ())

    def backward(self, step: Step, surrogate: Tensor | None, is_last: bool) -> None:
        replicas, shards = self._replicas, self._shards
        if surrogate is None and self.sharded_root is not None and shards.units:
            surrogate = shards.placeholder(self.sharded_root)

        def run(value: Tensor | None = surrogate) -> None:
            if value is not None:
                (self._scaler.scale(value) if self._scaler else value).backward()
                shards.reduce_leftovers()

        self._half_sums.before_backward(is_last)
        if replicas.is_static and (is_last or replicas.records_graph):
            # No placeholder can repeat a static graph, so a failed rank must be heard first.
            step.meet()
            replicas.reduce_static(step.value if surrogate is None else surrogate, run)
        elif is_last:
            replicas.reduce(run)
        else:
            run()
        if is_last:
            shards.reshard()
            step.checks.strays.ignore(shards.wholes())
            with step.faults.recording():
                shards.check()

    def own_rows_parameters(self) -> Iterable[Tensor]:
        return [*self._parameters.values(), *self._shards.wholes(experts=False)]

    def numbers(self) -> dict[str, float]:
        unused = {*self._replicas.unused, *self._shards.unused()}
        self._is_used = [int(p not in unused) for p in self.layout.reduced or ()]
        return {"used": zlib.crc32(bytes(self._is_used))}

    def finish(self, step: Step, spans: Mapping[str, Span]) -> Mapping[str, Tensor | None]:
        """A parameter that no rank used keeps `grad=None`, or weight decay would change it."""
        is_used = self._is_used
        if spans["used"].varies:
            is_used = highest(step.replicas, is_used, self.layout.device)
        for parameter, used in zip(self.layout.reduced or (), is_used, strict=True):
            if not used:
                parameter.grad = None
        replicated = set(self._replicas.replicated() if step.checks.audits else ())
        return {name: p.grad for name, p in self._parameters.items() if p in replicated}


def _refuse_deepspeed(model: nn.Module) -> None:
    is_engine = any(kind.__name__ == "DeepSpeedEngine" for kind in type(model).__mro__)
    if is_engine or any(not _DEEPSPEED_MARKS.isdisjoint(vars(p)) for p in model.parameters()):
        raise ValueError(
            "the model is a DeepSpeed engine, or a part of one. "
            "Use mpcl.integrations.deepspeed.cached_backward, and pass the engine."
        )


class _HalfSums:
    """Adds up many microbatches' gradients in half precision without losing the small terms.

    It is Kahan's summation, with `.grad` as the compensation, and costs one more copy of it.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._parameters = [p for p in parameters if p.dtype.itemsize == 2]
        self._totals: dict[Tensor, Tensor] = {}
        self._terms = 0

    @torch.no_grad()
    def before_backward(self, is_last: bool) -> None:
        if is_last:  # whose gradient is reduced as it comes
            while self._totals:
                parameter, total = self._totals.popitem()
                assert parameter.grad is not None
                parameter.grad += total
        elif self._terms and self._terms % _TERMS == 0:
            for parameter in self._parameters:
                if (grad := parameter.grad) is not None and not grad.is_sparse:
                    old = self._totals.get(parameter, 0)
                    self._totals[parameter] = new = old + grad
                    grad -= new - old
        self._terms += 1
