"""Files as a source of rows. Each rank parses a share of them, and sends its rows to the others."""

import itertools
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from recsys import distributed
from recsys.data.encoder.encoder import Encoder
from recsys.data.encoder.rows import Rows
from recsys.data.progress import tell, warn
from recsys.data.readers.files import natural_order
from recsys.data.schema_inference.sources import other_files
from recsys.data.settings import DataSettings
from recsys.data.stream.arrivals import POLL_SECONDS, Arrival, Arrivals
from recsys.data.stream.batching import checksum, opening, peeking, skipping
from recsys.data.stream.contents import UNKNOWN, Contents, Stamp, key_of
from recsys.data.stream.parsing import EncodedChunk, pieces_of
from recsys.data.stream.source import Order
from recsys.errors import UserError
from recsys.storage import Format, migrations

SHARED_BYTES = 2**23
"""A larger file is read by all ranks, which take turns to parse its chunks."""
FORMAT = Format(2)
"""Of the position. A row of its matrix is a `Stamp` and a `_Taken`."""
_AHEAD = 2


class _State(IntEnum):
    BEGUN = 0
    DONE = 1
    SET_ASIDE = 2
    SUCCEEDED = 3
    """A later entry stands for its rows: that of a copy, or of a longer version."""


class _Taken(NamedTuple):
    """What has been trained on of one file."""

    state: int = _State.BEGUN
    before: int = 0
    """So many rows from its start. The others were taken from the rest, in the shuffled order."""
    rows: int = 0
    checksum: int = 0
    skipped: int = 0
    opening: int = 0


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
        self.skipped, self.is_set_aside = 0, False
        for _ in range(_AHEAD * (distributed.rank() in readers and not arrival.match.is_copy)):
            self._ask()

    def piece(self, number: int) -> EncodedChunk:
        if self.arrival.problem:
            raise UserError(self.arrival.problem)
        reader, piece = self.readers[number % len(self.readers)], None
        if reader == distributed.rank():
            self._ask()
            try:
                piece = self._coming.popleft().result()
            except UserError as error:
                piece = str(error)
        if isinstance(piece := distributed.broadcast(piece, reader), str):
            raise UserError(piece)
        assert piece is not None
        return piece

    def _ask(self) -> None:
        self._coming.append(self._pool.submit(next, self._mine, None))


def arrivals_of(settings: DataSettings, known: Contents) -> Arrivals:
    """A watcher of the stream's folder, which leaves out its test files and side tables."""
    others = [path for listing in other_files(settings).values() for path in listing.files]
    return Arrivals(str(settings.path), others, settings.follow, known)


class FileSource:
    """The rows of a folder's files, each once, from a position that can be saved."""

    def __init__(self, settings: DataSettings, encoder: Encoder) -> None:
        self._settings, self._encoder = settings, encoder
        self._entries: dict[Stamp, _Taken] = {}
        self._by_opening: dict[tuple[int, int], Stamp] = {}
        """The latest entry with each partition and `opening`."""
        self._name, self._latest = "", ""
        self._current: tuple[_SharedFile, str, Stamp | None, _Taken]
        """The latest segment: its file, its name, the file that it succeeds, and its progress."""
        self._planned = 0
        self._warned: set[str] = set()

    def segments(self, order: Order) -> Iterator[Iterator[Rows] | None]:
        arrivals = distributed.together(self._arrivals)
        pool = ThreadPoolExecutor(1, thread_name_prefix="recsys-stream")
        planned: deque[_SharedFile] = deque()
        try:
            while True:
                found: Arrival | bool = True
                while sum(len(it.readers) for it in planned) < 2 * distributed.world_size():
                    if isinstance(found := distributed.on_rank_zero(lambda: arrivals.next()), bool):
                        break
                    planned.append(self._plan(found, pool))
                if planned:
                    if (rows := self._begin(planned.popleft(), order)) is not None:
                        yield rows
                elif found:
                    yield None
                    time.sleep(POLL_SECONDS)
                else:
                    return
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def advance(self, rows: Rows | None, finished: bool) -> None:
        reading, name, earlier, entry = self._current
        if rows is not None:
            total = checksum(rows, entry.checksum)
            entry = entry._replace(rows=entry.rows + len(rows), checksum=total)
        if finished:
            state = _State.SET_ASIDE if reading.is_set_aside else _State.DONE
            entry = entry._replace(state=state, before=entry.rows, skipped=reading.skipped)
        self._current = reading, name, earlier, entry
        # Another try at a file that was set aside leaves no trace, unless it gets further.
        if self._entries.get(stamp := reading.arrival.match.stamp) != entry:
            self._name, self._latest = name, max(self._latest, name, key=natural_order)
            self._enter(stamp, entry, earlier)

    def position(self) -> tuple[np.ndarray, dict[str, Any]]:
        counted = [it for it in self._entries.values() if it.state != _State.SUCCEEDED]
        set_aside = sum(it.state == _State.SET_ASIDE for it in counted)
        values = {"format": FORMAT.version, "file": self._name, "finished": not self._begun()}
        values |= {"latest": self._latest, "files": len(counted) - set_aside}
        values |= {"skipped_rows": sum(it.skipped for it in counted), "skipped_files": set_aside}
        rows = [(*stamp, *entry) for stamp, entry in self._entries.items()]
        return np.array(rows, np.int64).reshape(-1, len(Stamp._fields + _Taken._fields)), values

    def seek(self, matrix: np.ndarray, values: dict[str, Any]) -> None:
        if "format" in values:
            FORMAT.require_readable(values["format"], "The stream's position")
            rows = matrix.tolist()
        else:
            begun = None if values["finished"] else key_of(values["file"])
            rows = migrations.stream_position(matrix.tolist(), begun)
        width = len(Stamp._fields)
        for row in rows:
            self._enter(Stamp(*row[:width]), _Taken(*row[width:]), None)
        self._name, self._latest = values["file"], values["latest"]

    def _begun(self) -> Stamp | None:
        """The file that the run is in the middle of."""
        last = next(reversed(self._entries), None)
        return last if last and self._entries[last].state == _State.BEGUN else None

    def _enter(self, stamp: Stamp, entry: _Taken, earlier: Stamp | None) -> None:
        if earlier:
            self._entries[earlier] = self._entries[earlier]._replace(state=_State.SUCCEEDED)
        self._entries.pop(stamp, None)
        self._entries[stamp] = entry
        if entry.opening and entry.rows and entry.state != _State.SUCCEEDED:
            self._by_opening[stamp.partition, entry.opening] = stamp

    def _arrivals(self) -> Arrivals:
        arrivals = arrivals_of(self._settings, known := Contents())
        if distributed.rank() == 0:
            for stamp, entry in self._entries.items():
                known.add(stamp, stamp if entry.state == _State.SUCCEEDED else None)
                # Each job tries again what has been set aside, whose fault may have passed.
                is_over = entry.state in (_State.DONE, _State.SUCCEEDED)
                arrivals.passed[stamp.name] = stamp.size, stamp.modified if is_over else UNKNOWN
            if begun := self._begun():
                arrivals.resume(self._name, begun)
        return arrivals

    def _plan(self, arrival: Arrival, pool: ThreadPoolExecutor) -> _SharedFile:
        ranks, self._planned = distributed.world_size(), self._planned + 1
        count = ranks if arrival.match.stamp.length > SHARED_BYTES else 1
        readers = [(self._planned + turn) % ranks for turn in range(count)]
        turn = readers.index(distributed.rank()) if distributed.rank() in readers else 0
        mine = pieces_of(arrival.listing, self._encoder, self._settings, turn, count)
        return _SharedFile(arrival, readers, mine, pool)

    def _begin(self, reading: _SharedFile, order: Order) -> Iterator[Rows] | None:
        """The rows of a file that have not been trained on, or None if it is known to have none."""
        name, listing, (stamp, earlier, extends, is_copy, was_cut), _ = reading.arrival
        then, path = self._entries[earlier] if earlier else _Taken(), listing.files[0]
        if earlier and not then.rows and earlier.name != stamp.name:
            earlier, then = None, _Taken()  # All files begin with the same header.
        if earlier and is_copy and then.state in (_State.DONE, _State.SUCCEEDED):
            if earlier.name != stamp.name:
                tell(f"{path} has been trained on under another name, and is not read again.")
            self._enter(stamp, then, earlier)
            return None
        rows, first = peeking(self._rows_of(reading))
        labelled = bool(self._encoder.transforms.schema.labels)
        start, is_derived = opening(first, labelled), False
        if not then.rows and (original := self._by_opening.get((stamp.partition, start))):
            earlier, then, is_derived = original, self._entries[original], True
            extends = is_copy = was_cut = False
        if is_begun := earlier is not None and earlier == self._begun():
            name = self._name  # Which seeds the shuffle.
        elif then.rows and not is_copy:
            tell(f"{path} has had its first {then.rows:,} rows trained on, and changed since.")
        elif not earlier and natural_order(name) < natural_order(self._latest):
            warn(f"{path} came after {self._latest}, whose name is later. It is trained on now.")

        before, is_checked = then.before, then.checksum != UNKNOWN
        was_cut = was_cut and is_checked and before == then.rows > 0
        rows, total = skipping(rows, before - was_cut)
        if was_cut:
            rows, peeked = peeking(rows)
            if skipping(iter(peeked), 1, total)[1] == then.checksum:
                rows, total = skipping(rows, 1, total)
            else:
                warn(f"{path} had a row trained on in part. It is trained on again, whole.")
                then = then._replace(before=before - 1, rows=before - 1)
        while then.before == then.rows > 0 and total == then.checksum:  # It may merge several.
            rows, first = peeking(rows)
            if not (original := self._by_opening.get((stamp.partition, opening(first, labelled)))):
                break
            part, is_derived = self._entries[original], True
            rows, total = skipping(rows, part.rows, total)
            count, both = then.rows + part.rows, (then.checksum + part.checksum) % 2**63
            then = then._replace(before=count, rows=count, checksum=both)
        rows, total = skipping(order(rows, name), then.rows - then.before, total)
        if total != then.checksum:
            if reading.is_set_aside:
                self._enter(stamp, then._replace(state=_State.SET_ASIDE), earlier)
                return None
            if is_derived:
                raise UserError(
                    f"{path} holds a changed or partial copy of a file that was trained on. "
                    "Remove it, and put any new rows in a file of their own."
                )
            # The bytes vouch for the rows, unless those came from a window that may have changed.
            is_vouched = extends and (then.before == then.rows or (is_copy and is_begun))
            if not (is_vouched or (is_begun and not is_checked)):
                raise UserError(
                    f"{path} no longer begins with the {then.rows:,} rows that were trained on. "
                    "Restore it or remove it, and put any new rows in a file of their own. If all "
                    "of its rows are new, give it a name that no file has had."
                )
        then = then._replace(state=_State.BEGUN, checksum=total, opening=start or then.opening)
        self._current = reading, name, earlier, then
        return rows

    def _rows_of(self, reading: _SharedFile) -> Iterator[Rows]:
        example, path = "", reading.arrival.listing.files[0]
        for number in itertools.count():
            try:
                piece = reading.piece(number)
            except UserError as error:
                if not self._settings.skip_malformed:
                    way = f"{error} Mend or remove {path}"
                    if "data.skip_malformed" not in way:
                        way += ", or set it aside with data.skip_malformed=true"
                    raise UserError(f"{way}.") from None
                warn(f"{'The rest of ' * bool(number)}{path} is set aside. {error}")
                reading.is_set_aside = True
                return
            reading.skipped += piece.malformed.count
            example = example or piece.malformed.example
            if piece.rows is None:
                break
            yield piece.rows
        if reading.skipped:
            warn(f"{reading.skipped:,} malformed rows skipped, such as {example}")
        for kind, text in piece.warnings.items():
            if kind not in self._warned:
                self._warned.add(kind)
                warn(text)
