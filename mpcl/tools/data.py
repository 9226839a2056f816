"""Show how a data file is read: its format, its count and its first records."""

import argparse
import io
import json
import os
import sys
from collections.abc import Sequence

from mpcl.train.data import DataConfig, DataError
from mpcl.train.data.records import Indexed, Picture, Record
from mpcl.train.data.sources import Source, open_source

_SETTINGS = ("image_column", "text_column", "separator", "encoding")
_SHOWN_RECORDS, _SHOWN_CHARACTERS = 5, 300


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="mpcl data", description=__doc__)
    parser.add_argument("file", help="a TSV, CSV or JSONL file, tar shards, a folder, or `emoji`")
    parser.add_argument(
        "settings",
        nargs="*",
        metavar="data.KEY=VALUE",
        help=f"as in a config: {', '.join(_SETTINGS)}",
    )
    parser.add_argument("--jsonl", action="store_true", help="print every record, and nothing else")
    parser.add_argument("--no-captions", action="store_true", help="read a table as SwAV does")
    arguments = parser.parse_intermixed_args(argv)
    config = DataConfig()
    for setting in arguments.settings:
        key, equals, value = setting.removeprefix("data.").partition("=")
        if not equals or key not in _SETTINGS:
            parser.error(
                f"{setting!r} is not KEY=VALUE with one of {', '.join(_SETTINGS)}. "
                "Put a pattern of shards in quotes."
            )
        try:
            config = DataConfig.model_validate(config.model_dump() | {key: value})
        except ValueError as error:
            parser.error(f"data.{key}: {error.errors()[0]['msg']}")  # type: ignore[attr-defined]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        source = open_source(arguments.file, config, captions=not arguments.no_captions)
        if arguments.jsonl:
            for record in source:
                print(_as_json(record))
        else:
            _summarise(source)
        sys.stdout.flush()
    except DataError as error:
        print(f"mpcl data: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # `| head` has seen enough; Python would complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _summarise(source: Source) -> None:
    print(f"format:  {source.format}", flush=True)
    count = len(source) if isinstance(source, Indexed) else sum(1 for _ in source)
    print(f"records: {count:,}")
    for _, record in zip(range(_SHOWN_RECORDS), source, strict=False):
        text = _as_json(record)
        print(text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]} ...")


def _as_json(record: Record) -> str:
    """With open_clip's and FlagEmbedding's names, whatever the format was."""
    fields: dict[str, object]
    if isinstance(record, Picture):
        fields = {"filepath": record.name, "title": record.text, "label": record.label}
    else:
        fields = {
            "query": record.text,
            "pos": record.positives,
            "neg": record.negatives,
            "pos_scores": record.positive_scores,
            "neg_scores": record.negative_scores,
        }
    return json.dumps({k: v for k, v in fields.items() if v is not None}, ensure_ascii=False)
