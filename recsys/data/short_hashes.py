"""XXH3-64 of many strings of 4 to 16 bytes at once, which most ids are.

The library takes one Python object at a time, which adds 6 to 15% to preparation's CPU time. This
follows its `XXH3_len_4to8_64b` and `XXH3_len_9to16_64b` with seed 0; a test holds the two equal.
"""

import numpy as np

# Bytes 8 to 56 of the default secret.
_SECRET = np.frombuffer(
    bytes.fromhex(
        "7c01812cf721ad1c ded46de9839097db 7240a4a4b7b3671f"
        "cb79e64eccc0e578 825ad07dccff7221 b8084674f743248e"
    ),
    "<u8",
)
_LOW = 2**32 - 1


def of_4_to_8(content: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Hash strings of 4 to 8 bytes, given by their `starts` and `lengths` in `content`."""
    first, last = _ends(content, starts, lengths, 4)
    x = (first << 32 | last) ^ (_SECRET[0] ^ _SECRET[1])
    x ^= (x << 49 | x >> 15) ^ (x << 24 | x >> 40)
    x *= 0x9FB21C651E98DF25
    x ^= (x >> 35) + lengths.astype(np.uint64)
    x *= 0x9FB21C651E98DF25
    return x ^ x >> 28


def of_9_to_16(content: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Hash strings of 9 to 16 bytes, given by their `starts` and `lengths` in `content`."""
    first, last = _ends(content, starts, lengths, 8)
    first ^= _SECRET[2] ^ _SECRET[3]
    last ^= _SECRET[4] ^ _SECRET[5]
    x = lengths.astype(np.uint64) + first.byteswap() + last
    x += first * last ^ _high_half_of_product(first, last)
    x ^= x >> 37
    x *= 0x165667919E3779F9
    return x ^ x >> 32


def _ends(
    content: np.ndarray, starts: np.ndarray, lengths: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each string's first and last `size` bytes, as uint64."""
    words = np.ndarray(len(content) - size + 1, f"<u{size}", content.data, strides=(1,))
    first, last = words[starts], words[starts + (lengths - size)]
    return first.astype(np.uint64, copy=False), last.astype(np.uint64, copy=False)


def _high_half_of_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    a_high, a_low, b_high, b_low = a >> 32, a & _LOW, b >> 32, b & _LOW
    mixed = a_high * b_low
    carried = (a_low * b_low >> 32) + (mixed & _LOW) + a_low * b_high
    return a_high * b_high + (mixed >> 32) + (carried >> 32)
