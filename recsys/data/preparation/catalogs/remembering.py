"""An earlier encoder's events and latest values, beside the rows of a later log."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa

from recsys.data.cells.chunk import fold
from recsys.data.encoder.events.timeline import EVENT, NEVER
from recsys.data.encoder.stored_values import column_for
from recsys.data.encoder.transforms import Transforms
from recsys.data.preparation.catalogs.interactions import INTERACTION, in_pieces
from recsys.data.preparation.catalogs.latest import Before
from recsys.data.preparation.repeats import in_both
from recsys.data.preparation.scratch import array_on_disk, pieces
from recsys.data.schema import CATALOGS, Schema
from recsys.data.shuffle import random_bits


def same_catalogs(schema: Schema, earlier: Schema) -> bool:
    """Whether both know their users and items by the same columns."""
    both = schema.has_catalogs and earlier.has_catalogs
    return both and all(fold(schema.roles[it]) == fold(earlier.roles[it]) for it in CATALOGS)


class Remembered:
    """Two events are one if their user, item and time are. Without times, the first two decide."""

    def __init__(
        self,
        earlier: Transforms,
        fitted: Transforms,
        interactions: np.ndarray,
        scratch: Path,
        counts_anew: bool = False,
    ) -> None:
        """`interactions` are the later log's, and `fitted` has the catalogs that they refer to.

        A log that `counts_anew` has positions for times, and follows all earlier events.
        """
        self._earlier, self._fitted, self.new = earlier, fitted, interactions
        self._counts_anew = counts_anew
        self._timed = not counts_anew and all("time" in it.schema.roles for it in (earlier, fitted))
        self.positions = {
            role: fitted.state.catalogs[role].index.find(earlier.state.catalogs[role].ids)
            for role in CATALOGS
        }
        """In the new catalogs, of each old user and item; -1 where it was dropped."""
        self._times = {
            role: np.full(len(fitted.state.catalogs[role]) + 1, NEVER) for role in CATALOGS
        }
        self.interactions = array_on_disk(self._moved(), INTERACTION, scratch)
        """The earlier events whose user and item are both still known."""
        old, new = (map(self._keys, in_pieces(it)) for it in (self.interactions, interactions))
        self.repeated, self.known = in_both(old, new, scratch)
        """Which of the earlier events the log has too, and which of its rows those are."""

    def before(self, latest: Mapping[str, pa.Table]) -> dict[str, Before]:
        """One of the earlier encoder's sets of latest values."""
        found = {}
        for role, table in latest.items():
            size, positions = len(self._fitted.state.catalogs[role]), self.positions[role]
            rows = np.full(size, -1)
            rows[positions[positions >= 0]] = np.flatnonzero(positions >= 0)
            # A value that may come from a row which is now held out must not describe its owner.
            parts = np.zeros(size, np.int8)
            for piece in pieces(len(self.new)):
                known = self.new[piece][self.known[piece]]
                np.maximum.at(parts, known[role], known["part"])
            columns = ((it, column_for(it, table)) for it in self._fitted.schema.log_fields())
            shared = {field: column for field, column in columns if column is not None}
            times = self._times[role][:size] if self._timed else np.full(size, NEVER)
            found[role] = Before(shared, rows, times, parts)
        return found

    def _moved(self) -> Iterator[np.ndarray]:
        log = self._earlier.state.events
        assert log is not None
        for piece in pieces(len(log.events)):
            moved = np.empty(piece.stop - piece.start, INTERACTION)
            moved[list(EVENT.names or ())] = log.events[piece]
            if self._counts_anew:
                moved["time"] = np.arange(piece.start, piece.stop) - len(log.events)
            moved["user"] = (
                log.offsets.searchsorted(np.arange(piece.start, piece.stop), "right") - 1
            )
            for role in CATALOGS:
                moved[role] = self.positions[role][moved[role]]
                np.maximum.at(self._times[role], moved[role], moved["time"])
            yield moved[(moved["user"] >= 0) & (moved["item"] >= 0)]

    def _keys(self, interactions: np.ndarray) -> np.ndarray:
        pairs = random_bits(0, interactions["user"].astype(np.int64) << 32 | interactions["item"])
        return pairs + random_bits(1, interactions["time"]) if self._timed else pairs
