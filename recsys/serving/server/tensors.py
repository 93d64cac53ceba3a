"""The Open Inference Protocol's input tensors, as JSON or as bytes, and their cells."""

import math
from itertools import chain
from typing import Annotated, Any

import numpy as np
from pydantic import Field, NonNegativeInt

from recsys.errors import UserError, suggest
from recsys.serving.server.bodies import StrictBody

_NUMBERS = {
    "BOOL": "?",
    **{f"UINT{8 * size}": f"<u{size}" for size in (1, 2, 4, 8)},
    **{f"INT{8 * size}": f"<i{size}" for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": f"<f{size}" for size in (2, 4, 8)},
}
_IN_JSON = {"BYTES": (str,), "BOOL": (bool,), "UINT": (int,), "INT": (int,), "FP": (int, float)}
_LENGTH_BYTES = 4


class InputTensor(StrictBody):
    """A column: [N] or [N, 1], or [N, L] for lists. With N = 1 all rows share it."""

    name: str
    shape: list[Annotated[NonNegativeInt, Field(lt=2**31)]] = Field(max_length=2, fail_fast=True)
    datatype: str
    parameters: dict[str, Any] | None = None
    data: list[Any] | None = None

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def width(self) -> int:
        return self.shape[1] if len(self.shape) == 2 else 1

    def take(self, binary: memoryview) -> tuple[list[Any], memoryview]:
        """A cell for each row, and what is left of the bytes that follow the request's JSON."""
        if self.datatype not in (known := ("BYTES", *_NUMBERS)):
            raise self._bad(f"the datatype is not known. {suggest(self.datatype[:100], known)}")
        size = (self.parameters or {}).get("binary_data_size")
        if (size is None) == (self.data is None):
            raise self._bad("give either data or parameters.binary_data_size.")
        if self.data is not None:
            values = self._from_json(self.data)
        elif type(size) is int and 0 <= size <= len(binary):
            values, binary = self._from_bytes(binary[:size]), binary[size:]
        else:
            raise self._bad(f"binary_data_size must be from 0 to the {len(binary):,} bytes left.")
        if len(values) != self.rows * self.width:
            raise self._bad(f"it has {len(values):,} values, and the shape {self.shape}.")
        if (width := self.width) != 1:
            lists = (values[row * width : (row + 1) * width] for row in range(self.rows))
            values = [[value for value in row if not _is_padding(value)] for row in lists]
        return values, binary

    def _from_json(self, data: list[Any]) -> list[Any]:
        if len(self.shape) == 2 and all(type(r) is list and len(r) == self.width for r in data):
            data = list(chain.from_iterable(data))
        if not set(map(type, data)) <= {type(None), *_IN_JSON[self.datatype.rstrip("0123456789")]}:
            raise self._bad(f"data must be {self.datatype} values, flat or nested as {self.shape}.")
        return data

    def _from_bytes(self, raw: memoryview) -> list[Any]:
        if self.datatype != "BYTES":
            if len(raw) % (dtype := np.dtype(_NUMBERS[self.datatype])).itemsize:
                raise self._bad(f"{len(raw):,} bytes are no whole number of {self.datatype}.")
            return np.frombuffer(raw, dtype).tolist()
        texts: list[str] = []
        end = 0
        while end < len(raw):
            start = end + _LENGTH_BYTES
            end = start + int.from_bytes(raw[end:start], "little")
            if end > len(raw):
                raise self._bad(f"value {len(texts)} is longer than binary_data_size allows.")
            try:
                texts.append(str(raw[start:end], "utf-8"))
            except UnicodeDecodeError:
                raise self._bad(f"value {len(texts)} is not UTF-8.") from None
        return texts

    def _bad(self, problem: str) -> UserError:
        return UserError(f"input {self.name!r}: {problem}")


def _is_padding(value: Any) -> bool:
    return value is None or value == "" or (type(value) is float and math.isnan(value))
