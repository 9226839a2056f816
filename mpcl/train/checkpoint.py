"""Checkpoints that are whole or absent, whenever the job is killed.

Ranks write into `NAME.partial`. Only when all have finished, and the files are on disk, does one
rename give the folder its name. Removal renames first, for the same reason.
"""

import json
import os
import pickle
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from mpcl.train.config import Config
from mpcl.train.engines import Engine
from mpcl.train.errors import JobError
from mpcl.train.ranks import from_every_rank, together

FORMAT = 1

# A resumed job may change these settings. The others shape the stored state.
_FREE_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(["output", "steps", "eval_every", "save_every", "keep_checkpoints"], True),
    "engine": {"deepspeed", "device"},
    "batch": {"microbatch", "keep"},
    "loss": {"options"},
    "optimizer": {"lr", "min_lr", "warmup_steps", "clip"},
    "data": {"eval", "eval_records", "workers", "max_unreadable"},
}


class Checkpoints:
    """`parts` have `state_dict` and `load_state_dict`, and are stored rank by rank."""

    def __init__(self, config: Config, engine: Engine, device: torch.device, **parts: Any) -> None:
        self.config, self.engine = config, engine
        self.parts = parts | {"random": _RandomState(device)}
        self.root = Path(config.output) / "checkpoints"
        self.rank_file = f"rank-{dist.get_rank()}.pt"

    def resume(self, folder: Path) -> None:
        try:
            self.engine.load(folder)
            state = torch.load(folder / self.rank_file, map_location="cpu", weights_only=True)
            for name, part in self.parts.items():
                part.load_state_dict(state[name])
        except (OSError, EOFError, RuntimeError, AssertionError, pickle.UnpicklingError) as error:
            raise _damaged(folder, error) from error

    def save(self, step: int) -> None:
        folder = self.root / f"step-{step:08d}"
        partial, leads = folder.with_suffix(".partial"), dist.get_rank() == 0
        with together():
            if leads:
                for leftover in self.root.glob("step-*.partial"):
                    shutil.rmtree(leftover)
                partial.mkdir(parents=True)
        with together():
            if not partial.is_dir():
                raise JobError(f"{partial} is not visible: output must be shared by all nodes")
            state = {name: part.state_dict() for name, part in self.parts.items()}
            write_tensors(state, partial / self.rank_file)
        try:
            self.engine.save(partial)
        except (OSError, RuntimeError) as error:
            # DeepSpeed's other ranks wait at its barrier, so only leaving can tell them.
            raise JobError(f"cannot write {partial}: {error}") from error
        with together():
            pass  # every rank has closed its files
        with together():
            if leads:
                self._commit(step, partial, folder)

    def _commit(self, step: int, partial: Path, folder: Path) -> None:
        files = [path for path in sorted(partial.rglob("*")) if path.is_file()]
        manifest = {
            "format": FORMAT,
            "step": step,
            "settings": _fixed_settings(self.config),
            "files": {str(path.relative_to(partial)): path.stat().st_size for path in files},
        }
        (partial / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n")
        for path in (*partial.rglob("*"), partial):
            flush_to_disk(path)
        partial.rename(folder)
        flush_to_disk(self.root)
        for old in _complete(self.root)[: -self.config.keep_checkpoints]:
            shutil.rmtree(old.rename(old.with_suffix(".partial")))


def find_latest(config: Config) -> tuple[int, Path | None]:
    """The step and folder to resume from, once all ranks agree that it suits `config`."""
    step, folder = 0, None
    with together():
        if folders := _complete(Path(config.output) / "checkpoints"):
            folder = folders[-1]
            step = _check_manifest(folder, config)
    if len(set(steps := from_every_rank(step))) > 1:
        raise JobError(f"the ranks see checkpoints of steps {steps}: output must be shared by all")
    return step, folder


def write_tensors(state: object, path: Path) -> None:
    """`torch.save`, whose own error for a full disk names neither the file nor the cause."""
    try:
        torch.save(state, path)
    except RuntimeError as error:
        raise OSError(f"cannot write {path}; is the disk full? {error}") from error


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class _RandomState:
    def __init__(self, device: torch.device) -> None:
        self.generators = [torch.default_generator]
        if device.type == "cuda":
            self.generators.append(torch.cuda.default_generators[device.index])

    def state_dict(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self.generators]

    def load_state_dict(self, states: list[torch.Tensor]) -> None:
        for generator, state in zip(self.generators, states, strict=False):
            generator.set_state(state)


def _complete(root: Path) -> list[Path]:
    return sorted(root.glob("step-" + "[0-9]" * 8))


def _damaged(folder: Path, error: Exception) -> JobError:
    return JobError(f"cannot load {folder}: {error}. Move it away to resume from the one before")


def _check_manifest(folder: Path, config: Config) -> int:
    try:
        manifest = json.loads((folder / "manifest.json").read_text())
        if manifest["format"] != FORMAT:
            raise JobError(
                f"{folder} has format {manifest['format']}, and this mpcl reads format {FORMAT}. "
                "Upgrade mpcl"
            )
        for name, size in manifest["files"].items():
            if (found := (folder / name).stat().st_size) != size:
                raise ValueError(f"{name} has {found} bytes, not {size}")
    except (OSError, ValueError, KeyError) as error:
        raise _damaged(folder, error) from None
    now = _fixed_settings(config)
    changes = [
        f"{key} was {was!r} and is {now.get(key)!r}"
        for key, was in manifest["settings"].items()
        if now.get(key) != was
    ]
    if manifest["step"] > config.steps:
        changes.append(f"it is past the job's {config.steps} steps")
    if changes:
        raise JobError(
            f"{folder} is from another job: {'; '.join(changes)}. "
            "Restore the settings to resume, or set output to a new folder"
        )
    return manifest["step"]


def _fixed_settings(config: Config) -> dict[str, Any]:
    def flatten(settings: dict[str, Any], prefix: str) -> dict[str, Any]:
        flat: dict[str, Any] = {}
        for key, value in settings.items():
            is_section = isinstance(value, dict)
            flat |= flatten(value, f"{prefix}{key}.") if is_section else {prefix + key: value}
        return flat

    settings = config.model_dump(mode="json", exclude=_FREE_SETTINGS)
    return flatten(settings, "") | {"the ZeRO stage": config.engine.zero_stage}
