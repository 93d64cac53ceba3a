"""Which of the log's columns are properties of the user or of the item.

Such a column keeps its value from one row of its owner to the next. By how much that beats chance
is Cohen's kappa, `(same - chance) / (1 - chance)`, measured on all rows of a sample of owners.
"""

import math
from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa

from recsys.data.arrays import floats, list_lengths, whole
from recsys.data.cells.values import is_list, is_number
from recsys.data.encoder.fields import has_value
from recsys.data.encoder.hashing import hash_values
from recsys.data.encoder.stored_values import stored_name, stored_table
from recsys.data.field import Field
from recsys.data.preparation.catalogs.latest import Log
from recsys.data.schema import CATALOGS, Schema
from recsys.data.settings import DataSettings
from recsys.data.shuffle import random_bits
from recsys.errors import UserError

_SAMPLE_ROWS = 100_000
_SAMPLE_CELLS = 4_000_000
_SLIGHT_KAPPA, _LEAST_KAPPA, _DECIDED_KAPPA = 0.05, 0.5, 0.9
_TELLING = {
    "both": "depends on both the user and the item",
    "age": "keeps rising or falling while an item is on offer, and items come and go",
}


class ColumnDependence:
    """What the log's columns depend on. The ids, the time and the `context` follow nobody."""

    def __init__(
        self, schema: Schema, log: Log, interactions: np.ndarray, context: Collection[str]
    ) -> None:
        own = {*(schema.roles.get(role) for role in ("user", "item", "time")), *context}
        histories = {spec.column for spec in schema.features.values() if spec.how.is_history}
        columns = [f for f in schema.log_fields() if f.column not in own and f.kind != "weights"]
        self._histories = [field.column for field in columns if field.column in histories]
        self._fields = [field for field in columns if field.column not in histories]
        self._weights = [field for field in schema.log_fields() if field.kind == "weights"]
        self._samples = _samples(self._fields, log, interactions) if self._fields else {}

    def followed_roles(self) -> dict[str, str]:
        """By column: the role whose rows keep its value. Missing values play no part."""
        follows = dict.fromkeys(self._histories, "user")
        for field in self._fields:
            kappas = {}
            for role, (table, met) in self._samples.items():
                known = has_value(field, cells := whole(table[stored_name(field)]))
                kappas[role] = _kappa(hash_values(cells)[known], met[known], role)
            role = "item" if kappas["item"] >= kappas["user"] else "user"
            if kappas[role] >= _LEAST_KAPPA:
                follows[field.column] = role
        return follows | {
            field.column: follows[field.weighs]
            for field in self._weights
            if field.weighs in follows
        }

    def item_columns(
        self, known: Collection[str], follows: Mapping[str, str], settings: DataSettings
    ) -> list[str]:
        """Those that a drawn negative must take from its item. Others that tell are refused."""
        columns, telling = [], dict[str, str]()
        for field in self._fields:
            table, met = self._samples["item"]
            cells = whole(table[stored_name(field)])
            found = {_dependence(it, met) for it in (_comparable(cells), has_value(field, cells))}
            columns += [field.column] * ("item" in found or field.column in known)
            telling.update((field.column, why) for it, why in _TELLING.items() if it in found)
        if telling:
            reasons = ", and ".join(f"column {name!r} {why}" for name, why in telling.items())
            ignored, context = (
                ",".join([*it, *telling]) for it in (settings.ignore, settings.context)
            )
            raise UserError(
                f"data.negatives: {reasons}. That would tell drawn rows from real ones. Set "
                f"data.ignore=[{ignored}], or data.context=[{context}] for what is known before "
                "an item is chosen."
            )
        columns += [column for column, role in follows.items() if role == "item"]
        columns += [field.column for field in self._weights if field.weighs in columns]
        return list(dict.fromkeys(columns))


def _dependence(values: np.ndarray, met: np.ndarray) -> str | None:
    """`item` if a nearby row of the item gives a value that is alike, or a key of `_TELLING`."""
    order = np.lexsort((met["time"], met["item"]))
    is_followed = np.diff(met["item"][order]) == 0
    this, following = order[:-1][is_followed], order[1:][is_followed]
    by_user, by_item = _kappa(values, met, "user"), _kappa(values, met, "item", apart="user")
    if by_item < _SLIGHT_KAPPA or by_item < _DECIDED_KAPPA <= by_user:
        return None
    steps = np.sign(values[following] - values[this]) if values.dtype.kind == "f" else np.zeros(0)
    if abs(steps.sum()) > max(50, 0.9 * np.count_nonzero(steps)):
        lives = (met["time"][following] - met["time"][this]).sum(dtype=np.float64)
        if lives < 0.8 * float(np.ptp(met["time"])) * np.count_nonzero(~is_followed):
            return "age"
    # Had each row the value of the next row of its item, how much of the user's would be left?
    moved = values.copy()
    moved[this] = values[following]
    if by_user - _kappa(moved, met, "user") < 2 * _SLIGHT_KAPPA:
        return "item"
    return "both" if by_item >= 2 * _SLIGHT_KAPPA else None


def _comparable(cells: pa.Array) -> np.ndarray:
    """Numbers as ranks from 0 to 1, lists as their min-hash, and ids as their hash."""
    if is_list(cells.type):
        rows, items = np.repeat(np.arange(len(cells)), list_lengths(cells)), cells.flatten()
        if not pa.types.is_floating(items.type):
            least = np.full(len(cells), 2**64 - 1, np.uint64)
            np.minimum.at(least, rows, hash_values(items))
            return least
        cells = pa.array(np.bincount(rows, floats(items), len(cells)))
    if not is_number(cells.type):
        return hash_values(cells)
    known = ~np.isnan(values := floats(cells).astype(np.float64))
    below, through = (
        np.searchsorted(np.sort(values[known]), values, it) for it in ("left", "right")
    )
    return np.where(known, (below + through) / 2 / max(known.sum(), 1), 0.5)


def _samples(
    fields: list[Field], log: Log, interactions: np.ndarray
) -> dict[str, tuple[pa.Table, np.ndarray]]:
    """By role: the values and the interactions of all rows of some owners."""
    wanted = min(_SAMPLE_ROWS, _SAMPLE_CELLS // len(fields))
    one_in = np.uint64(len(interactions) // wanted + 1)
    room = dict.fromkeys(CATALOGS, 2 * wanted)
    drawn: dict[str, list[tuple[pa.Table, np.ndarray]]] = {role: [] for role in CATALOGS}
    for parsed, place in log():
        for role in CATALOGS:
            owners = interactions[role][place]
            chosen = (owners >= 0) & (random_bits(1, owners) % one_in == 0)
            rows = np.flatnonzero(chosen)[: room[role]]
            room[role] -= len(rows)
            drawn[role].append((stored_table(parsed, rows, fields), interactions[place][rows]))
    samples = {}
    for role in CATALOGS:
        tables, met = zip(*drawn[role], strict=True)
        samples[role] = pa.concat_tables(tables), np.concatenate(met)
    return samples


def _kappa(values: np.ndarray, met: np.ndarray, role: str, apart: str | None = None) -> float:
    """0 unless it is three standard errors above chance. Rows of one `apart` aren't compared."""
    owners, times = met[role], met["time"]
    order = np.lexsort((times, owners))
    order = _apart(order[owners[order] >= 0], met, apart)
    same = _agreement(order, owners, values, one_owner=True)
    if not len(same):
        return 0.0
    if values.dtype.kind == "f":
        chance = 1 - 2 * float(values.var())
    else:
        chance = float(np.square(np.unique(values, return_counts=True)[1] / len(values)).sum())
    # What goes with the clock, such as the day, also stays the same from one owner to another.
    others = _agreement(_apart(np.argsort(times, kind="stable"), met, apart), owners, values, False)
    if times.any() and len(others) and same.min() < 1:
        chance = max(chance, float(others.mean()))
    spread = 1.5 * (1 - chance) if values.dtype.kind == "f" else math.sqrt(chance * (1 - chance))
    gain = float(same.mean()) - chance
    return gain / (1 - chance) if gain > 3 * spread / math.sqrt(len(same)) else 0.0


def _apart(order: np.ndarray, met: np.ndarray, role: str | None) -> np.ndarray:
    return order[np.diff(met[role][order], prepend=-2) != 0] if role else order


def _agreement(
    order: np.ndarray, owners: np.ndarray, values: np.ndarray, one_owner: bool
) -> np.ndarray:
    """Of neighbours in `order` that have one owner, or two: 1 where their values are equal.

    Ranks agree the more the closer they are, which gives the quadratically weighted kappa.
    """
    this, following = values[order[:-1]], values[order[1:]]
    same = 1 - np.square(this - following) if values.dtype.kind == "f" else this == following
    return same[(owners[order[:-1]] == owners[order[1:]]) == one_owner]
