"""The trained weights as safetensors, which load without any engine."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import safetensors.torch

from mpcl.train.checkpoint import flush_to_disk
from mpcl.train.config import Config
from mpcl.train.data import Tokenizer
from mpcl.train.errors import writing
from mpcl.train.model import Model
from mpcl.train.pretrained import POOLINGS, PretrainedTokenizer, build_tokenizer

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
    with writing(path, safetensors.SafetensorError):
        if config.model.pretrained:
            assert isinstance(tokenizer, PretrainedTokenizer)
            shutil.rmtree(partial, ignore_errors=True)
            _write_encoder(model.get_submodule("towers.text.encoder"), tokenizer, config, partial)
            _move_folder(partial, path)
        else:
            settings = config.model_dump(mode="json", include=_STORED_SETTINGS)  # type: ignore[arg-type]
            # One key, since safetensors writes several in any order.
            metadata = {"mpcl": json.dumps({"format": FORMAT, "config": settings})}
            partial.write_bytes(safetensors.torch.save(model.state_dict(), metadata))
            flush_to_disk(partial)
            partial.replace(path)
    return path


def _write_encoder(
    encoder: Any, tokenizer: PretrainedTokenizer, config: Config, folder: Path
) -> None:
    """With the files from which `SentenceTransformer` gives the trained features."""
    encoder.save_pretrained(folder)
    if backend := getattr(tokenizer.inner, "backend_tokenizer", None):
        backend.no_truncation()  # it remembers those of its last call
        backend.no_padding()
    with writing(folder, Exception):  # which is all that the tokenizers library raises
        tokenizer.inner.save_pretrained(folder)
    modules = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    query, passage = config.data.query_prefix, config.data.passage_prefix
    files = {
        "modules.json": [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (path, kind) in enumerate(modules.items())
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": encoder.config.hidden_size}
        | {flag: ours == config.model.pooling for ours, (_, flag) in POOLINGS.items()},
        "config_sentence_transformers.json": {
            "prompts": {"query": query, "document": passage},
            "similarity_fn_name": "cosine",
        },
    }
    (folder / "1_Pooling").mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=1) + "\n")


def _move_folder(source: Path, target: Path) -> None:
    """Into an existing folder file by file, so that none is ever missing and others stay."""
    files = [x for x in source.rglob("*") if x.is_file()]
    flush_to_disk(*files)
    for path in files if target.exists() else [source]:
        os.renames(path, target / path.relative_to(source))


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
