"""Writing a safetensors file piece by piece. The library needs every tensor in memory at once."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

TensorForms = Mapping[str, tuple[Sequence[int], torch.dtype]]

_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class TensorFile:
    """A file with the given shapes and dtypes, each tensor filled from its first row on."""

    def __init__(self, path: Path, layout: TensorForms) -> None:
        self.path = path
        header, starts, size = {}, {}, 0
        # The format allows no gaps, so the widest types go first to keep all of them aligned.
        for name, (shape, dtype) in sorted(layout.items(), key=lambda item: -item[1][1].itemsize):
            starts[name], size = size, size + math.prod(shape) * dtype.itemsize
            header[name] = {
                "dtype": _DTYPES[dtype],
                "shape": list(shape),
                "data_offsets": [starts[name], size],
            }
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        path.write_bytes(len(text).to_bytes(8, "little") + text)
        self._next = {name: 8 + len(text) + start for name, start in starts.items()}

    def append(self, name: str, rows: Tensor) -> None:
        data = rows.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
        with self.path.open("r+b") as file:
            file.seek(self._next[name])
            self._next[name] += file.write(data.data)
