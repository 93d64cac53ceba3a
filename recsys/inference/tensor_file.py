"""Writing a safetensors file piece by piece. The library needs every tensor in memory at once."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

TensorForms = Mapping[str, tuple[Sequence[int], str]]
"""Each tensor's shape, and its type as safetensors names it."""


def _size_of(dtype: str) -> int:
    return 1 if dtype == "BOOL" else int(dtype.lstrip("BFIU")) // 8


class TensorFile:
    """A file with the given shapes and dtypes, each tensor filled from its first row on."""

    def __init__(self, path: Path, layout: TensorForms) -> None:
        self.path = path
        header, starts, size = {}, {}, 0
        # The format allows no gaps, so the widest types go first to keep all of them aligned.
        for name, (shape, dtype) in sorted(layout.items(), key=lambda item: -_size_of(item[1][1])):
            starts[name], size = size, size + math.prod(shape) * _size_of(dtype)
            header[name] = {
                "dtype": dtype,
                "shape": list(shape),
                "data_offsets": [starts[name], size],
            }
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        path.write_bytes(len(text).to_bytes(8, "little") + text)
        self._next = {name: 8 + len(text) + start for name, start in starts.items()}

    def append(self, name: str, rows: np.ndarray) -> None:
        data = np.ascontiguousarray(rows).reshape(-1).view(np.uint8)
        with self.path.open("r+b") as file:
            file.seek(self._next[name])
            self._next[name] += file.write(data.data)
