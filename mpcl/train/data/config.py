"""The `data` section of a job's config."""

from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

from pydantic import BaseModel, ByteSize, Field, field_validator

Share = Annotated[float, Field(gt=0, le=1)]
Side = Annotated[int, Field(ge=1, le=4096)]
Length = Annotated[int, Field(ge=1, le=2**17)]
Name = Annotated[str, Field(min_length=1)]


class Section(BaseModel, extra="forbid", allow_inf_nan=False):
    """A part of a config."""


class Crop(Section):
    """`count` views of `size` by `size` pixels, each of a share of the image within `scale`."""

    count: int = Field(ge=1, le=64)
    size: Side
    scale: tuple[Share, Share] = (0.4, 1.0)


class DataConfig(Section, coerce_numbers_to_str=True):
    """docs/data.md describes every key."""

    train: Name = "emoji"
    eval: Name | None = None
    eval_records: int = Field(default=10_000, ge=1)

    image_column: Name = "filepath"
    text_column: Name = "title"
    separator: str | None = None
    encoding: str | None = None

    image_size: Side = 32
    random_crop: Share = 1.0
    text_length: Length = 16

    passage_length: Length = 32
    hard_negatives: int = Field(default=1, ge=0, le=4096)
    teacher_scores: bool = False
    query_prefix: str = ""
    passage_prefix: str = ""

    crops: list[Crop] = Field(
        default=[Crop(count=2, size=32), Crop(count=2, size=16, scale=(0.15, 0.4))], min_length=1
    )
    colour_jitter: float = Field(default=0.5, ge=0, le=1)

    workers: int = Field(default=0, ge=0, le=256)
    shuffle_buffer: int = Field(default=2000, ge=1)
    prefetch: ByteSize = Field(default=ByteSize(2**30), ge=1)
    max_unreadable: int | float = Field(default=1000, ge=0)

    def unreadable_limit(self, rows_read: int) -> int:
        """A share is of at least 10,000 rows, so that a few early failures end no job."""
        limit = self.max_unreadable
        return limit if isinstance(limit, int) else int(limit * max(rows_read, 10_000))

    @field_validator("max_unreadable", mode="wrap")
    @classmethod
    def _count_or_share(cls, limit: Any, validate: Callable[[Any], float]) -> float:
        with suppress(ValueError):
            is_percent = isinstance(limit, str) and limit.endswith("%")
            number = validate(float(limit[:-1]) / 100 if is_percent else limit)
            if 0 < number < 1:
                return number
            if number == 0 or (number == int(number) and not is_percent):
                return int(number)
        raise ValueError(f"must be a count, or a share below 100% such as 1%; got {limit!r}")

    @field_validator("separator")
    @classmethod
    def _one_character(cls, separator: str | None) -> str | None:
        if separator in ("\\t", "tab"):
            return "\t"
        if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
            raise ValueError("must be `tab` or one character other than a quote or a line end")
        return separator

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str | None) -> str | None:
        try:
            "a".encode("utf-8" if encoding is None else encoding)
        except LookupError:
            raise ValueError("must name a text encoding, such as cp1252") from None
        return encoding
