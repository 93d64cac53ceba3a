"""Where a log overlaps what an earlier run saw.

A key that came m times then and comes n times now stands for max(m, n) rows: the first min(m, n)
on each side are the same rows, and the others are true repeats.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from recsys.data.arrays import flags
from recsys.data.encoder.hashing import hash_fields, name_of
from recsys.data.encoder.trained_on import COUNTED_ROW, TrainedOn
from recsys.data.engine import SpilledTable
from recsys.data.field import Field
from recsys.data.preparation.parsed_log import ParsedLog, ShardRows
from recsys.data.preparation.scratch import array_on_disk, flags_on_disk, pieces
from recsys.data.preparation.shards import ROW_HASHES
from recsys.data.schema import Schema

_SQL = """
    SELECT is_new, place FROM spilled
    QUALIFY row_number() OVER (PARTITION BY "key", is_new ORDER BY place) <= least(
        sum(is_new::INT) OVER (PARTITION BY "key"), sum(1 - is_new::INT) OVER (PARTITION BY "key")
    )
"""


def in_both(
    old: Iterable[np.ndarray], new: Iterable[np.ndarray], scratch: Path
) -> tuple[np.ndarray, np.ndarray]:
    """For each old and each new uint64 key, whether the other side has its row too."""
    schema = pa.schema({"key": pa.uint64(), "is_new": pa.bool_(), "place": pa.int64()})
    spilled = SpilledTable(scratch / "repeats.parquet", schema)
    found = []
    for is_new, side in ((False, old), (True, new)):
        total = 0
        for keys in side:
            places = np.arange(total, total + len(keys))
            spilled.append(np.ascontiguousarray(keys), np.full(len(keys), is_new), places)
            total += len(keys)
        found.append(flags_on_disk(total, scratch))
    for batch in spilled.query(_SQL):
        places, are_new = batch["place"].to_numpy(), flags(batch["is_new"])
        found[0][places[~are_new]] = found[1][places[are_new]] = True
    return found[0], found[1]


class TrainingRows:
    """Which of this run's training rows add to the counts of ids."""

    def __init__(
        self, schema: Schema, log: ParsedLog, earlier: TrainedOn | None, scratch: Path
    ) -> None:
        self._scratch = scratch
        # Labels may arrive late, and don't make another row.
        usable = [field for field in log.hashed if field.label is None]
        fields = [field for field in usable if earlier and name_of(field) in earlier.fields]
        self.is_comparable = earlier is not None and _names(fields) == earlier.fields
        """Whether the earlier run's rows can be told among these."""
        if not self.is_comparable:
            timed = schema.has_catalogs and "time" in schema.roles
            fields = list(map(schema.role, ("user", "item", "time"))) if timed else usable
        self.fields = _names(fields)
        self._hashes = array_on_disk(_hashes(log, fields), np.uint64, scratch)
        self._old = earlier.rows if earlier and self.is_comparable else np.zeros(0, COUNTED_ROW)
        self._repeated = self.counted_before = np.zeros(0, bool)
        """For each training row, where the rows are comparable."""
        if self.is_comparable:
            old = (self._old["hash"][piece] for piece in pieces(len(self._old)))
            new = (self._hashes[piece] for piece in pieces(len(self._hashes)))
            self._repeated, self.counted_before = in_both(old, new, scratch)

    def counted(self, drop_after: int | None) -> np.ndarray:
        """The `COUNTED_ROW`s for the next run."""
        return array_on_disk(self._counted(drop_after or np.inf), COUNTED_ROW, self._scratch)

    def _counted(self, drop_after: float) -> Iterator[np.ndarray]:
        for piece in pieces(len(self._old)):
            rows = self._old[piece][~self._repeated[piece]]
            rows["idle"] += rows["idle"] < np.iinfo(COUNTED_ROW["idle"]).max
            yield rows[rows["idle"] < drop_after]
        for piece in pieces(len(self._hashes)):
            rows = np.zeros(piece.stop - piece.start, COUNTED_ROW)
            rows["hash"] = self._hashes[piece]
            yield rows


def _names(fields: list[Field]) -> list[str]:
    return sorted(map(name_of, fields))


def _hashes(log: ParsedLog, fields: list[Field]) -> Iterator[np.ndarray]:
    others = [field for field in log.hashed if field not in fields]
    by_difference = len(others) < len(fields) and set(fields) <= set(log.hashed)
    work = partial(_hash_shard, others if by_difference else fields, by_difference)
    return log.each("telling rows apart", work)


def _hash_shard(fields: list[Field], by_difference: bool, rows: ShardRows, _: None) -> np.ndarray:
    """Of the training rows. A row's hash is the sum of its fields', so a few can be taken off."""
    hashes = np.concatenate([hash_fields(parsed, fields) for parsed, _parts in rows.chunks(fields)])
    hashes = rows.shard.hashes(ROW_HASHES) - hashes if by_difference else hashes
    return hashes.compress(rows.parts == 0)
