"""Retrieval data, one query a line, as FlagEmbedding, Tevatron or sentence-transformers have it."""

import json
import re
from collections.abc import Callable
from typing import Any

from mpcl.train.data.records import DataError, Indexed, Query
from mpcl.train.data.text_file import Line, TextFile

_FLOAT32_MAX = 3.4e38
_PRINTED_LIST = re.compile(r"""\[\s*+(['"{].*['"}]\s*|[\d,\s]*)\]""", re.DOTALL)
# Each format's keys for the positives and the negatives.
_PASSAGE_KEYS = {"pos": "neg", "positive_passages": "negative_passages", "positive": "negative"}


class JsonLines(Indexed):
    """Broken scores are an error if the job `needs_scores`, and are otherwise left out."""

    def __init__(
        self, file: TextFile, check: Callable[[Query], None] | None, needs_scores: bool
    ) -> None:
        self._file, self._needs_scores = file, needs_scores
        self.format = f"JSON lines of queries and passages ({file.encoding})"
        has_text = False
        for line in file.lines():
            if line.text.strip():
                query = self._parse(line)
                if check:
                    check(query)
                file.mark(line)
                has_text = has_text or not "".join(query.positives + query.negatives).isdecimal()
        if len(file) and not has_text:
            raise DataError(
                f"{file.path}: every passage is a whole number. Replace the ids with their texts."
            )

    def __len__(self) -> int:
        return len(self._file)

    def digest(self) -> str:
        return self._file.digest()

    def __getitem__(self, index: int) -> Query:
        return self._parse(next(self._file.record(index)))

    def _parse(self, line: Line) -> Query:
        if line.text.lstrip().startswith("["):
            raise self._file.error(
                line.number, "an array, but each line must hold one object. Run: jq -c '.[]' FILE"
            )
        try:
            fields = json.loads(line.text.rstrip(), object_pairs_hook=_object)
            return _query(fields, self._file.location(line.number), self._needs_scores)
        except json.JSONDecodeError as error:
            cause = (
                f"not valid JSON at column {error.colno} ({error.msg}). "
                "Each line must hold one whole object, as `jq -c` writes it."
            )
        except RecursionError:
            cause = "nested too deeply"
        except ValueError as error:
            cause = str(error)
        raise self._file.error(line.number, cause)


class _Repeated:
    """The value of a key that an object has twice, which matters only if the key is used."""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        key = key.strip().lower()
        fields[key] = _Repeated if key in fields else value
    return fields


def _get(fields: dict[str, Any], key: str) -> Any:
    if (value := fields.get(key)) is _Repeated:
        raise ValueError(f"the key {key!r} appears twice")
    return value


def _query(fields: Any, location: str, needs_scores: bool) -> Query:
    if not isinstance(fields, dict):
        raise ValueError(f"expected an object, but found {_brief(fields)}")
    query_key = "anchor" if "query" not in fields and "anchor" in fields else "query"
    keys = [key for key in _PASSAGE_KEYS if key in fields]
    if not keys and "positive_document_ids" in fields:
        raise ValueError(
            "Tevatron's ids point into a corpus file, which is not read. Put the passages "
            "themselves under 'positive_passages' and 'negative_passages'."
        )
    if query_key not in fields or not keys or keys[:2] == ["pos", "positive_passages"]:
        raise ValueError(
            "expected the key 'query' or 'anchor', and one of 'pos', 'positive_passages' and "
            "'positive', but found "
            + (", ".join(repr(key[:40]) for key in list(fields)[:12]) or "none")
        )
    keys = [keys[0], _PASSAGE_KEYS[keys[0]]]
    if keys[1] == "negative" and "negative" not in fields:
        numbered = [key for key in fields if re.fullmatch(r"negative_\d+", key)]
        fields["negative"] = [_get(fields, key) for key in numbered if fields[key] is not None]
    (positives, good), (negatives, bad) = (_passages(fields, key, needs_scores) for key in keys)
    if not positives:
        raise ValueError(f"{keys[0]!r} is empty, but a query needs a positive passage")
    if not all(positives):
        raise ValueError(f"a passage of {keys[0]!r} has no text. Fill it in, or remove it.")
    if not (text := _text(_get(fields, query_key), query_key)):
        raise ValueError(f"{query_key!r} has no text. Fill it in, or remove the line.")
    # Other tools keep a chat under this key, which is no prefix.
    prompt = _get(fields, "prompt")
    prompt = _text(prompt, "prompt", strip=False) if isinstance(prompt, str) else None
    return Query(location, text, positives, negatives, good, bad, prompt)


def _passages(
    fields: dict[str, Any], key: str, needs_scores: bool
) -> tuple[list[str], list[float] | None]:
    value = _get(fields, key)
    if isinstance(value, str) and _PRINTED_LIST.fullmatch(value.strip()):
        raise ValueError(
            f"{key!r} is a list that was saved as a string: {_brief(value)}. Write a JSON array."
        )
    texts, own_scores = [], []
    for passage in _as_list(value):
        if isinstance(passage, dict):
            title = _get(passage, "title")
            parts = ["" if title is None else title, _get(passage, "text")]
            texts.append(" ".join(_text(part, f"{key}.text") for part in parts).strip())
            own_scores.append(_get(passage, "score"))
        else:
            texts.append(_text(passage, key))
            own_scores.append(None)
    try:
        return texts, _scores(fields, key, own_scores)
    except ValueError:
        if needs_scores:
            raise
        return texts, None


def _scores(fields: dict[str, Any], key: str, own_scores: list[Any]) -> list[float] | None:
    scores = _as_list(_get(fields, f"{key}_scores"))
    if scores and len(scores) != len(own_scores):
        raise ValueError(f"{key!r} has {len(own_scores)} passages, but {len(scores)} scores")
    if not scores and None not in own_scores:
        scores = own_scores
    return [_score(score, key) for score in scores] or None


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _text(value: Any, key: str, strip: bool = True) -> str:
    if type(value) is int:  # Exporters turn a query such as "1984" into a number.
        return str(value)
    if not isinstance(value, str):
        raise ValueError(f"{key!r} must be text, but is {_brief(value)}")
    # Text cut in the middle of an emoji keeps half a surrogate pair, which tokenizers refuse.
    if not value.isascii():
        value = value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return value.strip() if strip else value


def _score(value: Any, key: str) -> float:
    try:
        if not isinstance(value, bool) and abs(float(value)) <= _FLOAT32_MAX:
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"a score of {key!r} must be a finite number, but is {_brief(value)}")


def _brief(value: Any) -> str:
    return "missing or null" if value is None else json.dumps(value, default=str)[:40]
