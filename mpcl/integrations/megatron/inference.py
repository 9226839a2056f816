"""Runs a model over every record of a dataset once, in any layout."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any

import torch
from megatron.core.utils import get_model_config
from torch import Tensor
from torch.utils.data import DataLoader

from mpcl.comm import all_gather, gather_objects, resolve
from mpcl.errors import RankMismatchError
from mpcl.integrations.megatron.bridges import SeparateModules, modules_of
from mpcl.integrations.megatron.groups import Groups
from mpcl.integrations.megatron.schedule import global_batch_schedule
from mpcl.step import patched
from mpcl.step.output import leaves_of
from mpcl.validation import describe, whole

# The ranks meet after so many microbatches for each stage, which keeps the pipeline's bubble small.
_ROUND = 16


def embed_dataset(
    forward_step: Callable[..., Any],
    model: Any,
    dataset: Any,
    *,
    micro_batch_size: int,
    **options: Any,
) -> Tensor | None:
    """Run a data set through the pipeline, and return its features. Every rank calls it.

    The model runs in evaluation mode, and an error in it or in the data is raised on all ranks.

    Args:
        forward_step: A function like that of training. It returns the model's output, and a
            function that maps the last stage's output to `[rows, width]`.
        model: The model that you would give the schedule. A `MimoModel` whose modules have ranks of
            their own is refused.
        dataset: The whole map-style data set, the same on every rank.
        micro_batch_size: How many records run at a time on each replica.
        **options: The `DataLoader`'s `collate_fn` and `num_workers`, and the schedule's
            `seq_length`, `pg_collection` and `p2p_communicator`. A pipeline needs `seq_length`
            unless its config has `variable_seq_lengths`.

    Returns:
        On one rank of the last stage, the features `[len(dataset), width]`, in the order of the
        data set and in the host's memory. All other ranks get `None`.

    Examples:
        ```python
        def forward_step(data_iterator, model):
            return model(**next(data_iterator)), lambda output: output[0]

        features = embed_dataset(forward_step, model, dataset, micro_batch_size=32, seq_length=128)
        ```
    """

    def real_rows(features: Any, real: int) -> Tensor:
        if not (isinstance(features, Tensor) and features.shape[:1] == (micro_batch_size,)):
            raise ValueError(
                f"forward_step's function must return one tensor with the {micro_batch_size} rows "
                f"of the microbatch; got {describe(features)}."
            )
        return features[:real].clone()

    groups, found = groups_of(model, options), []
    is_keeper = not any(x.rank() for x in (groups.tp, groups.cp, groups.dp))
    for own in rounds(forward_step, model, dataset, real_rows, micro_batch_size, **options):
        if own:
            features = all_gather(torch.cat(own), groups.dp)
            found += [features.cpu()] if is_keeper else []
    return torch.cat(found) if found else None


def groups_of(model: Any, options: dict[str, Any]) -> Groups:
    if isinstance(modules := modules_of(_parts(model), options), SeparateModules):
        raise ValueError(
            "modules on separate ranks read rows of their own, which this does not deal out. Load "
            "the checkpoint into a model whose modules share their ranks."
        )
    return modules.groups


def rounds(
    forward_step: Callable[..., Any],
    model: Any,
    dataset: Any,
    take: Callable[[Any, int], Any],
    rows: int,
    *,
    collate_fn: Callable[..., Any] | None = None,
    num_workers: int = 0,
    **keywords: Any,
) -> Iterator[list[Any]]:
    """For each round, `take(arguments, real rows)` of each microbatch; `[]` before the last stage.

    Within a round the replicas' records follow each other. Copies of the last record fill what is
    left, since all microbatches have one shape and all replicas run equally many.
    """
    parts, groups, total = _parts(model), groups_of(model, keywords), len(dataset)
    config, replicas = get_model_config(parts[0]), groups.dp.size()
    _refuse_shards(dataset, groups)
    if not total:
        raise ValueError("the dataset is empty. Give every rank the same, whole dataset.")
    # Virtual stages take microbatches in groups.
    multiple = config.microbatch_group_size_per_vp_stage if len(parts) > 1 else 1
    needed = -(-total // (whole("micro_batch_size", rows, 1) * replicas * multiple)) * multiple
    most = _ROUND * max(groups.pp.size(), multiple)
    # Where each of this replica's microbatches starts, round by round.
    plan = []
    for done in range(0, needed, most):
        count = min(most, needed - done)
        first = done * replicas + groups.dp.rank() * count
        plan.append(range(first * rows, (first + count) * rows, rows))

    def batches() -> Iterator[Any]:
        places = ([min(x + i, total - 1) for i in range(rows)] for starts in plan for x in starts)
        # Without its own generator the loader draws from the one that training uses.
        yield from DataLoader(
            dataset,
            batch_sampler=places,
            collate_fn=collate_fn,
            num_workers=num_workers,
            generator=torch.Generator(),
        )

    def taking_step(*args: Any) -> tuple[Any, Callable[[Any], Tensor]]:
        output, to_arguments = forward_step(*args)

        def keep(output: Any) -> Tensor:
            real = min(max(total - starts[len(taken)], 0), rows)
            taken.append(take(output if to_arguments is None else to_arguments(output), real))
            return torch.zeros(0, device=torch.cuda.current_device())

        return output, keep

    # The step is what shares a fault and checks the messages. It has no loss to compute.
    schedule = global_batch_schedule(lambda nothing: nothing[0].sum())
    iterators = [batches() for _ in parts]
    with ExitStack() as stack:
        stack.enter_context(patched(config, "timers", None))
        for module in (x for part in parts for x in part.modules()):
            stack.callback(setattr, module, "training", module.training)
        for part in parts:
            part.eval()
        for starts in plan:
            taken: list[Any] = []
            schedule(
                forward_step_func=taking_step,
                data_iterator=iterators,
                model=parts,
                num_microbatches=len(starts),
                micro_batch_size=rows,
                forward_only=True,
                **{"seq_length": 1} | keywords,  # which variable_seq_lengths does not read
            )
            yield taken


def _refuse_shards(dataset: Any, groups: Groups) -> None:
    found = gather_objects(resolve(groups.dp), [len(dataset), _checksum(dataset)])
    lengths, checksums = map(set, zip(*found, strict=True))
    if len(lengths) > 1 or (len(checksums) > 1 and None not in checksums):
        raise RankMismatchError(
            "the data-parallel ranks' datasets differ in their length or their first record. Give "
            "every rank the same, whole dataset: each takes its share."
        )


def _checksum(dataset: Any) -> int | None:
    """Of the first record, unless that is random or cannot be read."""

    def read() -> int:
        leaves = leaves_of(dataset[0]).values()
        arrays = [x.tolist() for x in leaves if hasattr(x, "tolist")]
        return zlib.crc32(ascii([arrays, [x for x in leaves if isinstance(x, str | int)]]).encode())

    with suppress(Exception):  # the step raises it on all ranks
        return first if (first := read()) == read() else None
    return None


def _parts(model: Any) -> list[Any]:
    return model if isinstance(model, list) else [model]
