"""Each query's run of passages, from `passage_counts` or from `negatives`."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from mpcl.kernels import Runs
from mpcl.losses.common.base import Arguments
from mpcl.losses.common.inputs import INTEGER_DTYPES, Inputs, check_same_rows
from mpcl.validation import describe


def checked_runs(inputs: Inputs, counts: Any, queries: int, passages: int) -> Runs:
    assert inputs.device is not None
    if counts is None:
        equal_length(queries, passages)
        return Runs(queries, passages, inputs.device)
    lengths = as_lengths(counts, queries, passages)
    inputs.check_values(
        are_invalid(lengths, passages),
        f"passage_counts must each be at least 1 and add up to the {passages} rows of passages. "
        "Count each query's positive with its hard negatives.",
    )
    inputs.tensors["passage_counts"] = lengths.to(inputs.device, non_blocking=lengths.is_cpu)
    return Runs(queries, passages, inputs.device, inputs.tensors["passage_counts"])


def in_runs(
    inputs: Inputs, queries: Any, positives: Any, negatives: Any, counts: Any, **per_passage: Any
) -> list[Any]:
    """The positives and their negatives run by run, and then each of `per_passage` likewise."""
    rows, width = inputs.matrix("passages", positives).shape
    check_same_rows("queries", inputs.matrix("queries", queries), "passages", positives)
    if counts is not None:
        raise ValueError("negatives gives every query as many. Leave out passage_counts.")
    is_list = isinstance(negatives, list | tuple)
    parts = (
        [x[:, None] if isinstance(x, Tensor) and x.ndim else x for x in negatives]
        if is_list
        else [negatives]
    )
    if not all(
        isinstance(x, Tensor) and x.ndim == 3 and x.shape[::2] == (rows, width) for x in parts
    ):
        found = [describe(x) for x in negatives] if is_list else describe(negatives)
        raise ValueError(
            f"negatives must be a tensor of shape [{rows}, k, {width}], or a list of k tensors of "
            f"shape [{rows}, {width}]; got {found}."
        )
    checked = [inputs.matrix("negatives", x, ndim=3) for x in parts if x.shape[1]]
    runs = torch.cat([positives[:, None], *checked], 1)
    for name, x in per_passage.items():
        if x is not None and not (isinstance(x, Tensor) and x.shape == runs.shape[:2]):
            raise ValueError(
                f"with negatives, {name} must have shape {list(runs.shape[:2])}: each query's "
                f"positive, then its negatives; got {describe(x)}."
            )
    return [x if x is None else x.flatten(0, 1) for x in (runs, *per_passage.values())]


def equal_length(queries: int, passages: int) -> int:
    """The length of each run, without `passage_counts`."""
    if (passages < queries or passages % queries) if queries else passages:
        raise ValueError(
            f"{passages} passages do not make equal runs for {queries} queries. Give each query "
            "its positive and as many hard negatives as the others, or pass passage_counts."
        )
    return passages // max(queries, 1)


def as_lengths(counts: Any, queries: int, passages: int) -> Tensor:
    """`passage_counts` as an int64 tensor of the right shape. Its values are not checked."""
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


def with_joinable_counts(microbatches: Sequence[Arguments]) -> Sequence[Arguments]:
    """The microbatches, with `passage_counts` as tensors wherever their union needs them."""
    if not all(("queries" in x) == ("passages" in x) for x in microbatches):
        return [_with_tensor_counts(x) for x in microbatches]
    paired = [x for x in microbatches if "queries" in x]
    if all(x.get("passage_counts") is None for x in paired):
        lengths = {equal_length(len(x["queries"]), len(x["passages"])) for x in paired}
        if len(lengths - {0}) <= 1:
            return microbatches
    return [_with_own_counts(x) if "queries" in x else x for x in microbatches]


def _with_tensor_counts(arguments: Arguments) -> Arguments:
    """For a microbatch whose queries may be in other microbatches than their passages."""
    if (counts := arguments.get("passage_counts")) is None:
        return arguments
    return {**arguments, "passage_counts": as_lengths(counts, len(counts), 2**62)}


def _with_own_counts(arguments: Arguments) -> Arguments:
    queries, passages = arguments["queries"], len(arguments["passages"])
    counts = arguments.get("passage_counts")
    if counts is None:
        counts = [equal_length(len(queries), passages)] * len(queries)
    lengths = as_lengths(counts, len(queries), passages)
    lengths = lengths.to(queries.device, non_blocking=lengths.is_cpu)
    # Wrong counts become zeros, so that two microbatches' errors cannot cancel out.
    return {**arguments, "passage_counts": lengths * ~are_invalid(lengths, passages)}
