"""Files as a source of rows. Each rank parses a share of them, and sends its rows to the others."""

import itertools
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from recsys import comm
from recsys.data.encode.encoder import Encoder
from recsys.data.encode.rows import Rows
from recsys.data.infer.sources import other_files
from recsys.data.progress import warn
from recsys.data.read.files import natural_order
from recsys.data.settings import DataSettings
from recsys.data.stream.arrivals import POLL_SECONDS, Arrival, Arrivals, Stamp, key_of
from recsys.data.stream.batching import skipping
from recsys.data.stream.parsing import EncodedChunk, pieces_of
from recsys.data.stream.source import Segment
from recsys.errors import UserError

SHARED_BYTES = 2**23
"""A larger file is read by all ranks, which take turns to parse its chunks."""
_AHEAD = 2


class _Taken(NamedTuple):
    """What has been trained on of one file."""

    stamp: Stamp
    before: int = 0
    """Its rows before it last grew."""
    rows: int = 0
    skipped: int = 0


class _SharedFile:
    """One file. Its piece `k` comes from the rank `readers[k % len(readers)]`."""

    def __init__(
        self,
        arrival: Arrival,
        readers: list[int],
        mine: Iterator[EncodedChunk],
        pool: ThreadPoolExecutor,
    ) -> None:
        self.arrival, self.readers, self._mine, self._pool = arrival, readers, mine, pool
        self._coming: deque[Future[Any]] = deque()
        for _ in range(_AHEAD * (comm.rank() in readers)):
            self._ask()

    def piece(self, number: int) -> EncodedChunk:
        reader, piece = self.readers[number % len(self.readers)], None
        if reader == comm.rank():
            self._ask()
            try:
                piece = self._coming.popleft().result()
            except UserError as error:
                piece = str(error)
        if isinstance(piece := comm.broadcast(piece, reader), str):
            raise UserError(piece)
        assert piece is not None
        return piece

    def _ask(self) -> None:
        self._coming.append(self._pool.submit(next, self._mine, None))


def arrivals_of(settings: DataSettings, taken: dict[int, Stamp], latest: str = "") -> Arrivals:
    others = [path for listing in other_files(settings).values() for path in listing.files]
    return Arrivals(str(settings.path), others, settings.follow, taken, latest)


class FileSource:
    def __init__(self, settings: DataSettings, encoder: Encoder) -> None:
        self._settings, self._encoder = settings, encoder
        self._entries: dict[int, _Taken] = {}
        self._name, self._latest, self._finished = "", "", True
        self._planned = 0
        self._warned: set[str] = set()

    def segments(self) -> Iterator[Segment | None]:
        arrivals = comm.together(self._arrivals)
        pool = ThreadPoolExecutor(1, thread_name_prefix="recsys-stream")
        planned: deque[_SharedFile] = deque()
        try:
            if not self._finished:
                planned.append(
                    self._plan(comm.on_rank_zero(lambda: arrivals.resumed(self._name)), pool)
                )
            while True:
                found: Arrival | bool = True
                while sum(len(it.readers) for it in planned) < 2 * comm.world_size():
                    if isinstance(found := comm.on_rank_zero(lambda: arrivals.next()), bool):
                        break
                    planned.append(self._plan(found, pool))
                if planned:
                    yield self._begin(planned.popleft())
                elif found:
                    yield None
                    time.sleep(POLL_SECONDS)
                else:
                    return
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def advance(self, rows: int, finished: bool) -> None:
        entry = self._entries[key_of(self._name)]
        self._entries[key_of(self._name)] = entry._replace(rows=entry.rows + rows)
        self._finished = finished

    def position(self) -> tuple[np.ndarray, dict[str, Any]]:
        rows = [(key, *entry.stamp, *entry[1:]) for key, entry in self._entries.items()]
        values = {"file": self._name, "finished": self._finished, "latest": self._latest}
        values |= {"files": len(rows), "skipped_rows": sum(row[-1] for row in rows)}
        return np.array(rows, np.int64).reshape(-1, 7), values

    def seek(self, matrix: np.ndarray, values: dict[str, Any]) -> None:
        self._entries = {row[0]: _Taken(Stamp(*row[1:4]), *row[4:]) for row in matrix.tolist()}
        self._name, self._finished, self._latest = (
            values[k] for k in ("file", "finished", "latest")
        )

    def _arrivals(self) -> Arrivals:
        taken = {key: entry.stamp for key, entry in self._entries.items() if comm.rank() == 0}
        return arrivals_of(self._settings, taken, self._latest)

    def _plan(self, arrival: Arrival, pool: ThreadPoolExecutor) -> _SharedFile:
        ranks, self._planned = comm.world_size(), self._planned + 1
        count = ranks if arrival.stamp.size > SHARED_BYTES else 1
        readers = [(self._planned + turn) % ranks for turn in range(count)]
        turn = readers.index(comm.rank()) if comm.rank() in readers else 0
        mine = pieces_of(arrival.listing, self._encoder, self._settings, turn, count)
        return _SharedFile(arrival, readers, mine, pool)

    def _begin(self, reading: _SharedFile) -> Segment:
        name, _, stamp = reading.arrival
        entry = self._entries.get(key_of(name), _Taken(stamp))._replace(stamp=stamp)
        if self._finished:
            entry = entry._replace(before=entry.rows)
        self._entries[key_of(name)], self._name, self._finished = entry, name, False
        self._latest = max(self._latest, name, key=natural_order)
        return Segment(
            name, skipping(self._rows_of(reading), entry.before), entry.rows - entry.before
        )

    def _rows_of(self, reading: _SharedFile) -> Iterator[Rows]:
        skipped, example, key = 0, "", key_of(reading.arrival.name)
        for number in itertools.count():
            piece = reading.piece(number)
            skipped, example = skipped + piece.malformed.count, example or piece.malformed.example
            if piece.rows is None:
                break
            yield piece.rows
        self._entries[key] = self._entries[key]._replace(skipped=skipped)
        if skipped:
            warn(f"{skipped:,} malformed rows skipped, such as {example}")
        for kind, text in piece.warnings.items():
            if kind not in self._warned:
                self._warned.add(kind)
                warn(text)
