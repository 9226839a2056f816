"""Saves the inputs of a non-finite loss, and raises on every rank if asked to."""

import itertools
import os
import warnings
from collections.abc import Mapping
from pathlib import Path

import torch

from mpcl.comm import by_rank, gather_objects
from mpcl.errors import NonFiniteError
from mpcl.losses.call import Call
from mpcl.losses.options import Options


def report_nonfinite(call: Call, options: Options, evidence: Mapping[str, object]) -> None:
    """Every rank calls this when the loss is not finite."""
    culprits = [name for name, x in call.inputs.floats().items() if not x.isfinite().all()]
    failure = None
    if options.dump_dir is not None:
        try:
            _dump(call, Path(options.dump_dir), evidence)
        except (OSError, RuntimeError) as error:  # torch.save turns a full disk into the latter
            failure = str(error.__context__ or error)
    reports = gather_objects(call.peers, [", ".join(culprits) or None, failure], call.inputs.device)
    all_culprits, failures = zip(*reports, strict=True)

    if any(all_culprits):
        found = by_rank(call.peers, all_culprits, "{finding} on {ranks}")
        message = f"{call.caller}: NaN or infinity in {found}. Check what produces it."
    else:
        message = f"{call.caller}: the loss overflowed. Normalise the inputs or bound the scale."
    if any(failures):
        message += (
            f" The inputs could not be saved in dump_dir ({by_rank(call.peers, failures)})."
            " Point dump_dir at a writable folder with free space."
        )
    elif options.dump_dir is not None:
        message += f" Each rank saved its inputs in {options.dump_dir}."
    if options.on_nonfinite == "raise":
        raise NonFiniteError(f'{message} With a loss scaler, use on_nonfinite="propagate".')
    if any(failures):
        raise OSError(message)
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _dump(call: Call, folder: Path, evidence: Mapping[str, object]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    stem = f"{call.caller}-rank{call.peers.global_rank(call.peers.rank)}"
    paths = (folder / f"{stem}-{number}.pt" for number in itertools.count())
    path = next(path for path in paths if not path.exists())
    contents = {
        name: x.to("cpu", copy=True) if isinstance(x, torch.Tensor) else x
        for name, x in {**call.inputs.tensors, **evidence}.items()
    }
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            torch.save(contents, file)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
