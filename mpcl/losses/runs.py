"""The runs of passages that queries own: each query's positive, then its hard negatives."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from mpcl.losses.inputs import INTEGER_DTYPES, describe


def run_lengths(counts: Any, queries: int, passages: int) -> Tensor:
    """`passage_counts` as an int64 tensor of the right shape, with equal runs for None."""
    if counts is None:
        if (passages < queries or passages % queries) if queries else passages:
            raise ValueError(
                f"{passages} passages do not make equal runs for {queries} queries. Give each "
                "query its positive and as many hard negatives as the others, or pass "
                "passage_counts."
            )
        return torch.full((queries,), passages // max(queries, 1), device="cpu")
    if isinstance(counts, list | tuple) and all(isinstance(n, Integral) for n in counts):
        counts = torch.tensor([min(max(n, 0), passages + 1) for n in counts], device="cpu")
    shaped = isinstance(counts, Tensor) and counts.shape == (queries,)
    if not (shaped and (counts.dtype in INTEGER_DTYPES or not queries)):
        raise ValueError(
            f"passage_counts must be {queries} integers, one for each query, as a list or a "
            f"tensor; got {describe(counts)}."
        )
    return counts.long()


def are_invalid(lengths: Tensor, passages: int) -> Tensor:
    return ((lengths < 1) | (lengths > passages)).any() | (lengths.sum() != passages)


def invalid_lengths_message(passages: int) -> str:
    return (
        f"passage_counts must each be at least 1 and add up to the {passages} rows of passages. "
        "Count each query's positive with its hard negatives."
    )


class Runs:
    """Arithmetic on one value per passage, run by run: deterministic, and without a host sync."""

    def __init__(self, lengths: Tensor, passages: int) -> None:
        self._lengths = lengths
        self.first = lengths.cumsum(0) - lengths
        self.owner = torch.repeat_interleave(lengths, output_size=passages)
        self.is_first = self.first[self.owner] == torch.arange(passages, device=lengths.device)

    def sum(self, values: Tensor) -> Tensor:
        return self._reduce(values, "sum")

    def max(self, values: Tensor) -> Tensor:
        return self._reduce(values, "max")

    def log_softmax(self, values: Tensor) -> Tensor:
        shifted = values - self.max(values)[self.owner]
        return shifted - self.sum(shifted.exp()).log()[self.owner]

    def _reduce(self, values: Tensor, operation: str) -> Tensor:
        if not len(values):
            return values
        return torch.segment_reduce(values, operation, lengths=self._lengths, unsafe=True)
