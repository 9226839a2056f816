"""Gathers rows that the ranks hold in different numbers, and sums their gradients home."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mpcl.comm import wire
from mpcl.comm.groups import Peers


def gather_rows(peers: Peers, rows: Tensor, counts: Sequence[int]) -> Tensor:
    """Every rank's `rows`, of which there are `counts`, concatenated in group order."""
    stacked = wire.gather(peers, _padded([rows], max(counts))[0])
    if min(counts) == max(counts):
        return stacked.flatten(0, 1)
    return torch.cat([part[:count] for part, count in zip(stacked, counts, strict=True)])


def sum_rows_home(peers: Peers, all_rows: Tensor, counts: Sequence[int]) -> Tensor:
    """This rank's rows of `all_rows`, summed over the ranks: the adjoint of `gather_rows`."""
    if min(counts) == max(counts):
        stacked = all_rows.unflatten(0, (peers.size, counts[0]))
    else:
        stacked = _padded(all_rows.split(list(counts)), max(counts))
    return wire.sum_scatter(peers, stacked)[: counts[peers.rank]]


def _padded(parts: Sequence[Tensor], length: int) -> Tensor:
    if len(parts) == 1 and len(parts[0]) == length:
        return parts[0].unsqueeze(0)
    stacked = parts[0].new_zeros(len(parts), length, *parts[0].shape[1:])
    for slot, part in zip(stacked, parts, strict=True):
        slot[: len(part)] = part
    return stacked
