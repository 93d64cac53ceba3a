"""Small steps between Arrow and NumPy, and lists that are held as lengths."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def flags(array: pa.Array) -> np.ndarray:
    """A boolean Arrow array in NumPy, with null as False."""
    return (pc.fill_null(array, False) if array.null_count else array).to_numpy(
        zero_copy_only=False
    )


def floats(array: pa.Array) -> np.ndarray:
    """Numbers in NumPy, with NaN where missing."""
    return array.to_numpy(zero_copy_only=False)


def list_lengths(cells: pa.Array) -> np.ndarray:
    """The length of each list, 0 where it is null."""
    return pc.fill_null(pc.list_value_length(cells), 0).to_numpy().astype(np.int64)


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Where each list of these lengths starts, and where the last ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The positions `start` to `start + length` of every range, one range after another."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def whole(column: pa.ChunkedArray) -> pa.Array:
    """As one array, with no copy of a column that is one already."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def runs_backwards(times: np.ndarray, users: np.ndarray | None = None) -> bool:
    """Whether these rows are the newest first: each user's, or else all."""
    steps = np.sign(np.diff(times))
    if users is not None and (own := steps[users[1:] == users[:-1]]).any():
        steps = own
    return bool((steps < 0).sum() >= max(2, 20 * (steps > 0).sum()))
