"""What a feature kind must say. Subclass one of the four forms at the end."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data import kinds
from recsys.data.arrays import flags, floats, list_lengths, offsets_of
from recsys.data.declarations import Feature
from recsys.data.field import Field, FieldKind
from recsys.errors import require_one_of

ID_KEYS = ("table", "min_count", "max_ids", "hash_rows")


class RawIds(NamedTuple):
    """The raw ids of one feature."""

    ids: pa.DictionaryArray
    lengths: np.ndarray | None = None
    """None where each row has one id."""
    weights: np.ndarray | None = None


class Scaler(Protocol):
    """A dense feature's fitted transform: a dataclass that JSON can hold."""

    @property
    def width(self) -> int: ...

    @property
    def flags_missing(self) -> bool:
        """Whether one more column says where the value was missing."""

    def apply(self, values: np.ndarray) -> Any:
        """The columns for these values."""


class FeatureKind:
    """One feature's way from its parsed fields to the model's inputs.

    Each way is written for Arrow arrays, which prepare data, and for Python lists, which answer a
    request of few rows. The shared tests hold the two equal.
    """

    name: ClassVar[str]
    """What `kind` says in a config."""
    words: ClassVar[str] = ""
    """What a description calls it, if not by its name."""
    keys: ClassVar[tuple[str, ...]] = ("column",)
    """The keys of `Feature` that it takes."""
    reads: ClassVar[FieldKind]
    is_history: ClassVar[bool] = False

    def __init__(self, spec: Feature) -> None:
        """It may raise a `SettingError` about a key of `spec`."""
        self.spec = spec

    @cached_property
    def fields(self) -> list[Field]:
        """What it needs parsed."""
        return [Field(self.reads, self.spec.column)] if self.spec.column else []

    @property
    def is_built(self) -> bool:
        """Whether it is a history that comes from the log's events, and not from a column."""
        return self.is_history and self.spec.column is None


def kind_classes() -> dict[str, type[FeatureKind]]:
    """All kinds by name."""
    _import_all()
    return {cls.name: cls for cls in _subclasses(FeatureKind) if "name" in vars(cls)}


def kind_of(spec: Feature) -> FeatureKind:
    """The kind that `spec` names, for that feature."""
    classes = kind_classes()
    require_one_of("kind", spec.kind, sorted(classes))
    return classes[spec.kind](spec)


@cache
def _import_all() -> None:
    for module in pkgutil.iter_modules(kinds.__path__):
        importlib.import_module(f"{kinds.__name__}.{module.name}")


def _subclasses(cls: type[FeatureKind]) -> Iterator[type[FeatureKind]]:
    return (it for child in cls.__subclasses__() for it in (child, *_subclasses(child)))


class IdKind(FeatureKind):
    """Gives each row one raw id, which a vocabulary, a hash or a growing table looks up."""

    keys: ClassVar[tuple[str, ...]] = ("column", *ID_KEYS)

    def ids(self, inputs: list[pa.Array]) -> RawIds:
        """From its parsed fields."""
        raise NotImplementedError

    def few_ids(self, rows: Iterable[tuple[Any, ...]]) -> Iterable[str]:
        """From each row's values of its fields."""
        raise NotImplementedError


class BagKind(IdKind):
    """Gives each row a bag of raw ids, from a field of lists and perhaps one of their weights."""

    keys: ClassVar[tuple[str, ...]] = (*IdKind.keys, "max_length", "pooling")
    reads: ClassVar[FieldKind] = "list"

    @cached_property
    def fields(self) -> list[Field]:
        spec = self.spec
        separator = spec.separator or "|" if "separator" in self.keys else ""
        listed = [Field(self.reads, spec.column, separator)] if spec.column else []
        weights = Field("weights", str(spec.weights), separator, weighs=str(spec.column))
        return listed + [weights] * bool(spec.weights)

    def ids(self, inputs: list[pa.Array]) -> RawIds:
        items, rows, most = inputs[0].flatten(), len(inputs[0]), self.spec.max_length
        kept = np.flatnonzero(flags(pc.not_equal(items, "")))
        owners = np.repeat(np.arange(rows), list_lengths(inputs[0]))[kept]
        lengths = np.bincount(owners, minlength=rows)
        if most is not None:
            place = np.arange(len(kept)) - offsets_of(lengths)[owners]
            place = lengths[owners] - 1 - place if self.is_history else place
            kept, lengths = kept[place < most], np.minimum(lengths, most)
        weights = floats(inputs[1].flatten())[kept] if self.spec.weights else None
        return RawIds(items.take(kept).dictionary_encode(), lengths, weights)

    def kept(self, ids: list[str]) -> list[int]:
        """The places of those of one row's ids that are in its bag."""
        kept, most = [place for place, id_ in enumerate(ids) if id_], self.spec.max_length
        return kept[-most:] if most and self.is_history else kept[:most]


class BinnedKind(FeatureKind):
    """Puts each row's value into a bin, which is a row of its own table. Row 0 is for no value."""

    def fit(self, summary: Any) -> list[float] | None:
        """The edges to store, from a `NumberSummary` if it reads numbers."""
        return None

    def bin_names(self, edges: list[float]) -> list[str]:
        """What to call the rows from 1 on."""
        raise NotImplementedError

    def rows(self, values: pa.Array, edges: np.ndarray) -> np.ndarray:
        """From its parsed field."""
        raise NotImplementedError

    def few_rows(self, values: list[Any], edges: np.ndarray) -> list[int]:
        """From each row's value of its field."""
        raise NotImplementedError


class DenseKind(FeatureKind):
    """Gives each row some of the model's dense inputs."""

    keys: ClassVar[tuple[str, ...]] = ("column", "transform")
    scaler: ClassVar[Callable[..., Scaler]]
    """Makes a fitted scaler from what was stored of it."""

    def fit(self, summary: Any) -> Scaler:
        """From the `NumberSummary` or `VectorSummary` of its field."""
        raise NotImplementedError

    def values(self, parsed: pa.Array) -> np.ndarray:
        """What its scaler takes, with NaN where missing."""
        return floats(parsed)

    def few_values(self, cells: list[Any]) -> np.ndarray:
        """`values`, from each row's value of its field."""
        return np.array(cells)

    def details(self, scaler: Any) -> str:
        """What a description says of it in brackets."""
        return f"{scaler.width:,} numbers"
