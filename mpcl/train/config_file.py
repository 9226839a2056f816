"""Reads a config file and its overrides.

The schema, not YAML's guess, decides each value's type: `1e-4` is a number where a number is
wanted, and `no` or `007` stays text where text is wanted.
"""

import difflib
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError

from mpcl.train.config import Config
from mpcl.train.data.text_file import detect_encoding
from mpcl.train.errors import JobError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_VALUES = 10_000

_NULLS = ("", "~", "null", "none")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DEFAULT = object()  # stands for a key that is as good as left out

Key = tuple[str | int, ...]


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Read the YAML file at `path`, then apply `overrides` of the form `section.key=value`."""
    reader = _Reader(Path(path).parent)
    settings = reader.read_file(Path(path), Config, ())
    for override in overrides:
        reader.apply(settings, override)
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        problems = (reader.explain(problem, str(path)) for problem in error.errors())
        raise JobError("\n".join(problems)) from None


def suggestion(name: str, known: Iterable[str], cutoff: float = 0.7) -> str:
    """The end of a message about an unknown name: empty, unless a known one is near."""
    near = difflib.get_close_matches(name.lower(), list(known), n=1, cutoff=cutoff)
    return f"; did you mean {near[0]!r}?" if near else ""


def dotted_keys(schema: type[BaseModel], prefix: str = "") -> list[str]:
    keys = []
    for name, field in schema.model_fields.items():
        keys.append(prefix + name)
        if _is_section(field.annotation):
            keys += dotted_keys(field.annotation, f"{prefix}{name}.")  # type: ignore[arg-type]
    return keys


class _Reader:
    """Turns YAML nodes into plain values, and remembers where each was written."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.places: dict[Key, str] = {}
        self.source = ""
        self.is_file = True
        self.values = 0

    def read_file(self, path: Path, kind: Any, key: Key) -> dict[str, Any]:
        outer = self.source, self.is_file
        self.source, self.is_file = str(path), True
        text = _read_text(path)
        # JSON is YAML, but for the tabs that it may be indented with.
        node = self._parse(text.replace("\t", " ") if path.suffix.lower() == ".json" else text)
        if not isinstance(node, yaml.MappingNode):
            raise JobError(f"{path}:1: expected settings, as lines of `key: value`")
        settings = self._convert(node, kind, key)
        self.source, self.is_file = outer
        return settings

    def apply(self, settings: dict[str, Any], override: str) -> None:
        self.source, self.is_file = f"override {override!r}", False
        name, equals, text = override.partition("=")
        if not equals:
            raise JobError(f"{self.source}: expected key=value, as in optimizer.lr=1e-4")
        key = tuple(name.strip().split("."))
        kind: Any = Config
        for depth in range(len(key)):
            kind = _child_kind(kind, key[: depth + 1], self.source, whole=key)
        for part in key[:-1]:
            settings = settings.setdefault(part, {})
            if not isinstance(settings, dict):
                raise JobError(f"{self.source}: {part!r} has no keys; replace it whole")
        is_nested = text.startswith(("[", "{")) and not _is_text(kind)
        node = self._parse(text) if is_nested else yaml.ScalarNode("", text)
        settings[key[-1]] = self._convert(node, kind, key)
        if settings[key[-1]] is _DEFAULT:
            del settings[key[-1]]

    def explain(self, problem: Any, default_place: str) -> str:
        key = problem["loc"]
        known = (key[:end] for end in range(len(key), 0, -1) if key[:end] in self.places)
        place = self.places.get(next(known, None), default_place)  # type: ignore[arg-type]
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] not in ("value_error", "missing"):
            message = f"{message[0].lower()}{message[1:]}; got {problem['input']!r}"
        return ": ".join(filter(None, (place, _dotted(key), message)))

    def _place(self, mark: Any) -> str:
        return f"{self.source}:{mark.line + 1}" if self.is_file and mark else self.source

    def _parse(self, text: str) -> Any:
        try:
            depth = 0
            for event in yaml.parse(text, yaml.SafeLoader):
                depth += isinstance(event, yaml.CollectionStartEvent)
                depth -= isinstance(event, yaml.CollectionEndEvent)
                _check_depth(depth, self._place(event.start_mark))
            return yaml.compose(text, yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            cause = ", ".join(filter(None, (error.context, error.problem)))
            if "\xa0" in text:
                cause += " (the file has no-break spaces, which YAML does not count as spaces)"
            raise JobError(f"{self._place(error.problem_mark)}: not valid YAML: {cause}") from None
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, error.position) + 1
            raise JobError(f"{self.source}:{line}: not text: {error.reason}") from None

    def _convert(self, node: Any, kind: Any, key: Key) -> Any:
        place = self.places[key] = self._place(node.start_mark)
        # Aliases can nest and multiply far beyond what the text shows.
        _check_depth(len(key), place)
        self.values += 1
        if self.values > MAX_VALUES:
            raise JobError(f"{place}: a config may hold at most {MAX_VALUES:,} values")
        if isinstance(node, yaml.MappingNode):
            return self._convert_mapping(node, kind, key)
        if isinstance(node, yaml.SequenceNode):
            item_kind = get_args(kind)[0] if get_origin(kind) in (list, tuple) else Any
            return [self._convert(item, item_kind, (*key, i)) for i, item in enumerate(node.value)]
        is_null = node.style is None and node.value.lower() in _NULLS
        if kind is str and is_null and node.value.lower() in ("null", "~"):
            # In an override, a tilde is the shell's word for home and not YAML's for nothing.
            return _DEFAULT if self.is_file or node.value != "~" else node.value
        if _is_text(kind):
            return None if is_null and kind is not str else node.value
        if get_origin(kind) is Literal:
            return node.value.lower()
        if is_null and (_is_section(kind) or get_origin(kind) is dict):
            return {}
        if key == ("engine", "deepspeed"):
            path = Path(os.path.expanduser(node.value))
            beside = self.folder / path
            return self.read_file(beside if beside.exists() else path, Any, key)
        return _infer(node.value, kind) if node.style is None else node.value

    def _convert_mapping(self, node: Any, kind: Any, key: Key) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        settings: dict[str, Any] = {}
        for name_node, value in node.value:
            name, place = name_node.value, self._place(name_node.start_mark)
            if not isinstance(name, str):
                raise JobError(f"{place}: a key must be a plain name")
            if name in settings:
                raise JobError(f"{place}: {_dotted((*key, name))} is set twice; keep one")
            if name == "<<" and isinstance(value, yaml.MappingNode):
                merged = self._convert(value, kind, (*key, name))
            else:
                child = (*key, name)
                settings[name] = self._convert(value, _child_kind(kind, child, place), child)
                self.places[child] = place
        return {name: x for name, x in (merged | settings).items() if x is not _DEFAULT}


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise JobError(f"{path}: {error.strerror}") from None
    if len(raw) > MAX_BYTES:
        raise JobError(f"{path}: a config may be at most {MAX_BYTES // 1024} KiB long")
    try:
        return raw.decode(detect_encoding(raw)).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise JobError(f"{path}:{line}: not UTF-8 or UTF-16; save the file as UTF-8") from None


def _check_depth(depth: int, place: str) -> None:
    if depth > MAX_DEPTH:
        raise JobError(f"{place}: a config may be nested at most {MAX_DEPTH} levels deep")


def _child_kind(kind: Any, key: Key, place: str, whole: Key | None = None) -> Any:
    """The type of the last part of `key`, given its parent's."""
    if not _is_section(kind):
        return Any
    if key[-1] in kind.model_fields:
        return kind.model_fields[key[-1]].annotation
    name, keys = _dotted(whole or key), dotted_keys(Config)
    misplaced = [known for known in keys if known.split(".")[-1] == name.split(".")[-1]]
    in_list = any(isinstance(part, int) for part in key)
    if in_list:
        hint = suggestion(str(key[-1]), kind.model_fields)
    elif misplaced:
        hint = suggestion(name, misplaced, cutoff=0)
    else:
        # By the last part: a section's name in common says little.
        leaves = [known.split(".")[-1] for known in keys]
        near = difflib.get_close_matches(name.lower().split(".")[-1], leaves, cutoff=0.7)
        hint = suggestion(name, (known for known in keys if known.split(".")[-1] in near), 0)
    raise JobError(f"{place}: unknown key {name!r}{hint}")


def _is_section(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, BaseModel)


def _is_text(kind: Any) -> bool:
    return kind in (str, str | None)


def _infer(text: str, kind: Any) -> object:
    if text.lower() in _NULLS:
        return None
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    # Where a number is wanted, True would pass for 1.
    return _BOOLEANS.get(text.lower(), text) if kind in (bool, Any) else text


def _dotted(key: Key) -> str:
    return ".".join(str(part) for part in key if part != "<<")
