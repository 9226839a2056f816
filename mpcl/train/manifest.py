"""A checkpoint's manifest: which job it is from, and whether its files are whole."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile, ZipFile, is_zipfile

import torch.distributed as dist

from mpcl.train.config import Config
from mpcl.train.errors import JobError, writing
from mpcl.train.ranks import from_every_rank, together

FORMAT = 2

# A resumed job may change these settings. The others shape the stored state.
_FREE_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(["output", "steps", "eval_every", "save_every", "keep_checkpoints"], True),
    "accept_data": True,
    "engine": {"deepspeed", "device", "distributed_optimizer", "overlap_grad_reduce"},
    "batch": {"microbatch", "keep", "once"},
    "loss": {"options"},
    "optimizer": {"lr", "min_lr", "warmup_steps", "clip"},
    "data": {"eval", "eval_records", "workers", "prefetch", "max_unreadable"},
}
# These too, but for format 1.
_LAYOUT = ("engine.name", "engine.ranks", "engine.stages", "the ZeRO stage")


class Manifest(NamedTuple):
    folder: Path
    format: int
    step: int
    settings: dict[str, Any]
    data: str | None  # the training data's digest, which the first checkpoints did not store


def write_manifest(folder: Path, step: int, config: Config, data: str | None) -> None:
    """All ranks call it, and share the reading."""
    files = {}
    with together():
        names = sorted(str(x.relative_to(folder)) for x in folder.rglob("*") if x.is_file())
    # One rank's listing: on a shared file system the others' may lag.
    names = from_every_rank(names if dist.get_rank() == 0 else None)[0]
    with together():
        for name in _own_share(names):
            files[name] = {"size": (folder / name).stat().st_size, "sha256": _digest(folder / name)}
    files = {name: x for part in from_every_rank(files) for name, x in part.items()}
    manifest = {"format": FORMAT, "step": step, "settings": _settings(config), "files": files}
    manifest["data"] = data
    manifest["sha256"] = _checksum(manifest)
    with together(), writing(path := folder / "manifest.json"):
        if dist.get_rank() == 0:
            path.write_text(json.dumps(manifest, indent=1) + "\n")


def read_manifest(folder: Path, config: Config) -> Manifest:
    """Checks the settings, and this rank's share of the files."""
    try:
        stored = json.loads((folder / "manifest.json").read_text())
        if stored["format"] not in (1, FORMAT):
            raise JobError(
                f"{folder} has format {stored['format']}, and this mpcl reads formats up to "
                f"{FORMAT}. Upgrade mpcl"
            )
        step, checksum = stored["step"], stored.pop("sha256", None)
        if folder.name != f"step-{step:08d}":
            raise ValueError(f"manifest.json says step {step}, and the folder's name does not")
        if checksum not in (None, _checksum(stored)):
            raise ValueError("manifest.json is damaged: its content has changed since the save")
        settings = dict(stored["settings"])
        manifest = Manifest(folder, stored["format"], step, settings, stored.get("data"))
        _check_settings(manifest, config)
        for name in _own_share(sorted(stored["files"])):
            _check_file(folder / name, stored["files"][name])
    except (OSError, ValueError, KeyError, TypeError, BadZipFile) as error:
        raise damaged(folder, error) from None
    return manifest


def damaged(folder: Path, error: BaseException) -> JobError:
    return JobError(f"cannot load {folder}: {error}. Move it away to resume from the one before")


def _check_file(path: Path, stored: int | dict[str, Any]) -> None:
    """Format 1 stored only a size, but `torch.save` wrote zip files, which have checksums."""
    size = stored if isinstance(stored, int) else stored["size"]
    if (found := path.stat().st_size) != size:
        raise ValueError(f"{path.name} has {found} bytes, not {size}")
    if isinstance(stored, dict):
        is_whole = _digest(path) == stored["sha256"]
    else:
        is_whole = path.suffix != ".pt" or (is_zipfile(path) and not ZipFile(path).testzip())
    if not is_whole:
        raise ValueError(f"{path.name} is damaged: its content has changed since the save")


def _check_settings(manifest: Manifest, config: Config) -> None:
    now, free = _settings(config), set(_LAYOUT if manifest.format > 1 else ())
    if config.model.pretrained and "pooling" not in config.model.model_fields_set:
        free.add("model.pooling")  # the job takes the checkpoint's
    changed = [key for key, was in manifest.settings.items() if now.get(key) != was]
    changes = [
        f"{key} was {manifest.settings[key]!r} and is {now.get(key)!r}"
        for key in changed
        if key not in free
    ]
    if changes and set(changed) <= {*_LAYOUT, *free}:
        raise JobError(
            f"{manifest.folder} has format 1, which opens only in its own layout: "
            f"{'; '.join(changes)}. Resume it there once, and the next save opens in any"
        )
    if manifest.step > config.steps:
        changes.append(f"it is past the job's {config.steps} steps")
    if changes:
        raise JobError(
            f"{manifest.folder} is from another job: {'; '.join(changes)}. "
            "Restore the settings to resume, or set output to a new folder"
        )


def _settings(config: Config) -> dict[str, Any]:
    def flatten(settings: dict[str, Any], prefix: str) -> dict[str, Any]:
        flat: dict[str, Any] = {}
        for key, value in settings.items():
            is_section = isinstance(value, dict)
            flat |= flatten(value, f"{prefix}{key}.") if is_section else {prefix + key: value}
        return flat

    settings = config.model_dump(mode="json", exclude=_FREE_SETTINGS)
    return flatten(settings, "") | {"the ZeRO stage": config.engine.zero_stage}


def _checksum(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _own_share(names: list[str]) -> list[str]:
    return names[dist.get_rank() :: dist.get_world_size()]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
