"""An export's safetensors file, mapped. No byte of it is used before it has been verified."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from recsys.errors import UserError
from recsys.storage import Blocks

AT_ONCE = "when it is opened"
_MOST_BYTES_AT_ONCE = 2**30
"""In a larger file, a table's rows are verified when they are first looked up."""
_START = np.zeros(1, np.int64)


class WeightFile:
    def __init__(self, path: Path, sealed: bool, verify_all: bool) -> None:
        self._path = path
        self._blocks = Blocks(path) if sealed else None
        self._spans: dict[str, tuple[int, int]] = {}
        """Each tensor's first byte and length, where it is yet to be verified."""
        self._row_bytes: dict[str, int] = {}
        size = path.stat().st_size
        if self._blocks is None:
            self.verified = "never, as format 1 has no checksums; export the run again to get them"
        elif verify_all or size <= _MOST_BYTES_AT_ONCE:
            self._blocks.verify(_START, size)
            self.verified = AT_ONCE
        else:
            self._spans = self._read_header(self._blocks)
            self.verified = f"{AT_ONCE}, and its tables' rows when they are first looked up"
        with safe_open(path, framework="pt") as file:
            names = file.keys()
            self._tensors = {name: file.get_tensor(name) for name in names}

    def take(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, by_rows: bool = False
    ) -> Tensor:
        """With `by_rows`, the caller undertakes to call `verify_rows` before it reads any."""
        tensor = self._tensors.pop(name, None)
        if tensor is None or (list(tensor.shape), tensor.dtype) != (list(shape), dtype):
            found = "nothing" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"
            raise UserError(
                f"{self._path} doesn't fit its model: {name} should be {dtype} {list(shape)}, "
                f"and the file has {found}."
            )
        if self._blocks and self._spans and tensor.numel():
            start, length = self._spans[name]
            if by_rows:
                self._row_bytes[name] = length // len(tensor)
            else:
                self._blocks.verify(_START + start, length)
        return tensor

    def verify_rows(self, names: Sequence[str], rows: Tensor) -> None:
        if self._blocks and self._spans:
            for name in names:
                width = self._row_bytes[name]
                self._blocks.verify(self._spans[name][0] + rows.long().numpy() * width, width)

    def require_all_taken(self) -> None:
        if left := ", ".join(self._tensors):
            raise UserError(f"{self._path} doesn't fit its model, which has no {left}.")

    def _read_header(self, blocks: Blocks) -> dict[str, tuple[int, int]]:
        """The library doesn't say where a tensor lies."""
        with self._path.open("rb") as file:
            blocks.verify(_START, 8)
            length = int.from_bytes(file.read(8), "little")
            blocks.verify(_START + 8, length)
            offsets = {
                name: it["data_offsets"] for name, it in json.loads(file.read(length)).items()
            }
        return {name: (8 + length + start, stop - start) for name, (start, stop) in offsets.items()}
