"""The fixed-size message that opens a call, so that all ranks take one path or raise one error.

What the ranks must agree on travels as a digest. Only when the digests differ, or a rank reports
a problem, do the texts travel too, to make the error.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from mpcl.comm import wire
from mpcl.comm.groups import Peers
from mpcl.comm.presence import Rendezvous
from mpcl.errors import RankMismatchError, RankTimeoutError

_MESSAGE_LENGTH = 16
_DIGEST_BYTES = 6  # exact in float64

_outer_settings: ContextVar[Mapping[str, object] | None] = ContextVar("mpcl_settings", default=None)


@contextmanager
def also_agreeing(settings: Mapping[str, object]) -> Iterator[None]:
    """Handshakes within the block compare these settings too, which saves their caller its own."""
    token = _outer_settings.set({**(_outer_settings.get() or {}), **settings})
    try:
        yield
    finally:
        _outer_settings.reset(token)


def handshake(
    peers: Peers,
    caller: str,
    *,
    settings: Mapping[str, object] | None = None,
    numbers: Mapping[str, float | Tensor] | None = None,
    problem: str | None = None,
    device: torch.device | None = None,
) -> dict[str, list[float]]:
    """Wait for the group, compare `settings`, and return every rank's value of each number.

    Args:
        caller: what the user called, for messages.
        settings: what must be equal on all ranks, compared as text.
        numbers: what may differ between ranks, such as row counts. Each may be a 0-dim tensor.
        problem: why this rank's arguments are invalid. Every rank then raises.
        device: where the caller's tensors are.
    """
    numbers = numbers or {}
    if peers.size == 1:
        if problem:
            raise ValueError(f"{caller}: {problem}")
        return {name: [float(number)] for name, number in numbers.items()}

    settings = {**(_outer_settings.get() or {}), **(settings or {})}
    texts = {"the call": caller} | {name: str(x) for name, x in settings.items()}
    digest = hashlib.blake2b(repr(texts).encode(), digest_size=_DIGEST_BYTES).digest()
    message = _pack(
        [int.from_bytes(digest), bool(problem), *numbers.values()], peers.device(device)
    )

    rendezvous = Rendezvous(peers, caller)
    messages, pending = wire.start_gather(peers, message)
    rendezvous.wait_until(pending.is_done)
    try:
        pending.wait()
    except RankTimeoutError as error:
        raise rendezvous.failed() from error

    digests, problems, *columns = messages.T.tolist()
    if any(problems) or len(set(digests)) > 1:
        reports = gather_objects(peers, {"problem": problem, "settings": texts}, device)
        raise RankMismatchError(_explain(peers, reports))
    return dict(zip(numbers, columns, strict=False))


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


def _pack(numbers: Sequence[float | Tensor], device: torch.device) -> Tensor:
    """Numbers that are on a device are not read here, so the reply is the only host sync."""
    on_host = [0 if isinstance(number, Tensor) else number for number in numbers]
    assert len(numbers) <= _MESSAGE_LENGTH
    padded = on_host + [0] * (_MESSAGE_LENGTH - len(on_host))
    message = torch.tensor(padded, dtype=torch.float64, device="cpu").to(device, non_blocking=True)
    for place, number in enumerate(numbers):
        if isinstance(number, Tensor):
            message[place].copy_(number)
    return message


def _explain(peers: Peers, reports: Sequence[Mapping[str, Any]]) -> str:
    settings = [report["settings"] for report in reports]
    if any(report["problem"] for report in reports):
        problems = [report["problem"] for report in reports]
        caller = next(
            t["the call"] for t, problem in zip(settings, problems, strict=True) if problem
        )
        return f"{caller}: invalid arguments on {by_rank(peers, problems)}"
    findings = {name: [x.get(name, "none") for x in settings] for each in settings for name in each}
    differing = [name for name, found in findings.items() if len(set(found)) > 1]
    if "the call" in differing:
        mismatch = disagreement(peers, "the call", findings["the call"])
        return f"{mismatch} Make the same calls in the same order on every rank of the group."
    mismatches = " And ".join(disagreement(peers, name, findings[name]) for name in differing)
    return f"{settings[0]['the call']}: {mismatches} Pass the same on every rank of the group."
