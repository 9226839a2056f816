"""Checkpoints that are whole or absent, whenever the job is killed, and open in any layout.

Ranks write into `NAME.partial`. Only when all have finished, and the files are on disk, does one
rename give the folder its name. Removal renames first, for the same reason.

The model and the optimizer are stored as whole float32 tensors under their names in the unsplit
model, in one `torch.distributed.checkpoint` for each kind.
"""

import os
import pickle
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from mpcl.train.config import Config
from mpcl.train.data import TrainingBatches
from mpcl.train.engines.base import MOMENTS, Engine
from mpcl.train.errors import JobError, writing
from mpcl.train.manifest import Manifest, damaged, read_manifest, write_manifest
from mpcl.train.ranks import from_every_rank, together

_KINDS = ("weight", *MOMENTS)
_UNREADABLE = (OSError, EOFError, RuntimeError, AssertionError, pickle.UnpicklingError)


class Checkpoints:
    """`batches` is None on the stages that read no data."""

    def __init__(self, engine: Engine, batches: TrainingBatches | None) -> None:
        self.config, self.engine, self.batches = engine.config, engine, batches
        self.root = Path(self.config.output) / "checkpoints"
        self.generators = [torch.default_generator]
        if engine.device.type == "cuda":
            self.generators.append(torch.cuda.default_generators[engine.device.index])

    def resume(self, saved: Manifest) -> None:
        try:
            if saved.format == 1:
                self.engine.load_format_1(saved.folder)
            else:
                self._load_tensors(saved)
            with together():
                self._load_rank_state(saved)
        except (*_UNREADABLE, dcp.CheckpointException) as error:
            raise damaged(saved.folder, error) from error

    def save(self, step: int, data_digest: str | None) -> None:
        folder = self.root / f"step-{step:08d}"
        partial, leads = folder.with_suffix(".partial"), dist.get_rank() == 0
        with together():
            if leads:
                for leftover in self.root.glob("step-*.partial"):
                    shutil.rmtree(leftover)
                partial.mkdir(parents=True)
        adam_steps = max(from_every_rank(self.engine.adam_steps()))  # a shard may be empty
        with together():
            if not partial.is_dir():
                raise JobError(f"{partial} is not visible: output must be shared by all nodes")
            state = {
                "adam_steps": adam_steps,
                "loss": self.engine.loss.state_dict(),
                "data": self.batches and self.batches.state_dict(),
                "random": [generator.get_state() for generator in self.generators],
            }
            write_tensors(state, partial / f"rank-{dist.get_rank()}.pt")
        for kind in _KINDS:
            try:
                dcp.save(self._own_tensors(kind), checkpoint_id=partial / kind)
            except dcp.CheckpointException as error:  # raised on every rank
                rank, (cause, _) = min(error.failures.items())
                raise JobError(
                    f"on rank {rank}: cannot write {partial / kind}; is the disk full? {cause}"
                ) from None
        write_manifest(partial, step, self.config, data_digest)
        with together():
            if leads:
                flush_to_disk(*partial.rglob("*"), partial)
                partial.rename(folder)
                flush_to_disk(self.root)
                for old in _complete(self.root)[: -self.config.keep_checkpoints]:
                    shutil.rmtree(old.rename(old.with_suffix(".partial")))

    def _learned(self) -> dict[str, Tensor]:
        named = self.engine.model.named_parameters(remove_duplicate=False)
        return {name: x for name, x in named if x.requires_grad}

    def _own_tensors(self, kind: str) -> dict[str, Tensor]:
        """A stage's replicas take its tensors in turn, so each holds and writes only a share."""
        engine, learned, own = self.engine, self._learned(), {}
        tensors = engine.weights() if kind == "weight" else learned
        for index, (name, x) in enumerate(tensors.items()):
            whole = engine.gather(learned[name], kind) if name in learned else x
            if index % self.config.engine.replicas == engine.replica:
                own[name] = whole.to("cpu", copy=True)
        return own

    def _load_tensors(self, saved: Manifest) -> None:
        engine, learned = self.engine, self._learned()
        engine.start_optimizer(_rank_state(saved, 0)["adam_steps"])
        tensors = {
            name: torch.empty(x.shape, dtype=torch.float32 if name in learned else x.dtype)
            for name, x in engine.weights().items()
        }
        for kind in _KINDS:
            dcp.load(tensors, checkpoint_id=saved.folder / kind)
            if kind == "weight":
                engine.set_weights(tensors)
                tensors = {name: tensors[name] for name in learned}
            for name, parameter in learned.items():
                engine.scatter(parameter, kind, tensors[name])

    def _load_rank_state(self, saved: Manifest) -> None:
        now, ranks = self.config.engine, saved.settings["engine.ranks"]
        replicas = ranks // saved.settings["engine.stages"]
        try:  # the last rank is on the last stage, whose ranks all hold the same
            self.engine.loss.load_state_dict(_rank_state(saved, ranks - 1)["loss"])
        except ValueError as error:
            raise JobError(
                f"{saved.folder} does not fit loss.options: {str(error).partition('. ')[0]}. "
                "Restore them to resume, or set output to a new folder"
            ) from None
        if self.batches is not None:
            self.batches.load_state_dict(
                _rank_state(saved, self.engine.replica)["data"]
                if replicas == now.replicas
                else _rank_state(saved, 0)["data"] | {"skipped": {}, "rows_read": 0}
            )
        if (ranks, replicas) == (now.ranks, now.replicas):
            states = _rank_state(saved, dist.get_rank())["random"]
            for generator, state in zip(self.generators, states, strict=False):
                generator.set_state(state)


def find_latest(config: Config) -> Manifest | None:
    """The checkpoint to resume from, once all ranks agree that it is whole and suits `config`."""
    saved = None
    with together():
        if folders := _complete(Path(config.output) / "checkpoints"):
            saved = read_manifest(folders[-1], config)
    if len(set(steps := from_every_rank(saved.step if saved else 0))) > 1:
        raise JobError(f"the ranks see checkpoints of steps {steps}: output must be shared by all")
    return saved


def check_data(saved: Manifest, digest: str, count: int, config: Config) -> None:
    """The consent names the new data, so that one left in a config covers no later change."""
    has_changed = saved.data != digest
    if saved.data is None:  # Without a digest, only the count of records or shards can tell.
        has_changed = _rank_state(saved, 0)["data"].get("size", count) != count
    if has_changed and config.accept_data != digest[:12]:
        raise JobError(
            f"data.train ({config.data.train}) has changed since {saved.folder} was saved, so the "
            "job would repeat or miss records. Restore the data, set output to a new folder or, "
            f"if the change is meant, add accept_data={digest[:12]}"
        )


def write_tensors(state: object, path: Path) -> None:
    with writing(path, RuntimeError):
        torch.save(state, path)


def flush_to_disk(*paths: Path) -> None:
    for path in paths:
        with writing(path), ExitStack() as cleanup:  # a network's disk may only now prove full
            cleanup.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
            os.fsync(descriptor)


def _rank_state(saved: Manifest, rank: int) -> dict[str, Any]:
    try:
        return torch.load(saved.folder / f"rank-{rank}.pt", "cpu", weights_only=True)
    except _UNREADABLE as error:
        raise damaged(saved.folder, error) from error


def _complete(root: Path) -> list[Path]:
    return sorted(root.glob("step-" + "[0-9]" * 8))
