"""An export's safetensors file, mapped. No byte of it is used before it has been verified.

The library's own mapping is private, which the kernel refuses for a file larger than memory, and
it doesn't say where a tensor lies.
"""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from recsys.data.encoder.mapped_files import MappedFiles
from recsys.errors import UserError
from recsys.serving.deltas import Delta
from recsys.serving.tables import StoredTable
from recsys.storage import DamagedFileError

_NUMPY_TYPES = {"F32": np.float32, "I8": np.int8}


def table_layout(name: str, shape: Sequence[int], int8: bool) -> dict[str, tuple[list[int], str]]:
    """The shape and type of each tensor that a table is stored as."""
    per_row = {f"tables.{name}.{part}": ([shape[0]], "F32") for part in ("scale", "offset")}
    weight = {f"tables.{name}.weight": (list(shape), "I8" if int8 else "F32")}
    return {**weight, **(per_row if int8 else {})}


class WeightFile:
    """The tensors and tables of an export's weights, each checked for its shape and type."""

    def __init__(self, path: Path, files: MappedFiles) -> None:
        self._path, self._files = path, files
        self.newer = Delta({}, b"")
        """What stands in place of the file's content."""
        self._bytes = np.frombuffer(files.bytes_of(path), np.uint8)
        length = int.from_bytes(self._read(0, 8), "little")
        self._header = json.loads(self._read(8, length).tobytes())
        self._spans = {
            name: (8 + length + start, stop - start)
            for name, tensor in self._header.items()
            for start, stop in [tensor["data_offsets"]]
        }
        if max(map(sum, self._spans.values()), default=0) > len(self._bytes):
            raise DamagedFileError(path, "it is cut short")

    def tensor_bytes(self, name: str, shape: Sequence[int], dtype: str) -> np.ndarray:
        self._require(name, shape, dtype)
        return self.newer.dense[name] if self.newer.dense else self._read(*self._spans[name])

    def table(self, name: str, shape: Sequence[int], int8: bool) -> StoredTable:
        layout, parts = table_layout(name, shape, int8), {}
        for key, (size, dtype) in layout.items():
            self._require(key, size, dtype)
            start, length = self._spans[key]
            values = self._bytes[start : start + length].view(_NUMPY_TYPES[dtype])
            parts[key.rpartition(".")[2]] = values.reshape(size)
        lazily = None if self._files.is_verified else partial(self._verify, [*parts.values()])
        return StoredTable(**parts, before_reading=lazily, newer=self.newer.tables.get(name))

    def require_nothing_but(self, names: Sequence[str]) -> None:
        if left := ", ".join(sorted(self._header.keys() - set(names))):
            raise UserError(f"{self._path} doesn't fit its model, which has no {left}.")

    def _require(self, name: str, shape: Sequence[int], dtype: str) -> None:
        tensor = self._header.get(name)
        if tensor is None or (tensor["shape"], tensor["dtype"]) != (list(shape), dtype):
            found = "nothing" if tensor is None else f"{tensor['dtype']} {tensor['shape']}"
            raise UserError(
                f"{self._path} doesn't fit its model: {name} should be {dtype} {list(shape)}, "
                f"and the file has {found}."
            )

    def _read(self, start: int, length: int) -> np.ndarray:
        self._files.verify(self._bytes.ctypes.data + start, length)
        return self._bytes[start : start + length]

    def _verify(self, arrays: Sequence[np.ndarray], rows: np.ndarray) -> None:
        for array in arrays:
            self._files.verify_rows(array, rows)
