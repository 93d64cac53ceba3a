"""Sorting rows into slices: by a raw column, by a feature, or as new and known."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.cells.chunk import find_column
from recsys.data.cells.times import times
from recsys.data.column_format import ColumnFormat
from recsys.data.encoder.encoder import Encoded, Encoder
from recsys.data.kinds.base import BinnedKind
from recsys.data.kinds.cross import BETWEEN
from recsys.data.kinds.number import NumberScaler
from recsys.data.schema import CATALOGS
from recsys.errors import SettingError, require, suggest

_MOST_VALUES, _RANGES = 20, 5
_MISSING, _RARE = "(missing)", "(rare or new)"
_SEVERAL = "a row has several values of it."


@dataclass(frozen=True)
class Slicer:
    """Gives each example the value that decides its slice."""

    name: str
    values: Callable[[Encoded], pa.Array]
    """Text, or float64."""
    raw: bool = False
    """Whether it reads the column `name` of a file."""
    may_be_numbers: bool = False
    order: tuple[str, ...] = ()
    """Of its values, where that isn't by falling count."""
    spell: Callable[[float], str] = "{:.6g}".format

    def slices(self, values: pa.Array) -> Iterator[tuple[str, np.ndarray]]:
        """Each one's name and rows. Every row is in one."""
        if self.may_be_numbers and pc.count_distinct(values).as_py() > _MOST_VALUES:
            with suppress(pa.ArrowInvalid):
                values = values.cast(pa.float64())
        is_number = pa.types.is_floating(values.type)
        found = _ranges(values, self.spell) if is_number else self._values(values)
        return ((name, np.flatnonzero(mask)) for name, mask in found if mask.any())

    def _values(self, values: pa.Array) -> Iterator[tuple[str, np.ndarray]]:
        coded = values.fill_null(_MISSING).dictionary_encode()
        codes, names = coded.indices.to_numpy(), coded.dictionary
        shown = np.argsort(-np.bincount(codes), kind="stable").tolist()
        if self.order:
            shown.sort(key=lambda code: self.order.index(names[code].as_py()))
        elif len(shown) > _MOST_VALUES + 1:
            shown = shown[:_MOST_VALUES]
        yield from ((names[code].as_py(), codes == code) for code in shown)
        yield f"({len(names) - len(shown):,} other values)", ~np.isin(codes, shown)


def slicer_for(encoder: Encoder, name: str, in_file: bool) -> Slicer:
    """The slicer for the feature or the column that `--by` names."""
    fitted = encoder.transforms
    schema, spec = fitted.schema, fitted.schema.features.get(name)
    if isinstance(scaler := fitted.scalers.get(name), NumberScaler):
        place = encoder.features.numbers.index(name)
        return Slicer(name, lambda it: _unscaled(scaler, it.rows.records["numbers"][:, place:]))
    if spec and isinstance(spec.how, BinnedKind):
        names = (_MISSING, *spec.how.bin_names(fitted.edges.get(name, [])))
        return Slicer(name, lambda it: pa.array(names).take(_rows(encoder, name, it)), order=names)
    if (
        in_file
        and name not in schema.joined
        and (not spec or find_column(name, encoder.log_columns))
    ):
        timed = [it.column for it in schema.fields(labels=True) if it.kind == "time"]
        if column := find_column(name, timed):
            form = replace(schema.formats.get(column, ColumnFormat()), reading=schema.reading)
            return Slicer(name, partial(_moments, name, form), raw=True, spell=_date)
        return Slicer(name, partial(_raw, name), raw=True, may_be_numbers=spec is None)
    if spec is None:
        problem = f"the run's own rows hold only its features. {suggest(name, schema.features)}"
        raise SettingError("--by", name, f"{problem} For any other column, name a file.")
    require(name in schema.looked_up.keys() - schema.bags, "--by", name, _SEVERAL)
    if (vocabulary := fitted.vocabularies.get(schema.table_of(name))) is None:
        raise SettingError("--by", name, "its table keeps no raw ids. Name a file.")
    ids = pa.concat_arrays([pa.array([_RARE]), vocabulary.ids.cast(pa.string())])
    ids = pc.replace_substring(pc.if_else(pc.equal(ids, ""), _MISSING, ids), BETWEEN, ", ")
    return Slicer(name, lambda it: ids.take(_rows(encoder, name, it)))


def newcomers(encoder: Encoder) -> list[Slicer]:
    """For the user and the item, where the model can tell whom it has trained on."""
    fitted, found = encoder.transforms, []

    def by_catalog(place: int, counts: np.ndarray, encoded: Encoded) -> pa.Array:
        at = encoded.rows.records["user_item"][:, place]
        return pc.if_else((at < 0) | (counts[at.clip(0)] == 0), "new", "known")

    def by_table(name: str, encoded: Encoded) -> pa.Array:
        return pc.if_else(_rows(encoder, name, encoded) == 0, "rare or new", "known")

    for place, role in enumerate(CATALOGS):
        name = getattr(encoder.features, role)
        if role in fitted.state.catalogs:
            values = partial(by_catalog, place, fitted.state.catalogs[role].counts)
        elif name and fitted.may_lack_ids(fitted.schema.table_of(name)):
            values = partial(by_table, name)
        else:
            continue
        found.append(Slicer(f"{role}s", values, order=("known", "new", "rare or new")))
    return found


def _rows(encoder: Encoder, name: str, encoded: Encoded) -> np.ndarray:
    """Each row's in the table of a feature with one id."""
    form, fitted = encoded.rows.format, encoder.transforms
    singles = [key for key, is_bag in zip(form.keys, form.is_bag, strict=True) if not is_bag]
    ids = encoded.rows.records["ids"][:, singles.index(name)].astype(np.int64)
    return (
        fitted.rows_of_keys(ids, [fitted.schema.table_of(name)], [len(ids)]) if form.keyed else ids
    )


def _raw(name: str, encoded: Encoded) -> pa.Array:
    column = encoded.kept[name].combine_chunks()
    require(not pa.types.is_nested(column.type), "--by", name, _SEVERAL)
    text = pc.utf8_trim_whitespace(column.cast(pa.string()))
    return pc.if_else(pc.equal(text, ""), None, text)


def _moments(name: str, form: ColumnFormat, encoded: Encoded) -> pa.Array:
    return times(encoded.kept[name].combine_chunks(), form).cast("f8", safe=False)


def _date(microseconds: float) -> str:
    moment = str(np.datetime64(int(microseconds), "us").astype("datetime64[s]"))
    return moment.replace("T", " ").removesuffix(" 00:00:00")


def _unscaled(scaler: NumberScaler, columns: np.ndarray) -> pa.Array:
    values = columns[:, 0].astype(np.float64)
    if scaler.transform != "none":
        values = values * scaler.std + scaler.mean
        if scaler.transform == "log":
            values = np.copysign(np.expm1(np.abs(values)), values)
        # The last digits are float32's noise.
        values = values.round(
            4 - math.floor(math.log10(1 if scaler.transform == "log" else scaler.std))
        )
    missing = columns[:, scaler.width] > 0 if scaler.flags_missing else None
    return pa.array(values + 0.0, mask=missing)


def _ranges(column: pa.Array, spell: Callable[[float], str]) -> Iterator[tuple[str, np.ndarray]]:
    values = column.to_numpy(zero_copy_only=False)
    edges = np.unique(known := values[~np.isnan(values)])
    if len(edges) > _MOST_VALUES:
        edges = np.unique(np.quantile(known, np.arange(1, _RANGES + 1) / _RANGES, method="lower"))
    places = np.searchsorted(edges, values)
    for place in range(len(edges)):
        low, high = values[mask := places == place].min(), edges[place]
        yield spell(low) + f" to {spell(high)}" * bool(low < high), mask
    yield _MISSING, np.isnan(values)
