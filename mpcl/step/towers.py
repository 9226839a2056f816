"""Towers that run side by side on different ranks, and meet only at the loss."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mpcl.comm import (
    Deal,
    GroupLike,
    Opening,
    Peers,
    Span,
    all_sum,
    deal_rows,
    engine_group,
    gather_objects,
    gathered_over,
    resolve,
    return_gradients,
)
from mpcl.losses.common.base import Loss
from mpcl.losses.common.call import Gradient, with_gradients
from mpcl.step import private
from mpcl.step.census import Place, Tower, columns_of, entry_of, shares, towers_of
from mpcl.step.faults import Faults
from mpcl.step.graph import leaves_behind
from mpcl.step.output import MICROBATCH_LOSS, REPORT, Output, given_names
from mpcl.step.patch import patched
from mpcl.step.terms import Means, Terms
from mpcl.step.whole_batch import WholeBatch
from mpcl.validation import describe


class SeparateTowers(nn.Module):
    """A loss whose arguments come from towers on different ranks, each under its own engine.

    Each rank makes the ordinary call, such as `cached_backward`, on its own tower, which returns a
    dict with that tower's arguments. One tower gives the scale and the bias. An argument's rows are
    ordered by data-parallel rank and then by microbatch, and the towers' rows pair up in that
    order.

    A `"microbatch_loss"` or a `"report"` may come from any tower, and is in every tower's `stats`.
    The step takes no `once`, and either all towers have a loss scaler or none. A frozen tower needs
    no wrapper.

    An error or an overflow in one tower reaches all. Megatron needs a loop of your own, since
    `pretrain()` has one layout. Under Megatron or DeepSpeed, build an optimizer or engine even for
    a frozen tower, because Megatron's setup and DeepSpeed's saving wait for all ranks. If one tower
    uses ZeRO 3, all must.

    Args:
        loss: An mpcl loss other than SwAV, or a [`mpcl.whole_batch`][] function, which gets all
            rows on every rank. It may have neither parameters nor a `group` of its own.
        group: Every rank of every tower, by default the world.

    Examples:
        >>> towers, x = mpcl.SeparateTowers(mpcl.ClipLoss()), torch.eye(2)
        >>> towers(image_features=x, text_features=x, logit_scale=1.0)  # one rank is both towers
        tensor(0.3133)
    """

    def __init__(self, loss: Loss, group: GroupLike = None) -> None:
        super().__init__()
        spec = private.uncompiled(loss)
        if not isinstance(spec, Loss):
            raise ValueError(
                f"loss must be an mpcl loss, or mpcl.whole_batch of a function; got {loss!r}."
            )
        if spec.options["group"] is not None:
            raise ValueError("the loss has a group of its own. Give it to SeparateTowers instead.")
        if len({*spec.positional} - {*spec.shared}) < 2 and not isinstance(spec, WholeBatch):
            raise ValueError(f"{type(spec).__name__} has only one tower. Use it as it is.")
        if next(spec.parameters(), None) is not None:
            raise ValueError(
                "the loss has parameters, which belong to no tower's optimizer. Make them a part "
                "of one tower, and return them."
            )
        self.loss, self._group = loss, lambda: group
        # How many ranks this rank's tower has, as of the last step.
        self.tower_size: int | None = None
        self.twins: dict[int, int] = {}  # see `Tower`

    @property
    def spec(self) -> Loss:
        return private.uncompiled(self.loss)

    @property
    def stats(self) -> dict[str, Tensor]:
        return self.spec.stats

    def peers(self) -> Peers:
        group = self._group()
        if group is None:
            group = dist.group.WORLD if dist.is_initialized() else "local"
        return resolve(group, self.spec.options["timeout"])

    def forward(self, **arguments: Any) -> Tensor:
        """Return the loss of all ranks' arguments outside a step, as in an evaluation.

        Ranks that have given the same rows in every call and step count once, as tensor-parallel
        peers.

        Args:
            **arguments: This tower's arguments of the loss, by name and in the loss's shapes.
        """
        given = {name: x for name, x in arguments.items() if x is not None}
        devices = [x.device for x in given.values() if isinstance(x, Tensor)]
        device = max(devices, key=lambda x: x.type != "cpu", default=torch.device("cpu"))
        place = Place(loss_scale=1.0 if torch.is_grad_enabled() else None)
        faults, output = Faults(device), Output({})
        with faults.recording():
            output = Output.of(given, self.spec)
        rows = {name: x for name, x in given.items() if name not in (MICROBATCH_LOSS, REPORT)}
        meeting, terms = Meeting(self, faults), Terms(lambda: [Peers()], averages=True)
        value = meeting.solve(rows or None, place, self._call, [output], terms)
        self.spec.stats = self.spec.stats | meeting.means
        return value

    def _call(self, arguments: Mapping[str, Any]) -> Tensor:
        args, keywords = self.spec.bind(arguments)
        return self.loss(*args, **keywords)

    def total_norm(self, norm: Tensor | float) -> Tensor:
        """Return the norm of all towers' gradients. Every rank calls it, after a step.

        Clip each tower by the result, and the optimizers' step is that of one model.

        Args:
            norm: The norm of this tower's gradients, as a number or a one-element tensor. A frozen
                tower passes 0.
        """
        peers = self.peers()
        with Opening("total_norm", peers) as opening:
            if self.tower_size is None:
                raise ValueError("the towers are not known yet. Call it after a step.")
            if hasattr(norm, "full_tensor"):
                norm = norm.full_tensor()
            norm = torch.as_tensor(norm)
            if norm.numel() != 1:
                raise ValueError(f"norm must be one number; got {describe(norm)}.")
            opening.device = norm.device
            opening.numbers["square"] = norm.detach().double().reshape(()) ** 2 / self.tower_size
        dtype = torch.promote_types(norm.dtype, torch.float32)
        return norm.new_tensor(math.sqrt(sum(opening.table["square"])), dtype=dtype)

    def refuse_norm(self, problem: str) -> None:
        """For adapters, in place of `total_norm`: it raises on the other towers too."""
        with Opening("total_norm", self.peers()):
            raise ValueError(problem)

    @contextmanager
    def replacing_norm(self, owner: Any, name: str, scale: float = 1.0) -> Iterator[None]:
        """For adapters: in the block, that method gives `scale` times the norm of all towers.

        Its own result is this tower's norm times `scale`, or a list of parts of it.
        """
        own, was_called = getattr(owner, name), False

        def norm(*args: Any, **kwargs: Any) -> Any:
            nonlocal was_called
            found, was_called = own(*args, **kwargs), True
            parts = torch.stack(found) if isinstance(found, list) else torch.as_tensor(found)
            total = self.total_norm(parts.double().norm() / scale) * scale
            if isinstance(found, list):
                return [total.to(parts)]
            return total.to(found).view_as(found) if isinstance(found, Tensor) else total.item()

        with patched(owner, name, norm):
            yield
        if not was_called:  # it has skipped the step, and other towers may yet ask
            self.total_norm(0.0)


class Meeting:
    """The towers' contacts in one step. Any rank's fault is raised on all at the next one."""

    def __init__(self, towers: SeparateTowers, faults: Faults) -> None:
        self.towers, self._faults, self.peers = towers, faults, towers.peers()
        self._spec, self._device = towers.spec, faults.device or torch.device("cpu")
        self._is_built_in = not isinstance(self._spec, WholeBatch)
        # Whether an error has reached all the towers, and whether any of them learns.
        self.has_raised = self.learns = False
        # The named terms and the reports of all towers.
        self.means: dict[str, Tensor] = {}

    def check_ranks(self, axes: Sequence[Peers]) -> None:
        """`axes` are those of this rank's tower."""
        self.towers.tower_size = math.prod(x.size for x in axes)
        inside = {self.peers.global_rank(rank) for rank in range(self.peers.size)}
        for axis in axes:
            if outside := [x for x in range(axis.size) if axis.global_rank(x) not in inside]:
                raise ValueError(
                    f"the group of SeparateTowers lacks {axis.name(outside)}. Pass one with every "
                    "rank of every tower, or leave it out for the world."
                )

    def meet(self, has_data: bool = True, overflow: bool = False) -> dict[str, Span]:
        self.has_raised = True
        spans = self._faults.meet([self.peers], {"overflow": overflow}, has_data)
        self.has_raised = False
        return spans

    def solve(
        self,
        arguments: Mapping[str, Any] | None,
        place: Place,
        call: Callable[[dict[str, Any]], Tensor],
        outputs: Sequence[Output],
        terms: Terms,
    ) -> Tensor:
        """The whole loss, whose backward gives `arguments` what their engine should average.

        Every rank takes a share of the rows, also one that gives none, and would otherwise wait.

        Args:
            arguments: None on a stage before the last.
            call: takes this rank's share of all the loss's arguments.
            outputs: its microbatches', for their terms and reports.
            terms: sums those over the ranks that `place` knows of.
        """
        faults, peers, entry = self._faults, self.peers, None
        rowless = {*self._spec.shared, *self._spec.constant}
        given = dict(arguments or {})
        with faults.recording():
            if arguments is not None and faults.error is None:
                rows = {name: x for name, x in given.items() if name not in rowless}
                shared = {name: x for name, x in given.items() if name in rowless}
                entry = entry_of(place, rows, shared, given_names(outputs))
        self.meet()
        entries = gather_objects(peers, entry, self._device)
        with faults.recording():
            towers = towers_of(peers, entries, self.towers.twins)
            self.learns = any(x.learned for x in towers)
            deals = self._deals(towers, given)
        self.meet()
        own = next((x for x in towers if peers.rank in x.ranks), None)
        zero = torch.zeros((), dtype=torch.float64, device=self._device)
        means: tuple[Means, Means] = {}, {}
        if own and self.towers.tower_size:  # its engine may not know of tensor parallelism
            self.towers.tower_size = max(self.towers.tower_size, len(own.ranks))
        deal_rows(peers, deals)
        with faults.recording():
            if own:
                means = terms.of_tower(outputs, zero)
            shared = {name: self._shared(x, name) for x in towers for name in x.shared_names}
            joined = self._spec.merge(self._received(towers, deals)) | shared
        self.meet()

        # Half-precision features get gradients as large as in an ordinary step.
        scale = max((x.place.loss_scale or 1) * len(x.replicas) for x in towers)
        learned = [name for x in towers for name in x.shared_names if name in x.learned]
        with faults.recording():
            value = self._backward(call, joined, scale, deals, shared)
            numbers = [*(shared[name].grad for name in learned), value / peers.size]
            sums = torch.stack([zero if x is None else x.to(zero).reshape(()) for x in numbers])
        self.meet()
        return_gradients(peers, deals)
        *totals, mean = all_sum(peers, sums.detach())
        # Only a function can give the ranks different values, by being random.
        value = value if self._is_built_in else mean.to(value.dtype)
        added = zero
        if any(name in (MICROBATCH_LOSS, REPORT) for x in towers for name in x.others):
            value, added = self._with_terms(value, means, own)
        if own is None or not torch.is_grad_enabled():
            return value

        # An engine averages over its replicas, each of which holds a share of a mean.
        replicas = len(own.replicas)
        factor = (1 if self._spec.options["grad_reduction"] == "sum" else replicas) / scale
        pairs = [(given.get(n), x / replicas) for n, x in zip(learned, totals, strict=True)]
        for name in (name for name in own.row_names if name in own.learned):
            columns = enumerate(columns_of(name, given[name]))
            pairs += [(x, deals[name, column].own_gradient()) for column, x in columns]
        gradients = [
            Gradient(x, gradient, gradient.new_full((), factor))
            for x, gradient in pairs
            if isinstance(x, Tensor) and x.requires_grad
        ]
        return with_gradients(value, gradients) + (added - added.detach()).to(value)

    def _with_terms(
        self, value: Tensor, means: tuple[Means, Means], own: Tower | None
    ) -> tuple[Tensor, Tensor]:
        """The loss with all towers' terms, and what gives this rank's their gradient."""
        known = (own.place.replicas or 1) if own else 1  # the replicas that `means` are over
        speaks = own is not None and any(self.peers.rank == ranks[0] for ranks in own.replicas)
        said = [
            [kind, name, float(x.detach() * count) / known, float(count.detach()) / known]
            for kind, found in enumerate(means if speaks else ())
            for name, (x, count) in found.items()
        ]
        sums: list[dict[str, float]] = [defaultdict(float), defaultdict(float)]
        counts: list[dict[str, float]] = [defaultdict(float), defaultdict(float)]
        for kind, name, x, count in chain(*gather_objects(self.peers, said, self._device)):
            sums[kind][name] += x
            counts[kind][name] += count
        terms, reports = (
            {name: value.new_tensor(x / (count[name] or 1)) for name, x in found.items()}
            for found, count in zip(sums, counts, strict=True)
        )
        self.means = {name: x for name, x in terms.items() if name != MICROBATCH_LOSS} | reports
        averages = own is not None and self._spec.options["grad_reduction"] != "sum"
        factor = len(own.replicas) / known if own and averages else 1
        shares = (x * count.detach() / (counts[0][n] or 1) for n, (x, count) in means[0].items())
        return value + sum(terms.values()), factor * sum(shares, value.new_zeros(()))

    def share_overflow(self, gradients: Sequence[Tensor]) -> bool:
        """The last contact. If any gradient is not finite, none stays so, as in one model."""
        tensors = [private.local(x.coalesce().values() if x.is_sparse else x) for x in gradients]
        tensors, is_finite = [x for x in tensors if x.numel()], True
        with self._faults.recording():
            is_finite = bool(torch.nn.utils.get_total_norm(tensors, math.inf).isfinite())
        overflowed = bool(self.meet(overflow=not is_finite)["overflow"].high)
        for x in gradients if overflowed else ():
            x.detach().mul_(math.nan)
        return overflowed

    def _deals(self, towers: Sequence[Tower], given: Mapping[str, Any]) -> dict[Any, Deal]:
        spec, peers = self._spec, self.peers
        names = [name for x in towers for name in (*x.row_names, *x.shared_names)]
        spec.check_names(names)
        if self._is_built_in:
            wanted = shares(towers, spec.positional[0], peers.size)
        deals = {}
        for tower, name in ((x, name) for x in towers for name in x.row_names):
            own = columns_of(name, given[name]) if peers.rank in tower.ranks else None
            for column in range(len(tower.of_replicas("rows", name)[0]["shapes"])):
                blocks = tower.blocks(name, column)
                # No rule says how a function's rows may be cut, so every rank takes them all.
                everything = [range(blocks[-1].rows.stop)] * peers.size
                deals[name, column] = Deal(
                    peers,
                    blocks,
                    wanted[name] if self._is_built_in else everything,
                    own[column].to(self._device).contiguous() if own else None,
                    name in tower.learned and blocks[0].dtype.is_floating_point,
                    self._device,
                )
        return deals

    def _received(self, towers: Sequence[Tower], deals: Mapping[Any, Deal]) -> list[dict[str, Any]]:
        """As one microbatch from each data-parallel rank that has sent rows."""
        found: dict[tuple[int, int], dict[str, Any]] = {}
        for number, tower in enumerate(towers):
            for name in tower.row_names:
                form = tower.of_replicas("rows", name)[0]
                for index in deals[name, 0].pieces:
                    parts = [deals[name, i].pieces[index] for i in range(len(form["shapes"]))]
                    for x in parts if name in tower.learned else ():
                        x.requires_grad_(x.is_floating_point())
                    value: Any = parts if form["kind"] == "list" else parts[0]
                    value = value.tolist() if form["kind"] == "numbers" else value
                    found.setdefault((number, index), {})[name] = value
        return [found[key] for key in sorted(found)]

    def _shared(self, tower: Tower, name: str) -> Any:
        """The replicas' mean, which is exact if they are equal."""
        first, *_ = given = tower.of_replicas("shared", name)
        value = first["value"]
        if any(x["value"] != value for x in given):
            value = sum(x["value"] for x in given) / len(given)
        if first["dtype"] is None:
            return value
        dtype = getattr(torch, first["dtype"])
        x = torch.full(first["shape"], value, dtype=dtype, device=self._device)
        return x.requires_grad_(name in tower.learned)

    def _backward(
        self,
        call: Callable[[dict[str, Any]], Tensor],
        joined: dict[str, Any],
        scale: float,
        deals: Mapping[Any, Deal],
        shared: Mapping[str, Any],
    ) -> Tensor:
        """Over the ranks, each leaf's gradients add up to `scale` times the true one."""
        peers = self.peers
        with engine_group(peers.group or "local") if self._is_built_in else gathered_over(peers):
            value = call(joined)
        if value.requires_grad:
            leaves = {x for deal in deals.values() for x in deal.pieces.values()}
            leaves |= {x for x in shared.values() if isinstance(x, Tensor)}
            if leaves_behind([value], leaves):
                raise ValueError(
                    "the loss uses a parameter that no tower has returned, so no engine would "
                    "reduce its gradient. Make it a part of one tower, and return it."
                )
            sums = self._spec.options["grad_reduction"] == "sum"
            wide = value.to(torch.promote_types(value.dtype, torch.float32))
            with torch.autocast(value.device.type, enabled=False):
                (wide * (scale if sums else scale / peers.size)).backward()
            for deal in deals.values():
                deal.take_gradients()
        return value.detach().to(self._device)
