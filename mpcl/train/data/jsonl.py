"""Retrieval data, one query a line, as FlagEmbedding, Tevatron or sentence-transformers have it."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from mpcl.train.data.records import DataError, Query
from mpcl.train.data.text_file import Line, TextFile

USED_KEYS = ("query", "anchor", "prompt", "pos", "neg", "title", "text", "score")  # their starts
_ONE_A_LINE = "Each line must hold one whole object. For an array, run: jq -c '.[]' FILE"
_FLOAT32_MAX = 3.4e38
_PRINTED_LIST = re.compile(r"""\[\s*+(['"{].*['"}]\s*|[\d,\s]*)\]""", re.DOTALL)
# Each format's keys for the positives and the negatives.
_PASSAGE_KEYS = {"pos": "neg", "positive_passages": "negative_passages", "positive": "negative"}


class JsonLines:
    """Every line is checked at the start, so that no job stops hours later."""

    def __init__(self, file: TextFile, needs_negatives: bool, needs_scores: bool) -> None:
        self.file, self._needs = file, (needs_negatives, needs_scores)
        self.format = f"JSON lines of queries and passages ({file.encoding})"
        are_ids = set()
        for line in file.lines():
            if line.text.strip():
                query = self.parse(iter([line]))
                are_ids.add("".join(query.positives + query.negatives).isdecimal())
                file.mark(line)
        if are_ids == {True}:
            raise DataError(f"{file.path}: every passage is a whole number. Replace ids with text.")

    def parse(self, lines: Iterator[Line]) -> Query:
        number, _, text = next(lines)
        try:
            fields = json.loads(text.rstrip(), object_pairs_hook=_object)
            return _query(self.file.location(number), fields, *self._needs)
        except json.JSONDecodeError as error:
            cause = f"not valid JSON at column {error.colno} ({error.msg}). {_ONE_A_LINE}"
            raise self.file.error(number, cause) from None
        except (ValueError, RecursionError) as error:
            raise self.file.error(number, str(error)) from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if (key := key.strip().lower()) in fields and key.startswith(USED_KEYS):
            raise ValueError(f"the key {key!r} appears twice")
        fields[key] = value
    return fields


def _query(location: str, fields: Any, needs_negatives: bool, needs_scores: bool) -> Query:
    if not isinstance(fields, dict):
        raise ValueError(f"expected an object, but found {_brief(fields)}. {_ONE_A_LINE}")
    query_key = "anchor" if "query" not in fields and "anchor" in fields else "query"
    keys = [key for key in _PASSAGE_KEYS if key in fields]
    if query_key not in fields or not keys or keys[:2] == ["pos", "positive_passages"]:
        raise ValueError(
            "expected the key 'query' or 'anchor', and one of 'pos', 'positive_passages' and "
            f"'positive', but found {str(list(fields))[:300]}. Ids into a corpus file, as Tevatron "
            "may have them, are not read: put the passages themselves under those keys."
        )
    keys = [keys[0], _PASSAGE_KEYS[keys[0]]]
    if keys[1] == "negative" and "negative" not in fields:
        numbered = [x for key, x in fields.items() if re.fullmatch(r"negative_\d+", key)]
        fields["negative"] = [x for x in numbered if x is not None]
    (positives, good), (negatives, bad) = (_passages(fields, key, needs_scores) for key in keys)
    if not positives:
        raise ValueError(f"{keys[0]!r} is empty, but a query needs a positive passage")
    if not all(positives):
        raise ValueError(f"a passage of {keys[0]!r} has no text. Fill it in, or remove it.")
    if not (text := _text(fields[query_key], query_key).strip()):
        raise ValueError(f"{query_key!r} has no text. Fill it in, or remove the line.")
    if needs_negatives and not negatives:
        raise ValueError(
            "the query has no negative passage. Add one, or set data.hard_negatives=0."
        )
    if needs_scores and not (good and (bad or not needs_negatives)):
        raise ValueError(
            "not every passage has a teacher's score. Add them, or set data.teacher_scores=false."
        )
    # Other tools keep a chat under this key, which is no prefix.
    prompt = _text(fields["prompt"], "prompt") if isinstance(fields.get("prompt"), str) else None
    return Query(location, text, positives, negatives, good, bad, prompt)


def _passages(
    fields: dict[str, Any], key: str, needs_scores: bool
) -> tuple[list[str], list[float] | None]:
    """Broken scores are an error if the job needs scores, and are otherwise left out."""
    value = fields.get(key)
    if isinstance(value, str) and _PRINTED_LIST.fullmatch(value.strip()):
        raise ValueError(
            f"{key!r} is a list that was saved as a string: {_brief(value)}. Write a JSON array."
        )
    texts = [_passage(passage, key).strip() for passage in _as_list(value)]
    own = [x.get("score") if isinstance(x, dict) else None for x in _as_list(value)]
    scores = _as_list(fields.get(f"{key}_scores")) or ([] if None in own else own)
    try:
        if scores and len(scores) != len(texts):
            raise ValueError(f"{key!r} has {len(texts)} passages, but {len(scores)} scores")
        return texts, [_score(score, key) for score in scores] or None
    except ValueError:
        if needs_scores:
            raise
        return texts, None


def _passage(value: Any, key: str) -> str:
    if not isinstance(value, dict):
        return _text(value, key)
    parts = ["" if value.get("title") is None else value["title"], value.get("text")]
    return " ".join(_text(part, f"{key}.text").strip() for part in parts)


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _text(value: Any, key: str) -> str:
    if type(value) not in (str, int):  # Exporters turn a query such as "1984" into a number.
        raise ValueError(f"{key!r} must be text, but is {_brief(value)}")
    if (text := str(value)).isascii():
        return text
    # Text cut in the middle of an emoji keeps half a surrogate pair, which tokenizers refuse.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _score(value: Any, key: str) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and abs(float(value)) <= _FLOAT32_MAX:
            return float(value)
    raise ValueError(f"a score of {key!r} must be a finite number, but is {_brief(value)}")


def _brief(value: Any) -> str:
    return "missing or null" if value is None else json.dumps(value)[:40]
