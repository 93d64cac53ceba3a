"""Counter-based randomness: a value depends on a key and a position, never on earlier draws.

That is what keeps initial weights, dropout and rounding the same on any number of ranks. The
generator is SplitMix64 (Steele, Lea and Flood, 2014) read at an arbitrary position.
"""

from __future__ import annotations

import hashlib
import json
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

# SplitMix64's constants as signed integers, since torch has no arithmetic on uint64.
GAMMA = 0x9E3779B97F4A7C15 - 2**64
MIX_1 = 0xBF58476D1CE4E5B9 - 2**64
MIX_2 = 0x94D049BB133111EB - 2**64


def derive_key(*parts: int | str) -> int:
    """A key in [0, 2**63) for one stream, such as `derive_key(seed, "init", table)`."""
    digest = hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def random_bits(key: int, positions: Tensor) -> Tensor:
    """64 random bits (int64) for each int64 position, equal on every device."""
    x = positions * GAMMA + key
    x = (x ^ _shift_right(x, 30)) * MIX_1
    x = (x ^ _shift_right(x, 27)) * MIX_2
    return x ^ _shift_right(x, 31)


def uniform(key: int, positions: Tensor) -> Tensor:
    """A float32 in the open interval (0, 1) for each int64 position."""
    return (_shift_right(random_bits(key, positions), 41).float() + 0.5) * 2.0**-23


def _shift_right(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & ((1 << (64 - bits)) - 1)
