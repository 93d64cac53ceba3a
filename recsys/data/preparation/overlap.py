"""Noticing held-out rows that this run trains on, or that an earlier one did."""

from functools import partial
from itertools import islice

import numpy as np

from recsys.data.encoder.encoder import Encoder
from recsys.data.encoder.hashing import name_of
from recsys.data.encoder.row_sample import RowSample, is_above_chance
from recsys.data.preparation.parsed_log import ParsedLog, ShardRows
from recsys.data.preparation.shards import ROW_HASHES
from recsys.data.settings import SPLITS

_SAMPLE_ROWS = 2**18
_SHARDS_AT_ONCE = 16


class Overlap:
    """How often each of a sample of distinct rows occurs in each split.

    Rows of few columns are often equal by chance, so each check first works out how often.
    """

    def __init__(self, log: ParsedLog) -> None:
        limit, self._split = min(2**64 * _SAMPLE_ROWS // len(log), 2**64 - 1), log.split
        self._hashes, self._counts = np.zeros(0, np.uint64), np.zeros((0, len(SPLITS)))
        found = log.each("looking for copies", partial(_sample, np.uint64(limit)))
        while some := list(islice(found, _SHARDS_AT_ONCE)):
            hashes, parts = map(np.concatenate, zip(*some, strict=True))
            self._add(hashes, np.eye(len(SPLITS))[parts])
        self._trained = self._counts[:, 0]
        fields = sorted(map(name_of, log.hashed))
        trained = self._hashes[self._trained > 0]
        self._sample = RowSample.of(trained, limit, log.rows["train"], fields)

    def _add(self, hashes: np.ndarray, counts: np.ndarray) -> None:
        self._hashes, places = np.unique(np.append(self._hashes, hashes), return_inverse=True)
        columns = np.concatenate([self._counts, counts]).T
        self._counts = np.stack([np.bincount(places, column) for column in columns], axis=1)

    def sample(self, previous: Encoder | None) -> RowSample:
        earlier = self._comparable(previous)
        return self._sample.joined_with(earlier) if earlier else self._sample

    def of_copies(self) -> list[str]:
        """Warnings about held-out rows that this run trains on."""
        by_chance = _share(self._trained, self._trained > 1)
        repeated = self._looks_repeated()
        found = []
        for part, held in zip(SPLITS[1:], self._counts.T[1:], strict=True):
            share = _share(held, self._trained > 0)
            if is_above_chance(share, 0 if repeated else 1.5 * by_chance, held.sum()):
                found.append(f"{share:.0%} of the {part} rows")
        if not found:
            return []
        return [
            f"{' and '.join(found)} are copies of training rows, more than chance explains, so "
            "the metrics will look too good. Remove the duplicate rows or files."
        ]

    def _looks_repeated(self) -> bool:
        """Whether rows come twice or three times more often than independent draws allow.

        However common each row is, the numbers n[k] of rows that are drawn k times obey
        n[k + 1] >= n[k]^2 / n[k - 1] * k / (k + 1), by the Cauchy-Schwarz inequality.
        """
        n = np.bincount(self._counts.sum(axis=1).astype(np.int64).clip(max=5), minlength=6)
        at_most = n + 2 * np.sqrt(n) + 2
        return any(n[k] ** 2 / at_most[k - 1] * k / (k + 1) > 2 * at_most[k + 1] for k in (2, 3))

    def share_trained_on(self, previous: Encoder) -> float | None:
        """Of the held-out rows, those that the runs behind `previous` trained on.

        0 unless that beats chance, and None if their rows can't be compared with these.
        """
        if (earlier := self._comparable(previous)) is None:
            return None
        judged = self._hashes <= np.uint64(earlier.limit)
        held = self._counts[:, 1:].sum(axis=1) * judged
        share = _share(held, np.isin(self._hashes, earlier.hashes))
        times_as_many = max(1.0, earlier.rows / self._sample.rows)
        by_chance = 1 - (1 - _share(held, self._trained > 0)) ** times_as_many
        return share * is_above_chance(share, by_chance, held.sum())

    def of_warm_start(self, previous: Encoder) -> list[str]:
        """Warnings about held-out rows that the runs behind `previous` trained on."""
        moves = self._split == "random"
        remedy = (
            "A random split moves as the log grows: use data.split=stable, in the first run too."
            if moves
            else "Hold out rows that are newer, or use data.split=stable with one seed in all runs."
        )
        if (share := self.share_trained_on(previous)) is None:
            doubt = "If this log holds rows that the earlier run trained on, some are now held out."
            return [f"{doubt} {remedy}"] * moves
        return [
            f"The earlier run trained on {share:.0%} of the rows that are now held out, so the "
            f"metrics will look too good. {remedy}"
        ] * (share > 0)

    def _comparable(self, previous: Encoder | None) -> RowSample | None:
        earlier = previous.trained_on.sample if previous and previous.trained_on else None
        return earlier if earlier and earlier.fields == self._sample.fields else None


def _sample(limit: np.uint64, rows: ShardRows, _: None) -> tuple[np.ndarray, np.ndarray]:
    hashes = rows.shard.hashes(ROW_HASHES)
    return hashes[hashes <= limit], rows.parts[hashes <= limit]


def _share(counts: np.ndarray, chosen: np.ndarray) -> float:
    return float(counts[chosen].sum() / max(counts.sum(), 1))
