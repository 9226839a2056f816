"""Reads a config file and its overrides.

PyYAML leaves every value as text, and pydantic converts it by the schema: `1e-4` is a number where
a number is wanted, and `no` or `007` stays text where text is wanted.
"""

import difflib
import itertools
import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, get_origin

import yaml
from pydantic import BaseModel, ValidationError

from mpcl.train.config import Config
from mpcl.train.data.config import Crop
from mpcl.train.errors import JobError

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 256 * 1024, 16, 10_000

_TOO_LARGE = f"a config may have at most {MAX_DEPTH} levels and at most {MAX_VALUES:,} values"


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Read the YAML file at `path`, then apply `overrides` of the form `section.key=value`."""
    path, count = Path(path), itertools.count(1)

    def typed(value: Any, key: tuple[Any, ...]) -> Any:
        # Aliases can nest and multiply far beyond what the text shows.
        if len(key) > MAX_DEPTH or next(count) > MAX_VALUES:
            raise JobError(f"{path}: {_TOO_LARGE}")
        if isinstance(value, list):
            return [typed(item, (*key, i)) for i, item in enumerate(value)]
        if isinstance(value, dict):
            return {str(name): typed(x, (*key, name)) for name, x in value.items()}
        if isinstance(value := _scalar(value, key), str) and key == ("engine", "deepspeed"):
            file = Path(os.path.expanduser(value))
            return typed(_read(beside if (beside := path.parent / file).exists() else file), key)
        return value

    settings = typed(_read(path), ())
    for override in overrides:
        name, equals, text = override.partition("=")
        section, key = settings, tuple(name.strip().split("."))
        if not equals:
            raise JobError(f"{override}: expected key=value, as in optimizer.lr=1e-4")
        for part in key[:-1]:
            if not isinstance(section := section.setdefault(part, {}), dict):
                raise JobError(f"{override}: {part!r} has no keys; replace it whole")
        if text.startswith(("[", "{")) and _kind(key) not in (str, str | None):
            section[key[-1]] = typed(_parse(text, override), key)
        else:  # here a tilde is the shell's word for home, and not YAML's for nothing
            section[key[-1]] = typed(_Quoted(text) if text == "~" else text, key)
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        raise JobError("\n".join(map(_explain, error.errors()))) from None


def suggestion(name: str, known: Iterable[str], cutoff: float = 0.7) -> str:
    """The end of a message about an unknown name: empty, unless a known one is near."""
    near = difflib.get_close_matches(name.lower(), list(known), n=1, cutoff=cutoff)
    return f"; did you mean {near[0]!r}?" if near else ""


def dotted_keys(schema: type[BaseModel], prefix: str = "") -> dict[str, Any]:
    """Every key, with its field."""
    keys = {}
    for name, field in schema.model_fields.items():
        keys[prefix + name] = field
        if isinstance(field.default, BaseModel):
            keys |= dotted_keys(type(field.default), f"{prefix}{name}.")
    return keys


_FIELDS = dotted_keys(Config)


class _Quoted(str):
    """Text that is never a number or null."""


class _Loader(yaml.BaseLoader):
    def construct_scalar(self, node: Any) -> str:
        return _Quoted(node.value) if node.style else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        for (key, _), first in zip(node.value, [*mapping, None], strict=False):
            if key.value != first:  # PyYAML would keep the last
                cause = f"{key.value} is set twice; keep one"
                raise yaml.MarkedYAMLError(problem=cause, problem_mark=key.start_mark)
        return mapping.pop("<<") | mapping if isinstance(mapping.get("<<"), dict) else mapping


def _kind(key: tuple[Any, ...]) -> Any:
    return getattr(_FIELDS.get(".".join(map(str, key))), "annotation", None)


def _scalar(text: str, key: tuple[Any, ...]) -> Any:
    kind, word = _kind(key), text.lower()
    if get_origin(kind) is Literal:
        return word
    if isinstance(text, _Quoted):
        return str(text)
    if word in (("null", "~") if kind is str else ("", "~", "null", "none")):
        default = _FIELDS[".".join(key)].default if kind else None
        return {} if isinstance(default, BaseModel | dict) else default if kind is str else None
    for number in () if kind in (str, str | None) else (int, float):
        with suppress(ValueError):
            return number(text)
    # Elsewhere the schema decides: where a number is wanted, True would pass for 1.
    return (
        yaml.SafeLoader.bool_values.get(word, text) if {"options", "deepspeed"} & {*key} else text
    )


def _explain(problem: Any) -> str:
    key, message = problem["loc"], problem["msg"].removeprefix("Value error, ")
    name = ".".join(map(str, key))
    if problem["type"] == "extra_forbidden":
        known = Crop.model_fields if key[:2] == ("data", "crops") else _FIELDS
        # By the last part: a section's name in common says little.
        leaves = {x: x.rpartition(".")[2] for x in known}
        near = difflib.get_close_matches(key[-1].lower(), leaves.values(), n=1, cutoff=0.7)
        return f"unknown key {name!r}{suggestion(name, (x for x in known if leaves[x] in near), 0)}"
    if problem["type"] not in ("value_error", "missing"):
        message = f"{message[0].lower()}{message[1:]}; got {problem['input']!r}"
    return f"{name}: {message}" if name else message


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            if len(raw := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise JobError(f"{path}: a config may be at most {MAX_BYTES // 1024} KiB long")
        text = raw.decode(json.detect_encoding(raw))  # YAML has JSON's encodings
    except OSError as error:
        raise JobError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise JobError(f"{path}:{line}: not UTF-8 or UTF-16; save the file as UTF-8") from None
    # JSON is YAML, but for the tabs that it may be indented with.
    text = text.replace("\t", " ") if path.suffix.lower() == ".json" else text
    if not isinstance(settings := _parse(text, str(path)), dict):
        raise JobError(f"{path}:1: expected settings, as lines of `key: value`")
    return settings


def _parse(text: str, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except RecursionError:
        raise JobError(f"{source}: {_TOO_LARGE}") from None
    except yaml.reader.ReaderError as error:
        line, cause = text.count("\n", 0, error.position), f"not text: {error.reason}"
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        cause = "not valid YAML: " + ", ".join(filter(None, (error.context, error.problem)))
        cause += " (YAML does not count its no-break spaces as spaces)" * ("\xa0" in text)
    raise JobError(f"{source}:{line + 1}: {cause}")
