"""Which of the log's columns are properties of the user or of the item.

Such a column keeps its value from one row of its owner to the next. By how much that beats chance
is Cohen's kappa, `(same - chance) / (1 - chance)`, measured on all rows of a sample of owners.
"""

import math

import numpy as np
import pyarrow as pa

from recsys.data.encode.fields import has_value
from recsys.data.encode.parsing import stored_name, stored_table
from recsys.data.encode.vocabulary import whole
from recsys.data.preparation.catalogs.latest import Log
from recsys.data.preparation.hashing import hash_values
from recsys.data.schema import CATALOGS, Field, Schema
from recsys.data.shuffle import random_bits

_SAMPLE_ROWS = 100_000
_SAMPLE_CELLS = 4_000_000
_LEAST_KAPPA = 0.5


def followed_roles(schema: Schema, log: Log, meetings: np.ndarray) -> dict[str, str]:
    """By column. The ids themselves and the time of a row follow nobody."""
    own = {schema.roles.get(role) for role in ("user", "item", "time")}
    histories = {spec.column for spec in schema.features.values() if spec.kind == "history"}
    columns = [f for f in schema.log_fields() if f.column not in own and f.kind != "weights"]
    follows = {field.column: "user" for field in columns if field.column in histories}
    fields = [field for field in columns if field.column not in follows]
    samples = _samples(fields, log, meetings) if fields else {}
    for field in fields:
        kappas = {role: _kappa(field, *sample) for role, sample in samples.items()}
        role = "item" if kappas["item"] >= kappas["user"] else "user"
        if kappas[role] >= _LEAST_KAPPA:
            follows[field.column] = role
    weights = (field for field in schema.log_fields() if field.weighs in follows)
    return follows | {field.column: follows[field.weighs] for field in weights}


def _samples(
    fields: list[Field], log: Log, meetings: np.ndarray
) -> dict[str, tuple[pa.Table, np.ndarray, np.ndarray]]:
    """By role: the values, owners and times of the rows of some owners."""
    wanted = min(_SAMPLE_ROWS, _SAMPLE_CELLS // len(fields))
    one_in = np.uint64(len(meetings) // wanted + 1)
    room = dict.fromkeys(CATALOGS, 2 * wanted)
    drawn: dict[str, list[tuple[pa.Table, np.ndarray]]] = {role: [] for role in CATALOGS}
    for parsed, place in log():
        for role in CATALOGS:
            owners = meetings[role][place]
            chosen = (owners >= 0) & (random_bits(1, owners) % one_in == 0)
            rows = np.flatnonzero(chosen)[: room[role]]
            room[role] -= len(rows)
            drawn[role].append((stored_table(parsed, rows, fields), meetings[place][rows]))
    samples = {}
    for role in CATALOGS:
        tables, met = zip(*drawn[role], strict=True)
        sample = np.concatenate(met)
        samples[role] = pa.concat_tables(tables), sample[role], sample["time"]
    return samples


def _kappa(field: Field, table: pa.Table, owners: np.ndarray, times: np.ndarray) -> float:
    """0 unless it is three standard errors above chance. Missing values play no part."""
    cells = whole(table[stored_name(field)])
    known = has_value(field, cells)
    owners, times, values = owners[known], times[known], hash_values(cells)[known]
    same = _repeats(np.lexsort((times, owners)), owners, values, one_owner=True)
    if not len(same):
        return 0.0
    chance = float(np.square(np.unique(values, return_counts=True)[1] / len(values)).sum())
    # What goes with the clock, such as the day, also stays the same from one owner to another.
    others = _repeats(np.argsort(times, kind="stable"), owners, values, one_owner=False)
    if times.any() and len(others) and not same.all():
        chance = max(chance, float(others.mean()))
    gain = float(same.mean()) - chance
    return gain / (1 - chance) if gain > 3 * math.sqrt(chance * (1 - chance) / len(same)) else 0.0


def _repeats(
    order: np.ndarray, owners: np.ndarray, values: np.ndarray, one_owner: bool
) -> np.ndarray:
    """Whether neighbours in `order` have one value, for those of one owner or those of two."""
    this, following = order[:-1], order[1:]
    return (values[this] == values[following])[(owners[this] == owners[following]) == one_owner]
