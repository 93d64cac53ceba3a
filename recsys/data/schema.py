"""What is read from which column, once settings and inference have settled it."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, Literal

from recsys.data.column_format import ColumnFormat
from recsys.data.declarations import Feature, Label, changed_fields
from recsys.data.field import Field
from recsys.data.kinds.base import BagKind, DenseKind, IdKind
from recsys.data.kinds.counter import CounterKind
from recsys.data.settings import Reading

CATALOGS = ("user", "item")
UNDECIDED = "empty or constant so far"
"""The reason of a `Decision` on a column whose first rows, in a stream, don't show what it is."""

_TYPED = re.compile(r"(.+):(token|token_seq|float|float_seq)", re.DOTALL)


@dataclass(frozen=True)
class Decision:
    """What inference made of a column."""

    features: dict[str, Feature]
    reason: str


@dataclass(frozen=True)
class TableSpec:
    """How a table's rows are chosen."""

    kind: str
    """`vocabulary`, `growing`, `hash`, or the kind of the feature whose bins are its rows."""
    pooling: Literal["sum", "mean"]
    min_count: int = 1
    max_ids: int | None = None
    hash_rows: int | None = None


@dataclass(frozen=True)
class Schema:
    """The features, tables, labels and column formats of a data set."""

    features: dict[str, Feature]
    """With columns spelled as in the files."""
    tables: dict[str, TableSpec]
    labels: dict[str, Label]
    roles: dict[str, str]
    """The columns of `user`, `item`, `time`, `group` and `weight`, where given."""
    joined: dict[str, str]
    """For each column of a side table, the log's column that it is joined by."""
    reading: Reading
    inferred: dict[str, Decision]
    formats: dict[str, ColumnFormat] = field(default_factory=dict)
    """How the training files write each column, where there is anything to say."""
    names: dict[str, str] = field(default_factory=dict)
    """Names of features and tables that `public_name` wouldn't give. A warm start keeps them."""
    side_numbers: bool = True
    """See `Features`. A warm start keeps it, since it shapes the model."""
    sequence: str | None = None
    """The built history whose items come with their own features and times."""
    negatives: int = 0
    negatives_kept: float = 1.0
    streamed: bool = False
    cataloged: bool = True
    """Whether its users and items are listed, if it names both. A stream needs a time for that."""
    shuffle_rows: int = 1
    """What a stream takes for `data.shuffle_rows`, where that is unset."""
    hides_held_out: bool = True
    """Whether held-out events are kept out of the training rows' histories."""
    allows_guests: bool = True
    """Whether a row of a log with no label may lack its user."""
    label_delay: int = 0
    """In microseconds. An event is known to the rows that are more than this after it."""
    replays: bool = False
    """Whether retrieval is measured event by event. Each encoded row then keeps its time."""
    repeats: bool = False
    """Whether an item that a user has had is offered again."""
    context: list[str] | None = None
    """The columns of `data.context`. With None, a sequence model reads no request's time either."""
    draws_live: bool = False
    """Whether negatives may be drawn from the items that were live at a row's time."""

    @property
    def has_catalogs(self) -> bool:
        return "user" in self.roles and "item" in self.roles and self.cataloged

    @property
    def keeps_events(self) -> bool:
        return self.has_catalogs or bool(self.counters)

    @property
    def tasks(self) -> dict[str, Label]:
        """The labels. A log with none gets one from its drawn negatives."""
        return self.labels or ({"interaction": Label()} if self.negatives else {})

    @property
    def id_features(self) -> dict[str, Feature]:
        return {name: it for name, it in self.features.items() if not isinstance(it.how, DenseKind)}

    @property
    def bags(self) -> list[str]:
        """The id features that give a row any number of ids."""
        return [name for name, it in self.features.items() if isinstance(it.how, BagKind)]

    @property
    def looked_up(self) -> dict[str, IdKind]:
        """The features that bring raw ids from the rows' columns."""
        kinds = ((name, spec.how) for name, spec in self.features.items())
        return {name: it for name, it in kinds if isinstance(it, IdKind) and not it.is_built}

    @property
    def growing(self) -> list[str]:
        return [name for name, table in self.tables.items() if table.kind == "growing"]

    @property
    def built_histories(self) -> dict[str, Feature]:
        return {name: spec for name, spec in self.features.items() if spec.how.is_built}

    @cached_property
    def counters(self) -> dict[str, Feature]:
        return {name: it for name, it in self.features.items() if isinstance(it.how, CounterKind)}

    @property
    def reads_the_past(self) -> bool:
        """Whether a row's inputs depend on the events before it."""
        return bool(self.counters or self.built_histories)

    @property
    def sparse_columns(self) -> list[str]:
        """The keys that some rows of the training log went without, as JSON Lines allows."""
        return [column for column, form in self.formats.items() if form.may_be_absent]

    def table_of(self, feature: str) -> str:
        return table_of(feature, self.features)

    def role(self, name: str) -> Field:
        column = self.roles[name]
        if name == "time":
            return Field("time", column)
        return Field("number" if name == "weight" else "id", column)

    def task_fields(self) -> list[Field]:
        return [Field("label", str(label.column), label=label) for label in self.tasks.values()]

    def label_fields(self) -> list[Field]:
        """Those that a file holds."""
        return self.task_fields() if self.labels else []

    def fields(self, labels: bool) -> list[Field]:
        """All that a row is made from; without `labels`, only what scoring needs."""
        fields = [field for spec in self.features.values() for field in spec.how.fields]
        fields += [Field("id", self.joined[f.column]) for f in fields if f.column in self.joined]
        if labels:
            fields += [*self.label_fields(), *map(self.role, self.roles)]
        elif self.has_catalogs:
            fields += [self.role("user"), self.role("item")]
        if self.reads_the_past or self.replays:
            fields.append(self.role("time"))
        return list(dict.fromkeys(fields))

    def log_fields(self) -> list[Field]:
        """What scoring reads from the log's own columns."""
        return [field for field in self.fields(labels=False) if field.column not in self.joined]

    def optional_time(self) -> list[Field]:
        """The time's field, unless a feature reads its column. A row to score needn't have it."""
        read = {field.column for spec in self.features.values() for field in spec.how.fields}
        others = {column for role, column in self.roles.items() if role != "time"}
        needed = {
            *read,
            *others,
            *self.joined.values(),
            *(it.column for it in self.labels.values()),
        }
        return [self.role("time")] if self.roles.get("time") not in {None, *needed} else []

    def given_history(self, name: str) -> Field:
        """The list under which a row may give a built history, in place of the stored one."""
        return Field("list", name, "|", spelled_as=self.roles["item"])

    def given_times(self) -> list[Field]:
        """The list under which a row may give the times of the sequence that it gives, if any."""
        if self.sequence is None or self.reading.format:
            return []
        column, name = self.roles["time"], self.sequence
        return [Field("times", f"{name}_times", "|", weighs=name, spelled_as=column)]

    def given_fields(self) -> list[Field]:
        return [*map(self.given_history, self.built_histories), *self.given_times()]

    def context_features(self) -> tuple[str, ...] | None:
        """Those that are made of the `context` alone."""
        if self.context is None:
            return None
        read = {
            name: {self.joined.get(it.column, it.column) for it in spec.how.fields}
            for name, spec in self.features.items()
        }
        return tuple(name for name, its in read.items() if its and its <= set(self.context))

    def describes(self, spec: Feature) -> Literal["user", "item"] | None:
        if spec.how.is_built:
            return "user"
        if isinstance(spec.how, CounterKind):
            return None  # It changes with the time.
        keys = {self.joined.get(field.column, field.column) for field in spec.how.fields}
        if keys == {self.roles.get("user")}:
            return "user"
        return "item" if keys == {self.roles.get("item")} else None

    def feature_of(self, role: str) -> str | None:
        return id_feature_of(self.roles.get(role), self.features)

    def to_json(self) -> dict[str, Any]:
        formats = {column: changed_fields(form) for column, form in self.formats.items()}
        return asdict(self) | {"formats": formats}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Schema":
        def each(kind: Callable[..., Any], specs: dict[str, Any]) -> dict[str, Any]:
            return {name: kind(**_with_tuples(spec)) for name, spec in specs.items()}

        def decision(features: dict[str, Any], reason: str) -> Decision:
            return Decision(each(Feature, features), reason)

        kinds: dict[str, Any] = {"features": Feature, "tables": TableSpec, "labels": Label}
        kinds |= {"inferred": decision, "formats": ColumnFormat}
        nested: dict[str, Any] = {key: each(kind, stored[key]) for key, kind in kinds.items()}
        nested["reading"] = Reading(**_with_tuples(stored["reading"]))
        return cls(**stored | nested)


def _with_tuples(stored: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(v) if isinstance(v, list) else v for key, v in stored.items()}


def split_type(column: str) -> tuple[str, str | None]:
    """The name and the type in a header such as `user:token`."""
    match = _TYPED.fullmatch(column)
    return (match[1], match[2]) if match else (column, None)


def public_name(name: str) -> str:
    """Letters and digits of any script, `-` and `_`, so that it can be a key and a file's name."""
    return "".join(
        letter if unicodedata.category(letter)[0] in "LMN" or letter == "-" else "_"
        for letter in unicodedata.normalize("NFC", name)
    )


def id_feature_of(column: str | None, features: dict[str, Feature]) -> str | None:
    """The name of the id feature that reads this column, if there is one."""
    found = (name for name, spec in features.items() if (spec.kind, spec.column) == ("id", column))
    return next(found, None)


def table_of(name: str, features: dict[str, Feature]) -> str:
    """The name of the embedding table that a feature looks up."""
    owner = features[name].of or name
    return features[owner].table or owner
