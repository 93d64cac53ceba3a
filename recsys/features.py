"""What a prepared data set offers a model: its tables, id features, numbers and tasks."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

_MODULE_PREFIX = "table:"
GAP_BUCKETS, GAP_BUCKET_SIZE = 130, 0.301
"""Of the log of the seconds between two events."""
BLOCK = 32
"""Sequences lie end to end, with no padding between them, and are cut into blocks of this many."""


def module_key(table: str) -> str:
    """A table's name inside a TorchRec collection, where `type` or `items` would clash."""
    return _MODULE_PREFIX + table


def table_name(key: str) -> str:
    """The public name for a collection's key. A user's own unprefixed keys pass through."""
    return key.removeprefix(_MODULE_PREFIX)


@dataclass(frozen=True)
class Table:
    """An embedding table's name, height and pooling."""

    name: str
    rows: int
    pooling: Literal["sum", "mean"] = "sum"
    """`mean` divides a bag's (weighted) sum by the number of ids in it."""
    grows: bool = False
    """Whether ids get their rows in training. `rows` is then its capacity."""


@dataclass(frozen=True)
class IdFeature:
    """One key of `Batch.ids`: a bag of rows of one table for each example."""

    name: str
    table: str
    mean_length: float = 1.0
    max_length: int = 1
    history_of: str | None = None
    """For an ordered history (oldest first): the single-id feature whose table it shares."""
    describes: Literal["user", "item"] | None = None
    """Whether it is the user's or item's id, or a function of one, such as a joined column."""


@dataclass(frozen=True)
class Task:
    """One column of `Batch.labels`."""

    name: str
    kind: Literal["binary", "regression"] = "binary"
    weight: float = 1.0
    label_mean: float = 0.5
    """Over the training split."""
    label_std: float = 0.5
    """Over the training split."""
    negatives_kept: float = 1.0
    """The share of all negative rows that the training split has."""

    @property
    def base_rate(self) -> float:
        """The share of positives before any negatives were left out."""
        if self.negatives_kept == 1:
            return self.label_mean
        return self.label_mean / (self.label_mean + (1 - self.label_mean) / self.negatives_kept)


@dataclass(frozen=True)
class Features:
    """The inputs and the tasks that a data set gives a model."""

    tables: tuple[Table, ...]
    ids: tuple[IdFeature, ...]
    """In the order of `Batch.ids`' keys."""
    numbers: tuple[str, ...] = ()
    """In the order of `Batch.numbers`' columns. Those of a vector all have its name."""
    tasks: tuple[Task, ...] = ()
    """Empty for a log of interactions with no label."""
    weighted: bool = False
    """Whether `Batch.ids` carries a weight for each id."""
    user: str | None = None
    """The id feature that names the user, where known."""
    item: str | None = None
    """The id feature that names the item, where known."""
    group: str | None = None
    """The column behind `Batch.groups`, where there is one."""
    user_numbers: tuple[int, ...] = ()
    """The columns of `Batch.numbers` that are a function of the user's id."""
    item_numbers: tuple[int, ...] = ()
    """The columns of `Batch.numbers` that are a function of the item's id."""
    side_numbers: bool = True
    """Whether a model with towers reads those columns without being told to."""
    sequence: str | None = None
    """The history behind `Batch.past`, where there is one."""
    timed: bool = False
    """Whether the events of `sequence` have times, and not just an order."""
    context: tuple[str, ...] | None = None
    """The features of `data.context`. With None, a sequence model reads no request's time."""

    @property
    def names(self) -> list[str]:
        """Of the id features and the numbers, each once."""
        return [*(feature.name for feature in self.ids), *dict.fromkeys(self.numbers)]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Features":
        nested: dict[str, Any] = {
            "tables": tuple(Table(**table) for table in stored["tables"]),
            "ids": tuple(IdFeature(**feature) for feature in stored["ids"]),
            "numbers": tuple(stored["numbers"]),
            "user_numbers": tuple(stored["user_numbers"]),
            "item_numbers": tuple(stored["item_numbers"]),
            "tasks": tuple(Task(**task) for task in stored["tasks"]),
        }
        if stored.get("context") is not None:
            nested["context"] = tuple(stored["context"])
        return cls(**stored | nested)
