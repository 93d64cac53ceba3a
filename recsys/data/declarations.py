"""What a data config declares by name: its features, labels and side tables."""

import math
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, get_args

from recsys.errors import require, require_one_of

if TYPE_CHECKING:
    from recsys.data.kinds.base import FeatureKind

MAX_TABLE_ROWS = 2**31 - 1
MAX_WIDTH = 2**14
TABLE_KEYS = ("min_count", "max_ids", "hash_rows", "pooling")
Transform = Literal["auto", "standard", "log", "none"]
LabelKind = Literal["binary", "regression"]


@dataclass(frozen=True)
class Feature:
    """One input of the model."""

    kind: str = "id"
    """id, list, text, history, counter, cross, number, vector, buckets, hour or weekday."""
    column: str | None = None
    """The column to read, by default the feature's name. A history with none is built."""
    columns: tuple[str, ...] = ()
    """For a cross: the columns whose combination is one id."""
    table: str | None = None
    """The table's name, by default the feature's. Features that name one table share it."""
    min_count: int | None = None
    """Replaces `data.min_count` for this table."""
    max_ids: int | None = None
    """Replaces `data.max_ids` for this table."""
    hash_rows: int | None = None
    """Hash ids into this many rows instead of keeping a vocabulary."""
    separator: str | None = None
    """What stands between the items of a list or vector in a text cell; detected by default."""
    weights: str | None = None
    """For a list: a column that holds one weight for each id."""
    max_length: int | None = None
    """Keep the first so many ids of a list or text, or the last of a history (by default 50)."""
    pooling: Literal["sum", "mean"] | None = None
    """How a list's vectors are combined: by default `sum` with weights and `mean` without."""
    of: str | None = None
    """For a history: the id feature whose table it shares, by default that of `data.item`."""
    positives_only: bool = False
    """Build the history only from rows whose (first) label is positive."""
    transform: Transform = "auto"
    """For a number: standardise it, take a signed log first, or neither; `auto` goes by skew."""
    buckets: int = 32
    """The most quantile buckets to make."""
    width: int | None = None
    """How many numbers a vector has; detected by default."""
    by: tuple[str, ...] = ()
    """For a counter: the columns whose ids an earlier row must share to be counted."""
    half_life: float | str | None = None
    """For a counter: when a row counts half, such as `6h` or `inf`. Unset: two, by the log."""

    def __post_init__(self) -> None:
        require_one_of("transform", self.transform, get_args(Transform))
        require(self.pooling in (None, "sum", "mean"), "pooling", self.pooling, "use sum or mean")
        allowed = self.how.keys
        for key, value in changed_fields(self).items():
            problem = f"a feature of kind {self.kind} takes only {', '.join(allowed)}"
            require(key == "kind" or key in allowed, key, value, problem)
        require_counts(self, "min_count", "max_ids", "hash_rows", "max_length")
        usable = self.width is None or 1 <= self.width <= MAX_WIDTH
        require(usable, "width", self.width, f"must be from 1 to {MAX_WIDTH:,}")
        require(2 <= self.buckets <= 65536, "buckets", self.buckets, "must be from 2 to 65536")
        require(self.separator != "", "separator", self.separator, "must not be empty")
        if self.hash_rows is not None:
            alone = self.min_count is None and self.max_ids is None
            require(alone, "hash_rows", self.hash_rows, "a hash has no min_count or max_ids")

    @cached_property
    def how(self) -> "FeatureKind":
        """What its kind does with these settings."""
        from recsys.data.kinds.base import kind_of  # The kinds need this class.

        return kind_of(self)


@dataclass(frozen=True)
class Label:
    """One thing to predict."""

    column: str | None = None
    """The column to read, by default the task's name."""
    kind: LabelKind = "binary"
    """A class, or a number."""
    at_least: float | None = None
    """The label is positive where the column's number is at least this."""
    positive: str | None = None
    """The label is positive where the column holds this value, and negative elsewhere."""
    weight: float = 1.0
    """The weight of this task's loss."""

    def __post_init__(self) -> None:
        require_one_of("kind", self.kind, get_args(LabelKind))
        require(0 < self.weight < math.inf, "weight", self.weight, "must be above 0")
        if self.at_least is not None:
            require(math.isfinite(self.at_least), "at_least", self.at_least, "must be finite")
            alone = self.positive is None
            require(alone, "at_least", self.at_least, "give this or a positive value, not both")
        if self.kind == "regression":
            plain = self.at_least is None and self.positive is None
            require(plain, "kind", self.kind, "a threshold or positive value makes a binary label")


@dataclass(frozen=True)
class Join:
    """A side table with one row for each key. Its columns become columns of the log."""

    path: str
    """A file, folder or glob."""
    key: str
    """The log's column to match."""
    side_key: str | None = None
    """The side table's column to match, where its name differs."""
    columns: tuple[str, ...] = ()
    """Names for a side table with no header."""


def changed_fields(settings: Any) -> dict[str, Any]:
    """The fields that differ from their defaults."""
    values = ((key, getattr(settings, key.name)) for key in fields(settings))
    return {key.name: value for key, value in values if value != key.default}


def require_counts(settings: object, *keys: str) -> None:
    for key in keys:
        value = getattr(settings, key)
        ok = value is None or 1 <= value < MAX_TABLE_ROWS
        require(ok, key, value, f"must be from 1 to {MAX_TABLE_ROWS - 1}")
