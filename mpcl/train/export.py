"""The trained weights as safetensors, which load without any engine."""

import json
import shutil
from pathlib import Path

import safetensors.torch

from mpcl.train.checkpoint import flush_to_disk
from mpcl.train.config import Config
from mpcl.train.data import Tokenizer
from mpcl.train.errors import JobError
from mpcl.train.model import Model
from mpcl.train.pretrained import PretrainedTokenizer, build_tokenizer

FORMAT = 1

# What rebuilds the model. The paths of the user's data stay out of a file that may be shared.
_STORED_SETTINGS = {
    "model": True,
    "loss": {"name", "scale", "learn_scale"},
    "data": {"image_size", "text_length", "passage_length", "crops"},
}


def export_model(model: Model, tokenizer: Tokenizer, config: Config) -> Path:
    """Write `model.safetensors`, or for a pretrained encoder a Hugging Face folder, `encoder`."""
    path = Path(config.output) / ("encoder" if config.model.pretrained else "model.safetensors")
    partial = path.with_suffix(".partial")
    try:
        if config.model.pretrained:
            assert isinstance(tokenizer, PretrainedTokenizer)
            shutil.rmtree(partial, ignore_errors=True)
            model.get_submodule("towers.text.encoder").save_pretrained(partial)  # type: ignore[operator]
            tokenizer.inner.save_pretrained(partial)
            _move_folder(partial, path)
        else:
            settings = config.model_dump(mode="json", include=_STORED_SETTINGS)  # type: ignore[arg-type]
            # One key, since safetensors writes several in any order.
            metadata = {"mpcl": json.dumps({"format": FORMAT, "config": settings})}
            partial.write_bytes(safetensors.torch.save(model.state_dict(), metadata))
            flush_to_disk(partial)
            partial.replace(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise JobError(f"cannot write {path}: {error}") from error
    return path


def _move_folder(source: Path, target: Path) -> None:
    """Into an existing folder file by file, so that none is ever missing and others stay."""
    files = [path for path in source.rglob("*") if path.is_file()]
    for file in files:
        flush_to_disk(file)
    if not target.exists():
        source.rename(target)
        return
    for file in files:
        destination = target / file.relative_to(source)
        destination.parent.mkdir(parents=True, exist_ok=True)
        file.replace(destination)
    shutil.rmtree(source)


def load_model(path: str | Path) -> tuple[Model, Tokenizer]:
    """The model in a `model.safetensors`, in evaluation mode, and its tokenizer."""
    with safetensors.safe_open(path, "pt") as file:
        stored = json.loads((file.metadata() or {}).get("mpcl", "{}"))
    if stored.get("format") != FORMAT:
        raise ValueError(f"{path} is not an export of format {FORMAT} by `mpcl train`")
    config = Config.model_validate(stored["config"])
    model = Model(config)
    model.load_state_dict(safetensors.torch.load_file(path))
    return model.eval(), build_tokenizer(config.model)
