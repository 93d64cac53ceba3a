"""Where an earlier run's ids go in a new run's tables, if either run's tables grow."""

import numpy as np

from recsys.data.encoder.key_index import KeyIndex, keys_of
from recsys.data.encoder.vocabulary import Carried, Vocabulary
from recsys.growing.growth import MOST_COUNTED, STEP_BITS, Growth


def entries_of(vocabulary: Vocabulary) -> np.ndarray:
    """As a map would hold them for the rows after row 0."""
    uses = np.minimum(vocabulary.counts, MOST_COUNTED) << STEP_BITS
    return np.stack([keys_of(vocabulary.ids), uses], axis=1)


def into_growing(old: np.ndarray, growth: Growth) -> Carried:
    """Where a partition is too small, those stay that it would evict last."""
    new_rows = np.append(0, np.full(len(old), -1))
    taken = np.flatnonzero(old[:, 0])
    partitions = growth.partition_of(old[taken, 0])
    for partition in range(growth.partitions):
        rows, its = growth.rows_of(partition), taken[partitions == partition]
        counts, steps = np.divmod(old[its, 1], 1 << STEP_BITS)
        order = np.lexsort((steps, counts) if growth.evict == "lfu" else (counts, steps))
        kept = np.sort(its[order[-len(rows) :]])
        new_rows[1 + kept] = rows.start + np.arange(len(kept))
    count = int(np.count_nonzero(new_rows > 0))
    return Carried(count, 0, len(taken) - count, new_rows)


def into_fixed(old: np.ndarray, vocabulary: Vocabulary) -> Carried:
    """Where a growing table's rows go in a fixed vocabulary."""
    old_rows = KeyIndex.of(old[:, 0]).rows_of(keys_of(vocabulary.ids))
    new_rows, kept = np.append(0, np.full(len(old), -1)), np.flatnonzero(old_rows)
    new_rows[old_rows[kept]] = 1 + kept
    dropped = int(np.count_nonzero(old[:, 0])) - len(kept)
    return Carried(len(kept), len(vocabulary) - len(kept), dropped, new_rows)
