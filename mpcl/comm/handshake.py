"""How the ranks of a call take one path, or raise one error.

A call opens with a message of a fixed size. What the ranks must agree on travels in it as a digest.
Only when the digests differ, or a rank reports a problem, do the texts travel too. A rank that
fails later still takes its part in the call's collectives, and its error is shared after them.

Outside a step, an error in the last multiplication of a built-in loss's backward stays on its rank.
"""

import builtins
import hashlib
import json
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import _StopRecomputationError

from mpcl import errors
from mpcl.comm import wire
from mpcl.comm.groups import Peers
from mpcl.comm.presence import Rendezvous, drop_out, failure_of
from mpcl.comm.rows import RowCounts
from mpcl.errors import RankMismatchError, RankTimeoutError
from mpcl.validation import positive

_MESSAGE_LENGTH = 16
_DIGEST_BYTES = 6  # exact in float64

# Checkpointing ends a recomputation with the first, on all ranks alike.
_PASSING = (_StopRecomputationError, RankTimeoutError)
_Result = TypeVar("_Result")
_outer_settings: ContextVar[Mapping[str, object] | None] = ContextVar("mpcl_settings", default=None)


@contextmanager
def also_agreeing(settings: Mapping[str, object]) -> Iterator[None]:
    """Handshakes within the block compare these settings too, which saves their caller its own."""
    token = _outer_settings.set({**(_outer_settings.get() or {}), **settings})
    try:
        yield
    finally:
        _outer_settings.reset(token)


class Opening:
    """A call's preamble. Its block checks the arguments, and fills in what `handshake` takes.

    The handshake ends the block, and raises any rank's error in it on every rank.
    """

    def __init__(self, caller: str, peers: Peers, device: torch.device | None = None) -> None:
        self.caller, self.peers, self.device = caller, peers, device
        self.settings: dict[str, object] = {}
        self.numbers: dict[str, float | Tensor] = {}
        # Every rank's `numbers`, once the block has ended.
        self.table: dict[str, list[float]] = {}

    def __enter__(self) -> "Opening":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception | None) and not isinstance(error, _PASSING):
            self.table = handshake(
                self.peers,
                self.caller,
                settings=self.settings,
                numbers={} if error else self.numbers,
                problem=error,
                device=self.device,
            )

    def set_timeout(self, timeout: float) -> None:
        self.peers = replace(self.peers, timeout=positive("timeout", timeout))

    def note_graphs(self, tensors: Sequence[object]) -> None:
        """For `joining`. Which of them need a gradient travels as the bits of one float64."""
        self.numbers["has a graph"] = has_graph = torch.is_grad_enabled()
        learns = (has_graph and isinstance(x, Tensor) and x.requires_grad for x in tensors)
        self.numbers["learns"] = sum({x << min(bit, 52) for bit, x in enumerate(learns)})

    def joining(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Each needs a gradient if any rank's does, so that all take part in one backward."""
        without = [rank for rank, has in enumerate(self.table["has a graph"]) if not has]
        if without and any(self.table["learns"]):
            raise RankMismatchError(
                f"{self.caller}: some ranks need a gradient, but gradients are off on "
                f"{self.peers.name(without)}. Use torch.no_grad() on every rank or on none."
            )
        masks = set(map(int, self.table["learns"]))
        return [
            x.detach().requires_grad_()
            if not x.requires_grad and any(mask >> bit & 1 for mask in masks)
            else x
            for bit, x in enumerate(tensors)
        ]

    def counts(self, name: str) -> RowCounts:
        return RowCounts([int(count) for count in self.table[name]])


def handshake(
    peers: Peers,
    caller: str,
    *,
    settings: Mapping[str, object] | None = None,
    numbers: Mapping[str, float | Tensor] | None = None,
    problem: Exception | str | None = None,
    device: torch.device | None = None,
) -> dict[str, list[float]]:
    """Wait for the group, compare `settings`, and return every rank's value of each number.

    Args:
        caller: what the user called, for messages.
        settings: what must be equal on all ranks, compared as text.
        numbers: what may differ between ranks, such as row counts. Each may be a 0-dim tensor.
        problem: why this rank's arguments are invalid, or how it failed. Every rank then raises.
        device: where the caller's tensors are.
    """
    numbers = numbers or {}
    failure = None if isinstance(problem, ValueError | str | None) else problem
    if peers.size == 1:
        if problem is not None:
            raise failure or ValueError(f"{caller}: {problem}") from (failure and failure.__cause__)
        return {name: [float(number)] for name, number in numbers.items()}

    settings = {**(_outer_settings.get() or {}), **(settings or {})}
    texts = {"the call": caller} | {name: str(x) for name, x in settings.items()}
    digest = hashlib.blake2b(repr(texts).encode(), digest_size=_DIGEST_BYTES).digest()
    try:
        header = int.from_bytes(digest), problem is not None
        message, messages = _buffers([*header, *numbers.values()], peers, device)
    except torch.OutOfMemoryError as error:
        problem = failure = error
        message, messages = _buffers([0, True], peers, device)

    rendezvous = Rendezvous(peers, caller)
    messages, pending = wire.start_gather(peers, message, messages)
    rendezvous.wait_until(pending.is_done)
    try:
        pending.wait()
    except RankTimeoutError as error:
        raise rendezvous.failed() from error

    digests, problems, *columns = messages.T.tolist()
    if any(problems) or len(set(digests)) > 1:
        report = {
            "problem": None if problem is None else str(problem) or type(problem).__name__,
            "failure": failure and _report(Fault(failure, 1), peers),
            "settings": texts,
        }
        reports = gather_objects(peers, report, device)
        failures = [x["failure"] for x in reports if x["failure"]]
        # Ranks in different calls must see a mismatch, from which a step brings them together.
        if failures and len({x["settings"]["the call"] for x in reports}) == 1:
            raise failure or _rebuild(*failures[0])
        raise RankMismatchError(_explain(peers, reports)) from failure
    return dict(zip(numbers, columns, strict=False))


@contextmanager
def holding_errors(peers: Peers) -> Iterator[None]:
    """An error ends the block and is left in the ledger, unless this rank is alone."""
    try:
        yield
    except Exception as error:
        if peers.size == 1 or isinstance(error, _PASSING):
            raise
        if isinstance(error, torch.OutOfMemoryError):
            traceback.clear_frames(error.__traceback__)  # they hold the block's tensors
        peers.ledger.error = peers.ledger.error or error


def taking_part(peers: Peers, work: Callable[[], _Result]) -> _Result:
    """Do `work`, whose collectives other ranks wait for. An error in it is left in the ledger.

    After an error `work` runs again, without the operations that it has started. It must then
    leave out its arithmetic, and no branch or index in it may depend on a tensor's values.
    """
    ledger, before = peers.ledger, peers.ledger.started
    for _ in range(2):
        with holding_errors(peers):
            return work()
        for pending in list(ledger.unfinished):
            pending.wait()
        ledger.to_skip = ledger.started - before
    cause = ledger.take_error()
    assert cause is not None
    drop_out(peers, ledger.started - before, cause)
    raise cause


def all_or_none(
    peers: Peers, caller: str, work: Callable[[], _Result], device: torch.device | None
) -> _Result:
    """`taking_part`, and then a handshake in which any rank's error is raised on all."""
    result = taking_part(peers, work)
    raise_any_error(peers, caller, device)
    return result


def raise_any_error(peers: Peers, caller: str, device: torch.device | None) -> None:
    """Of those that `taking_part` has left on any rank."""
    own = peers.ledger.take_error()
    # A rank that has lost a ring's buffers passes on zeros, which may make others fail too.
    fault = Fault(own, 1 + isinstance(own, torch.OutOfMemoryError)) if own else None
    fault, _ = share_status(fault, [peers], caller, {}, device)
    if fault:
        raise fault.error


def gather_objects(peers: Peers, item: Any, device: torch.device | None = None) -> list[Any]:
    """Every rank's JSON-serialisable `item`. It blocks the host: for errors and set-up only."""
    device = peers.device(device)
    encoded = json.dumps(item).encode()
    length = int(wire.all_max(peers, torch.full((1,), len(encoded), device=device)))
    padded = torch.frombuffer(bytearray(encoded.ljust(length)), dtype=torch.uint8)
    return [json.loads(bytes(row)) for row in wire.gather(peers, padded.to(device)).tolist()]


def by_rank(peers: Peers, findings: Sequence[object], template: str = "{ranks}: {finding}") -> str:
    """One phrase for each distinct finding, with the ranks that have it. None is no finding."""
    ranks_with = defaultdict(list)
    for rank, finding in enumerate(findings):
        if finding is not None:
            ranks_with[finding].append(rank)
    phrases = [
        template.format(ranks=peers.name(ranks), finding=finding)
        for finding, ranks in ranks_with.items()
    ]
    return "; ".join(phrases[:8] + ["..."] * (len(phrases) > 8))


def disagreement(peers: Peers, name: str, findings: Sequence[object]) -> str:
    return f"the ranks disagree on {name}: {by_rank(peers, findings, '{finding} on {ranks}')}."


def _buffers(
    numbers: Sequence[float | Tensor], peers: Peers, device: torch.device | None
) -> tuple[Tensor, Tensor]:
    """This rank's message, and room for all. Numbers that are on a device are not read here."""
    device = peers.device(device)
    on_host = [0 if isinstance(number, Tensor) else number for number in numbers]
    assert len(numbers) <= _MESSAGE_LENGTH
    padded = on_host + [0] * (_MESSAGE_LENGTH - len(on_host))
    message = torch.tensor(padded, dtype=torch.float64, device="cpu").to(device, non_blocking=True)
    for place, number in enumerate(numbers):
        if isinstance(number, Tensor):
            message[place].copy_(number)
    return message, message.new_empty(peers.size, _MESSAGE_LENGTH)


def _explain(peers: Peers, reports: Sequence[Mapping[str, Any]]) -> str:
    settings = [report["settings"] for report in reports]
    if any(report["problem"] for report in reports):
        problems = [report["problem"] for report in reports]
        caller = next(
            t["the call"] for t, problem in zip(settings, problems, strict=True) if problem
        )
        what = "a failure" if any(x["failure"] for x in reports) else "invalid arguments"
        return f"{caller}: {what} on {by_rank(peers, problems)}"
    findings = {name: [x.get(name, "none") for x in settings] for each in settings for name in each}
    differing = [name for name, found in findings.items() if len(set(found)) > 1]
    if "the call" in differing:
        mismatch = disagreement(peers, "the call", findings["the call"])
        return f"{mismatch} Make the same calls in the same order on every rank of the group."
    mismatches = " And ".join(disagreement(peers, name, findings[name]) for name in differing)
    return f"{settings[0]['the call']}: {mismatches} Pass the same on every rank of the group."


class Span(NamedTuple):
    """The range of a number over the ranks."""

    low: float
    high: float

    @property
    def varies(self) -> bool:
        return self.low != self.high


class Fault(NamedTuple):
    """`report` is set on a copy of another rank's error, and names that rank."""

    error: Exception
    severity: int
    report: str | None = None


def share_status(
    fault: Fault | None,
    groups: Sequence[Peers],
    caller: str,
    numbers: Mapping[str, float],
    device: torch.device | None = None,
) -> tuple[Fault | None, dict[str, Span]]:
    """The most severe fault of any rank, this rank's own on a tie, and each number's range.

    Every rank must call this. It makes one handshake in each of `groups` in turn, so the
    groups along each axis of a parallel layout reach the whole model.
    """
    spans = {name: Span(x, x) for name, x in numbers.items()}
    for peers in groups:
        if peers.size == 1 or (fault and failure_of(peers)):
            continue
        message: dict[str, float] = {"severity": fault.severity if fault else 0}
        for name, span in spans.items():
            message |= {f"lowest {name}": span.low, f"highest {name}": span.high}
        table = handshake(peers, caller, numbers=message, device=device)
        spans = {n: Span(min(table[f"lowest {n}"]), max(table[f"highest {n}"])) for n in spans}
        if worst := int(max(table["severity"])):
            own = fault if fault and fault.severity == worst else None
            reports = gather_objects(peers, own and _report(own, peers), device)
            kind, report = next(report for report in reports if report)
            fault = own or Fault(_rebuild(kind, report), worst, report)
    return fault, spans


def _report(fault: Fault, peers: Peers) -> tuple[str, str]:
    error = fault.error
    kind = next(kind for kind in type(error).__mro__ if _known_type(kind.__name__) is kind)
    source = f"{type(error).__name__} on {peers.name([peers.rank])}"
    return kind.__name__, fault.report or f"{source}: {error}"


def _rebuild(kind: str, message: str) -> Exception:
    try:
        return (_known_type(kind) or RuntimeError)(message)
    except TypeError:  # its constructor wants more than a message
        return RuntimeError(message)


def _known_type(name: str) -> type[Exception] | None:
    # A StopIteration would end the caller's training loop in silence.
    if name == "StopIteration":
        return None
    found = (getattr(owner, name, None) for owner in (errors, builtins, torch))
    return next((x for x in found if isinstance(x, type) and issubclass(x, Exception)), None)
