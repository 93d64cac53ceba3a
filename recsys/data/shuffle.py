"""Permutations that are computed position by position, so that no index is ever stored."""

import math
from functools import lru_cache

import numpy as np

from recsys.seeding import GAMMA, MIX_1, MIX_2

BLOCK_ROWS = 512
WINDOW_ROWS = 2**22
_ROUNDS = 6


def random_bits(key: int, positions: np.ndarray) -> np.ndarray:
    """`recsys.seeding.random_bits` for NumPy, as uint64."""
    x = positions.astype(np.uint64)
    x *= np.uint64(GAMMA % 2**64)
    x += np.uint64(key % 2**64)
    for shift, factor in ((30, MIX_1), (27, MIX_2)):
        x ^= x >> shift
        x *= np.uint64(factor % 2**64)
    x ^= x >> 31
    return x


def fractions(key: int, count: int, first: int = 0) -> np.ndarray:
    """Uniform in [0, 1)."""
    return (random_bits(key, np.arange(first, first + count)) >> 11) / 2**53


def permute(key: int, positions: np.ndarray, size: int) -> np.ndarray:
    """Where a permutation of `range(size)` sends `positions`.

    A Feistel network over a square just above `size`, applied again to what falls outside
    (Black and Rogaway, 2002).
    """
    side = math.isqrt(max(size - 1, 0)) + 1
    left, right = (half.astype(np.uint32) for half in np.divmod(positions, side))
    for shifts in _round_tables(key, side):
        left += shifts.take(right)
        # Unsigned subtraction wraps around, so this is `left % side` without the division.
        left, right = right, np.minimum(left, left - np.uint32(side))
    result = left.astype(np.int64) * side + right
    if (outside := result >= size).any():
        result[outside] = permute(key, result[outside], size)
    return result


@lru_cache(maxsize=8)
def _round_tables(key: int, side: int) -> np.ndarray:
    bits = random_bits(key, np.arange(_ROUNDS * side))
    return (bits % np.uint64(side)).astype(np.uint32).reshape(_ROUNDS, side)


def shuffled_rows(key: int, start: int, stop: int, rows: int) -> np.ndarray:
    """Positions `start` to `stop` of an epoch's order.

    Up to `WINDOW_ROWS` rows are shuffled fully. Beyond that, blocks from all over the data are
    dealt into windows, each shuffled fully, so that a disk is read in blocks and once an epoch.
    """
    if rows <= WINDOW_ROWS:
        return permute(key, np.arange(start, stop), rows)
    width = -(-rows // -(-rows // WINDOW_ROWS))
    pieces = []
    for first in range(start - start % width, stop, width):
        inside = np.arange(max(start, first), min(stop, first + width)) - first
        window_key = int(random_bits(key, np.array([-1 - first]))[0])
        pieces.append(first + permute(window_key, inside, min(width, rows - first)))
    blocks, within = np.divmod(np.concatenate(pieces), BLOCK_ROWS)
    whole = blocks < rows // BLOCK_ROWS
    blocks[whole] = permute(key, blocks[whole], rows // BLOCK_ROWS)
    return blocks * BLOCK_ROWS + within
