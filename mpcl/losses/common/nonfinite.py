"""Saves the inputs of a non-finite loss, and raises if asked to."""

import itertools
import os
import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from mpcl.comm import Peers, by_rank, gather_objects
from mpcl.errors import NonFiniteError
from mpcl.losses.common.base import Options


def report_nonfinite(
    caller: str,
    peers: Peers,
    options: Options,
    inputs: Mapping[str, Tensor],
    also_dumped: Mapping[str, Tensor],
) -> None:
    """Every rank calls this when the loss is not finite."""
    culprits = [name for name, x in inputs.items() if not x.isfinite().all()]
    failure = None
    if (folder := options["dump_dir"]) is not None:
        try:
            stem = f"{caller}-rank{peers.global_rank(peers.rank)}"
            _dump(Path(folder), stem, {**inputs, **also_dumped})
        except (OSError, RuntimeError) as error:  # torch.save turns a full disk into the latter
            failure = str(error.__context__ or error)
    reports = gather_objects(peers, [", ".join(culprits) or None, failure])
    all_culprits, failures = zip(*reports, strict=True)

    if any(all_culprits):
        found = by_rank(peers, all_culprits, "{finding} on {ranks}")
        message = f"{caller}: NaN or infinity in {found}. Check what produces it."
    else:
        message = f"{caller}: the loss overflowed. Normalise the inputs or bound the scale."
    if any(failures):
        message += (
            f" The inputs could not be saved in dump_dir ({by_rank(peers, failures)})."
            " Point dump_dir at a writable folder with free space."
        )
    elif folder is not None:
        message += f" Each rank saved its inputs in {folder}."
    if options["on_nonfinite"] == "raise":
        raise NonFiniteError(f'{message} With a loss scaler, use on_nonfinite="propagate".')
    if any(failures):
        raise OSError(message)
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _dump(folder: Path, stem: str, tensors: Mapping[str, Tensor]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    paths = (folder / f"{stem}-{number}.pt" for number in itertools.count())
    path = next(path for path in paths if not path.exists())
    contents = {name: x.to("cpu", copy=True) for name, x in tensors.items()}
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            torch.save(contents, file)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
