"""Finding strings in an array of distinct ones, through a hash table that can be mapped."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from recsys.data.arrays import flags
from recsys.data.encoder.mapped_files import MappedFiles
from recsys.data.engine import quick_hash

# Arrow builds its hash table anew for every call, which is quick only for so many ids.
_FEW_IDS = 10_000
# The last searches are long, and not worth a round of array operations for each step.
_LAST_SEARCHES = 100
_IDS_IN_A_DICT = 2048
"""So few take 200 kB as Python objects, and are found ten times as fast."""


class StoredIndex(NamedTuple):
    """Where a saved `IdIndex` lies."""

    path: Path
    """What `IdIndex.save` wrote."""
    files: MappedFiles
    """What maps it, and has mapped the ids."""


class IdIndex:
    """An id lies in the first free slot from its XXH3-64 modulo `2 * len(ids) + 1` on.

    A slot holds a position in `ids`, or -1. The last one is always free, so no search wraps.
    Ids that are added later lie in a dict, and have the positions after those.
    """

    def __init__(self, ids: pa.Array, stored: StoredIndex | None = None) -> None:
        self.ids = ids
        self._homes = 2 * len(ids) + 1
        self._files = stored.files if stored else MappedFiles()
        self._added: dict[str, int] = {}
        self._added_ids: list[str] = []
        if stored:
            self._slots = stored.files.array(stored.path)

    def __getstate__(self) -> dict[str, Any]:
        """With the hash table, which the processes that load the pickle can then share."""
        slots = {"_slots": self._slots} if len(self.ids) > _FEW_IDS else {}
        plain = {key: vars(self)[key] for key in ("ids", "_homes", "_added", "_added_ids")}
        return plain | slots | {"_files": MappedFiles()}

    def __len__(self) -> int:
        return len(self.ids) + self.added

    @property
    def added(self) -> int:
        return len(self._added_ids)

    def fork(self) -> "IdIndex":
        """An equal index, whose new ids this one doesn't get."""
        other = object.__new__(IdIndex)
        vars(other).update(vars(self), _added=dict(self._added), _added_ids=list(self._added_ids))
        return other

    def add(self, ids: Sequence[str]) -> list[int]:
        """`positions`, once those that were absent have been added. The empty id never is."""
        found = self.positions(ids)
        for place in (place for place, it in enumerate(found) if it < 0 and ids[place]):
            if (id_ := ids[place]) not in self._added:
                self._added_ids.append(id_)  # First, since other threads read meanwhile.
                self._added[id_] = len(self) - 1
            found[place] = self._added[id_]
        return found

    def take(self, positions: np.ndarray) -> pa.Array:
        """The ids at these positions."""
        if not self._added_ids:
            return self.ids.take(positions)
        return pa.array(self.ids_at(positions.tolist()), self.ids.type)

    def all_ids(self) -> pa.Array:
        added = self._added_ids[:]
        return pa.concat_arrays([self.ids, pa.array(added, self.ids.type)]) if added else self.ids

    def save(self, file: Path) -> None:
        np.save(file, self._slots)

    def find(self, wanted: pa.Array) -> np.ndarray:
        """int64 positions, -1 where absent."""
        if isinstance(wanted, pa.DictionaryArray):
            return self.find(wanted.dictionary)[wanted.indices.to_numpy()]
        found = self._find_stored(wanted.cast(self.ids.type))
        if self._added and len(absent := np.flatnonzero(found < 0)):
            found[absent] = list(map(self._added.get, wanted.take(absent).to_pylist(), repeat(-1)))
        return found

    def _find_stored(self, wanted: pa.Array) -> np.ndarray:
        if len(self.ids) <= _FEW_IDS:
            return pc.index_in(wanted, self.ids).fill_null(-1).to_numpy().astype(np.int64)
        found = np.full(len(wanted), -1, np.int64)
        searching, slots = np.arange(len(wanted)), self._home_of(wanted)
        while len(searching) > _LAST_SEARCHES:
            held = self._slots.take(slots)
            taken = np.flatnonzero(held >= 0)
            searching, slots, held = searching.take(taken), slots.take(taken), held.take(taken)
            others = np.flatnonzero(~flags(pc.equal(self.ids.take(held), wanted.take(searching))))
            held[others] = -1
            found[searching] = held
            searching, slots = searching.take(others), slots.take(others) + 1
        last = wanted.take(searching)
        found[searching[flags(last.is_valid())]] = self.positions(last.drop_null().to_pylist())
        return found

    def positions(self, wanted: Iterable[str]) -> list[int]:
        """`find` for a few ids, in about a microsecond each."""
        if not self._added:
            return self._stored_positions(wanted)
        found = self._stored_positions(ids := list(wanted))
        return [
            at if at >= 0 else self._added.get(it, -1) for it, at in zip(ids, found, strict=True)
        ]

    def _stored_positions(self, wanted: Iterable[str]) -> list[int]:
        if len(self.ids) <= _IDS_IN_A_DICT:
            return list(map(self._as_dict.get, wanted, repeat(-1)))
        slots, offsets, content = self._views
        homes, found = self._homes, []
        for key in map(str.encode, wanted):
            slot = xxh3_64_intdigest(key) % homes
            while (held := slots[slot]) >= 0 and content[offsets[held] : offsets[held + 1]] != key:
                slot += 1
            found.append(held)
        return found

    def ids_at(self, positions: Iterable[int]) -> list[str]:
        (_, offsets, content), stored = self._views, len(self.ids)
        return [
            str(content[offsets[at] : offsets[at + 1]], "utf-8")
            if at < stored
            else self._added_ids[at - stored]
            for at in positions
        ]

    @cached_property
    def _as_dict(self) -> dict[str, int]:
        return {id_: place for place, id_ in enumerate(self.ids_at(range(len(self.ids))))}

    @cached_property
    def _views(self) -> list[Any]:
        _, offsets, content = self.ids.buffers()
        kind = np.int64 if pa.types.is_large_string(self.ids.type) else np.int32
        starts = np.frombuffer(offsets or b"", kind)[self.ids.offset :]
        arrays = (self._slots, starts, np.frombuffer(content or b"", np.uint8))
        return [self._files.view(array) for array in arrays]

    @cached_property
    def _slots(self) -> np.ndarray:
        homes = self._home_of(self.ids)
        count = np.arange(len(homes))
        # Several times as fast as a stable `argsort`.
        pairs = np.sort(homes << 31 | count)
        order, places = pairs & (2**31 - 1), np.maximum.accumulate((pairs >> 31) - count) + count
        slots = np.full(places.max(initial=self._homes) + 2, -1, np.int32)
        slots[places] = order
        return slots

    def _home_of(self, ids: pa.Array) -> np.ndarray:
        return (quick_hash(ids) % np.uint64(self._homes)).astype(np.int64)
