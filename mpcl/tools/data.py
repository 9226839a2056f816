"""Show how a data file is read: its format, its count and its first records."""

import argparse
import io
import json
import os
import sys
from collections.abc import Iterator, Sequence

from mpcl.train.data import DataConfig, DataError
from mpcl.train.data.records import Indexed, Picture, Record
from mpcl.train.data.shards import UNSORTED, Shards
from mpcl.train.data.sources import Source, open_source

_SETTINGS = ("image_column", "text_column", "separator", "encoding", "teacher_scores")
_SHOWN_RECORDS, _SHOWN_CHARACTERS = 5, 300


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="mpcl data", description=__doc__)
    parser.add_argument("file", help="a data file, a folder, a pattern in quotes, or `emoji`")
    parser.add_argument(
        "settings",
        nargs="*",
        metavar="data.KEY=VALUE",
        help=f"as in a config: {', '.join(_SETTINGS)}",
    )
    parser.add_argument("--jsonl", action="store_true", help="print every record, and nothing else")
    parser.add_argument("--no-captions", action="store_true", help="read the data as SwAV does")
    arguments = parser.parse_intermixed_args(argv)
    config = DataConfig()
    for setting in arguments.settings:
        key, equals, value = setting.removeprefix("data.").partition("=")
        if not equals or key not in _SETTINGS:
            parser.error(
                f"{setting!r} is not KEY=VALUE with one of {', '.join(_SETTINGS)}. "
                "Put a pattern of files in quotes."
            )
        try:
            config = DataConfig.model_validate(config.model_dump() | {key: value})
        except ValueError as error:
            parser.error(f"data.{key}: {error.errors()[0]['msg']}")  # type: ignore[attr-defined]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        source = open_source(arguments.file, config, captions=not arguments.no_captions)
        records = _checked(source, captions=not arguments.no_captions)
        if arguments.jsonl:
            for record in records:
                print(_as_json(record))
        else:
            _summarise(source, records)
        sys.stdout.flush()
    except DataError as error:
        print(f"mpcl data: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # `| head` has seen enough; Python would complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _checked(source: Source, captions: bool) -> Iterator[Record]:
    """The records, and then a word on the samples of shards that training would skip."""
    usable, flawed, first, only_images = 0, 0, "", True
    for record in source:
        yield record
        if isinstance(source, Shards) and (flaw := _flaw(record, captions)):
            flawed, first = flawed + 1, first or f"{record.location}: {flaw}"
            only_images = only_images and not _flaw(record, captions=False)
        else:
            usable += 1
    if flawed and not usable and not only_images:
        raise DataError(f"{first}. None of the {flawed:,} samples can be used.")
    if flawed:
        print(f"mpcl data: training would skip {flawed:,} sample(s). {first}", file=sys.stderr)


def _flaw(record: Record, captions: bool) -> str | None:
    assert isinstance(record, Picture)
    if record.content == b"" and not record.flaw:
        return f"the sample has no image ({UNSORTED})"
    if captions and record.text is None and record.label is None:
        return f"the sample has no caption ({UNSORTED}; for SwAV, add --no-captions)"
    return record.flaw


def _summarise(source: Source, records: Iterator[Record]) -> None:
    print(f"format:  {source.format}", flush=True)
    count = len(source) if isinstance(source, Indexed) else sum(1 for _ in records)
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
            "prompt": record.prompt,
            "pos": record.positives,
            "neg": record.negatives,
            "pos_scores": record.positive_scores,
            "neg_scores": record.negative_scores,
        }
    return json.dumps({k: v for k, v in fields.items() if v is not None}, ensure_ascii=False)
