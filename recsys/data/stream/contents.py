"""Knowing a stream's files by what they hold, whatever their names and compression."""

import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64, xxh3_64_intdigest

from recsys.data.readers.lines import TextFile

UNKNOWN = -1
_PREFIX_BYTES = 2**20
"""The `digest` of a stamp with no `head` is of so many bytes of the file as it was stored."""
_BLOCK_BYTES = 2**22


class Stamp(NamedTuple):
    """One file at one moment. Its content is what it holds once it is decompressed."""

    name: int
    partition: int
    """Of the values that folder names give its rows, or 0."""
    size: int
    modified: int
    length: int = 0
    digest: int = UNKNOWN
    head: int = 0
    """Of the first two lines, which hold a row. It is 0 for Parquet."""


class Match(NamedTuple):
    """A file, beside the known one whose rows it must begin with."""

    stamp: Stamp
    earlier: Stamp | None = None
    extends: bool = False
    """Whether its content begins with all of the earlier one's."""
    is_copy: bool = False
    """Whether it holds no more than that."""
    was_cut: bool = False
    """Whether it goes on with a line that the earlier one left unfinished."""


def key_of(name: str) -> int:
    """A file's name as a 63-bit number."""
    return xxh3_64_intdigest(os.fsencode(name)) >> 1


class Contents:
    """The files that a stream has taken, indexed by name and by content."""

    def __init__(self) -> None:
        self.by_name: dict[int, Stamp] = {}
        self._by_digest: dict[int, dict[int, Stamp]] = defaultdict(dict)
        self._lengths: list[int] = []
        self._succeeded: set[Stamp] = set()
        self._has_prefixes = False

    def add(self, stamp: Stamp, succeeded: Stamp | None = None) -> None:
        """The `succeeded` file lives on as another."""
        self._succeeded |= {succeeded} if succeeded else set()
        self.by_name[stamp.name] = self._by_digest[stamp.digest][stamp.partition] = stamp
        self._has_prefixes |= stamp.head == UNKNOWN
        place = bisect_right(self._lengths, stamp.length)
        if self._lengths[place - 1 : place] != [stamp.length]:
            self._lengths.insert(place, stamp.length)

    def match(self, path: Path, stamp: Stamp, namesake: Stamp | None, most: int | None) -> Match:
        """Read the file, or `most` bytes of its content, and fill in its `stamp`."""
        found = self._longest(TextFile(path, length=most).decompressed(_BLOCK_BYTES), stamp)
        stamp = found.stamp
        if self._has_prefixes and not (found.earlier and found.earlier.head == stamp.head):
            found = self._by_prefix(path, found, namesake)
        earlier = found.earlier
        if not namesake or found.is_copy or (earlier and earlier.digest == namesake.digest):
            return found
        same_start = namesake.head == stamp.head
        if earlier and earlier.head == stamp.head:
            if not same_start or earlier.length > namesake.length:
                return found
        elif not same_start and namesake in self._succeeded:
            return found  # A log has been rotated, and its name serves again.
        return self.rewritten(stamp, namesake)

    def rewritten(self, stamp: Stamp, namesake: Stamp | None) -> Match:
        if namesake and namesake.digest != UNKNOWN:  # A copy of it may have got further.
            namesake = self._by_digest[namesake.digest][namesake.partition]
        return Match(stamp, namesake)

    def _by_prefix(self, path: Path, found: Match, namesake: Stamp | None) -> Match:
        """A file of the same size and the same first bytes is taken for the same."""
        stamp, earlier = found[:2]
        with path.open("rb") as file:
            stored = self._longest([file.read(_PREFIX_BYTES)], stamp).earlier
        earlier = stored or earlier
        if not earlier or earlier.head != UNKNOWN:
            return found
        earlier = namesake if namesake and namesake.digest == earlier.digest else earlier
        return Match(stamp, earlier, extends=True, is_copy=earlier.size == stamp.size)

    def _longest(self, blocks: Iterable[bytes], stamp: Stamp) -> Match:
        """With the longest known content that these blocks begin with."""
        state, done, head, earlier, whole_line = xxh3_64(), 0, 0, None, True
        for block in blocks:
            if not done and not block.startswith(b"PAR1"):
                end = block.find(b"\n", block.find(b"\n") + 1) + 1
                head = xxh3_64_intdigest(block[: end or None]) >> 1
            first, last = (bisect_right(self._lengths, it) for it in (done, done + len(block)))
            view, start = memoryview(block), 0
            for stop in (length - done for length in self._lengths[first:last]):
                state.update(view[start:stop])
                start = stop
                for known in self._by_digest.get(state.intdigest() >> 1, {}).values():
                    if not known.partition or stamp.partition in (0, known.partition):
                        earlier, whole_line = known, block[stop - 1] in b"\r\n"
            state.update(view[start:])
            done += len(block)
        partition = stamp.partition or (earlier.partition if earlier else 0)
        stamp = Stamp(stamp.name, partition, *stamp[2:4], done, state.intdigest() >> 1, head)
        is_copy = earlier is not None and earlier.length == done
        return Match(stamp, earlier, earlier is not None, is_copy, not (whole_line or is_copy))
