"""An export's safetensors file: written a few rows at a time, and read through a mapping.

The library needs every tensor in memory to write one. Its own mapping is private, which the kernel
refuses for a file larger than memory, and it doesn't say where a tensor lies.
"""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from recsys.data.encoder.mapped_files import MappedFiles
from recsys.errors import UserError
from recsys.serving.deltas import Changed, Delta
from recsys.storage import DamagedFileError

Layout = Mapping[str, tuple[Sequence[int], str]]
"""Each tensor's shape, and its type as safetensors names it."""


@dataclass(frozen=True)
class StoredTable:
    """Float weights, or int8 ones that stand for `weight * scale + offset`, row by row."""

    weight: np.ndarray
    scale: np.ndarray | None = None
    offset: np.ndarray | None = None
    before_reading: Callable[[np.ndarray], None] | None = None
    """Hears which rows are about to be read, and raises if they are damaged."""
    newer: Changed | None = None
    """The rows that deltas have replaced."""

    @classmethod
    def quantized(cls, weight: np.ndarray) -> "StoredTable":
        """Each value comes back within 1/510 of its row's range."""
        low, high = weight.min(axis=1, keepdims=True), weight.max(axis=1, keepdims=True)
        scale = (high - low) / 255
        with np.errstate(all="ignore"):
            levels = np.nan_to_num((weight - low) / scale, posinf=0).round().clip(0, 255) - 128
        return cls(levels.astype(np.int8), scale[:, 0], (low + 128 * scale)[:, 0])

    def rows(self, ids: np.ndarray) -> np.ndarray:
        """[ids, width] float32."""
        if self.before_reading is not None:
            self.before_reading(ids)
        rows = self.weight.take(ids, axis=0)
        if self.scale is not None and self.offset is not None:
            return rows * self.scale.take(ids)[:, None] + self.offset.take(ids)[:, None]
        if self.newer is not None:
            places = np.minimum(np.searchsorted(self.newer.rows, ids), len(self.newer.rows) - 1)
            (changed,) = np.nonzero(self.newer.rows[places] == ids)
            rows[changed] = self.newer.values[places[changed]]
        return rows


def table_layout(name: str, shape: Sequence[int], int8: bool) -> Layout:
    """The shape and type of each tensor that a table is stored as."""
    per_row = {f"tables.{name}.{array}": ([shape[0]], "F32") for array in ("scale", "offset")}
    weight = {f"tables.{name}.weight": (shape, "I8" if int8 else "F32")}
    return {**weight, **(per_row if int8 else {})}


class WeightWriter:
    """Writes a file with this layout, each tensor from its first row on."""

    def __init__(self, path: Path, layout: Layout) -> None:
        header, starts, size = {}, {}, 0
        # The format allows no gaps, so the widest types go first to keep all of them aligned.
        for name, (shape, dtype) in sorted(layout.items(), key=lambda item: -_size_of(item[1][1])):
            starts[name], size = size, size + math.prod(shape) * _size_of(dtype)
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [starts[name], size]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        path.write_bytes(len(text).to_bytes(8, "little") + text)
        self._path, self._next = path, {name: 8 + len(text) + at for name, at in starts.items()}

    def append(self, name: str, rows: np.ndarray) -> None:
        with self._path.open("r+b") as file:
            file.seek(self._next[name])
            self._next[name] += file.write(rows.ravel().view(np.uint8).data)


def _size_of(dtype: str) -> int:
    return 1 if dtype == "BOOL" else int(dtype.lstrip("BFIU")) // 8


class WeightFile:
    """An export's tensors and tables. No byte is used before it has been verified."""

    def __init__(self, path: Path, files: MappedFiles) -> None:
        self._path, self._files = path, files
        self.newer = Delta({}, b"")
        """What stands in place of the file's content."""
        content = np.frombuffer(files.bytes_of(path), np.uint8)
        end = 8 + int.from_bytes(self._verified(content[:8]), "little")
        self._header = json.loads(self._verified(content[8:end]).tobytes())
        self._data = content[end:]
        if any(it["data_offsets"][1] > len(self._data) for it in self._header.values()):
            raise DamagedFileError(path, "it is cut short")

    def tensor_bytes(self, name: str, shape: Sequence[int], dtype: str) -> np.ndarray:
        stored = self._bytes(name, shape, dtype)
        return self.newer.dense[name] if self.newer.dense else self._verified(stored)

    def table(self, name: str, shape: Sequence[int], int8: bool) -> StoredTable:
        arrays = {}
        for key, (size, dtype) in table_layout(name, shape, int8).items():
            values = self._bytes(key, size, dtype).view(np.int8 if dtype == "I8" else np.float32)
            arrays[key.rpartition(".")[2]] = values.reshape(size)
        lazily = None if self._files.is_verified else partial(self._verify, arrays.values())
        return StoredTable(**arrays, before_reading=lazily, newer=self.newer.tables.get(name))

    def table_bytes(self, name: str) -> int:
        """The size of a table's weights, without their scales and offsets."""
        return len(range(*self._header[f"tables.{name}.weight"]["data_offsets"]))

    def require_nothing_but(self, names: Sequence[str]) -> None:
        if left := ", ".join(sorted(self._header.keys() - set(names))):
            raise UserError(f"{self._path} doesn't fit its model, which has no {left}.")

    def _bytes(self, name: str, shape: Sequence[int], dtype: str) -> np.ndarray:
        """Not yet verified. The tensor must have this shape and type."""
        tensor = self._header.get(name)
        if tensor is None or (tensor["shape"], tensor["dtype"]) != (list(shape), dtype):
            found = "nothing" if tensor is None else f"{tensor['dtype']} {tensor['shape']}"
            raise UserError(
                f"{self._path} doesn't fit its model: {name} should be {dtype} {list(shape)}, "
                f"and the file has {found}."
            )
        return self._data[slice(*tensor["data_offsets"])]

    def _verified(self, content: np.ndarray) -> np.ndarray:
        self._files.verify(content.ctypes.data, len(content))
        return content

    def _verify(self, arrays: Iterable[np.ndarray], rows: np.ndarray) -> None:
        for array in arrays:
            self._files.verify_rows(array, rows)
