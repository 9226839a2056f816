"""Reads a config file and its overrides.

PyYAML leaves every value as text, and pydantic converts it by the schema: `1e-4` is a number where
a number is wanted, and `no` or `007` stays text where text is wanted.
"""

import difflib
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

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_TOO_LARGE = f"a config may have at most {MAX_DEPTH} levels and at most {MAX_VALUES:,} values"


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Read the YAML file at `path`, then apply `overrides` of the form `section.key=value`."""
    reader = _Reader(Path(path))
    settings = reader.typed(_read(Path(path)), (), str(path))
    for override in overrides:
        reader.apply(settings, override)
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        raise JobError("\n".join(map(reader.explain, error.errors()))) from None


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


class _Text(str):
    line, is_quoted = 1, False


class _Loader(yaml.BaseLoader):
    def construct_scalar(self, node: Any) -> _Text:
        text = _Text(node.value)
        text.line, text.is_quoted = node.start_mark.line + 1, bool(node.style)
        return text

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        for (key, _), first in zip(node.value, [*mapping, None], strict=False):
            if key.value != first:  # PyYAML would keep the last
                cause = f"{key.value} is set twice; keep one"
                raise yaml.MarkedYAMLError(problem=cause, problem_mark=key.start_mark)
        return mapping.pop("<<") | mapping if isinstance(mapping.get("<<"), dict) else mapping


class _Reader:
    """Prepares values for pydantic, and remembers where each key was written."""

    def __init__(self, path: Path) -> None:
        self.path, self.values = path, 0
        self.places: dict[tuple[Any, ...], str] = {(): str(path)}

    def apply(self, settings: dict[str, Any], override: str) -> None:
        name, equals, text = override.partition("=")
        key, source = tuple(name.strip().split(".")), f"override {override!r}"
        if not equals:
            raise JobError(f"{source}: expected key=value, as in optimizer.lr=1e-4")
        for depth, part in enumerate(key[:-1], 1):
            self.places.setdefault(key[:depth], source)
            if not isinstance(settings := settings.setdefault(part, {}), dict):
                raise JobError(f"{source}: {part!r} has no keys; replace it whole")
        is_text = getattr(_FIELDS.get(name.strip()), "annotation", None) in (str, str | None)
        value = _parse(text, source) if text.startswith(("[", "{")) and not is_text else _Text(text)
        settings.pop(key[-1], None)
        # In an override, a tilde is the shell's word for home and not YAML's for nothing.
        settings |= self.typed({key[-1]: text if text == "~" else value}, key[:-1], source)

    def typed(self, value: Any, key: tuple[Any, ...], source: str) -> Any:
        self.values += 1  # aliases can nest and multiply far beyond what the text shows
        if len(key) > MAX_DEPTH or self.values > MAX_VALUES:
            raise JobError(f"{source}: {_TOO_LARGE}")
        if isinstance(value, list):
            return [self.typed(item, (*key, i), source) for i, item in enumerate(value)]
        if isinstance(value, dict):
            self.places |= {
                (*key, name): _place(source, getattr(name, "line", 0)) for name in value
            }
            return {str(name): self.typed(x, (*key, name), source) for name, x in value.items()}
        field, text, word = _FIELDS.get(".".join(map(str, key))), str(value), value.lower()
        kind, is_bare = field and field.annotation, not getattr(value, "is_quoted", True)
        if is_bare and word in (("null", "~") if kind is str else ("", "~", "null", "none")):
            is_section = field and isinstance(field.default, BaseModel | dict)
            return {} if is_section else field.default if field and kind is str else None
        if key == ("engine", "deepspeed"):
            path = Path(os.path.expanduser(text))
            path = beside if (beside := self.path.parent / path).exists() else path
            return self.typed(_read(path), key, str(path))
        if get_origin(kind) is Literal:
            return word
        if not is_bare or kind in (str, str | None):
            return text
        for number in (int, float):
            with suppress(ValueError):
                return number(text)
        # Elsewhere the schema decides: where a number is wanted, True would pass for 1.
        return _BOOLEANS.get(word, text) if {"options", "deepspeed"} & {*key} else text

    def explain(self, problem: Any) -> str:
        key, message = problem["loc"], problem["msg"].removeprefix("Value error, ")
        name = ".".join(map(str, key))
        place = next(filter(None, (self.places.get(key[:end]) for end in range(len(key), -1, -1))))
        if problem["type"] == "extra_forbidden":
            known = Crop.model_fields if key[:2] == ("data", "crops") else _FIELDS
            # By the last part: a section's name in common says little.
            leaves = {x: x.rpartition(".")[2] for x in known}
            near = difflib.get_close_matches(key[-1].lower(), leaves.values(), n=1, cutoff=0.7)
            hint = suggestion(name, (x for x in known if leaves[x] in near), cutoff=0)
            return f"{place}: unknown key {name!r}{hint}"
        if problem["type"] not in ("value_error", "missing"):
            message = f"{message[0].lower()}{message[1:]}; got {problem['input']!r}"
        return ": ".join(filter(None, (place, name, message)))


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
    raise JobError(f"{_place(source, line + 1)}: {cause}")


def _place(source: str, line: int) -> str:
    return source if source.startswith("override ") else f"{source}:{line}"
