"""The Open Inference Protocol's messages, with its extension for binary tensors."""

import math
from itertools import chain
from typing import Annotated, Any

import numpy as np
from pydantic import ConfigDict, Field, NonNegativeInt
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.responses import Response

from recsys.data.cells.chunk import MAX_COLUMNS
from recsys.errors import UserError, suggest
from recsys.serving.served import Served
from recsys.serving.server.bodies import StrictBody, checked, limit_context, limit_rows, read_json
from recsys.serving.server.service import LoadedModels

MODEL, VERSION, OUTPUT = "recsys", "1", "score"
JSON_LENGTH = "Inference-Header-Content-Length"
FORMS = {
    "id": ("BYTES", [-1]),
    "list": ("BYTES", [-1, -1]),
    "text": ("BYTES", [-1]),
    "weights": ("FP64", [-1, -1]),
    "number": ("FP64", [-1]),
    "vector": ("FP64", [-1, -1]),
    "time": ("BYTES", [-1]),
    "times": ("BYTES", [-1, -1]),
}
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


class WantedOutput(StrictBody):
    """An output that a request asks for."""

    name: str
    parameters: dict[str, Any] | None = None


class InferBody(StrictBody):
    """An inference request."""

    model_config = ConfigDict(protected_namespaces=())

    id: str | None = None
    model_name: str | None = Field(None, description="KServe's client repeats the path's.")
    model_version: str | None = None
    parameters: dict[str, Any] | None = None
    inputs: list[InputTensor] = Field(min_length=1, max_length=MAX_COLUMNS, fail_fast=True)
    outputs: Annotated[list[WantedOutput], Field(max_length=16, fail_fast=True)] | None = None


def require_model(name: str, version: str = VERSION) -> None:
    """Answer 404 for any model or version but the one that is served."""
    if name != MODEL:
        raise HTTPException(404, f"There is no model {name!r}: the only one is {MODEL!r}.")
    if version != VERSION:
        raise HTTPException(404, f"There is no version {version!r}: the only one is {VERSION!r}.")


def model_metadata(served: Served) -> dict[str, Any]:
    """Describe the model's input and output tensors."""
    tasks = len(served.score_columns)
    forms = {name: FORMS[column.kind] for name, column in served.inputs.items()}
    return {
        "name": MODEL,
        "versions": [VERSION],
        "platform": "recsys",
        "inputs": [{"name": n, "datatype": form[0], "shape": form[1]} for n, form in forms.items()],
        "outputs": [{"name": OUTPUT, "datatype": "FP64", "shape": [-1] + [tasks] * (tasks > 1)}],
    }


def infer(json_length: str | None, loaded: LoadedModels, body: bytes) -> Response:
    """Answer an inference request, whose JSON may be followed by binary tensors."""
    end = len(body) if json_length is None else _json_end(json_length, body)
    asked = checked(InferBody, read_json(body[:end]))
    require_model(asked.model_name or MODEL, asked.model_version or VERSION)
    as_bytes = _wants_bytes(asked)
    scores, unknown = loaded.score(*_columns(asked.inputs, memoryview(body)[end:], loaded))
    raw = scores.astype("<f8").tobytes()
    output: dict[str, Any] = {"name": OUTPUT, "datatype": "FP64", "shape": scores.shape}
    if as_bytes:
        output["parameters"] = {"binary_data_size": len(raw)}
    else:
        output["data"] = scores.ravel().tolist()
    head = to_json(
        {
            "model_name": MODEL,
            "model_version": VERSION,
            **({} if asked.id is None else {"id": asked.id}),
            # A parameter's value cannot be an object.
            "parameters": {f"unknown.{feature}": ids for feature, ids in unknown.items()},
            "outputs": [output],
        }
    )
    if as_bytes:
        return Response(head + raw, 200, {JSON_LENGTH: str(len(head))}, "application/octet-stream")
    return Response(head, media_type="application/json")


def _json_end(header: str, body: bytes) -> int:
    if not (header.isdecimal() and len(header) < 20 and int(header) <= len(body)):
        raise UserError(f"{JSON_LENGTH}: {header!r} is not from 0 to the body's {len(body):,}.")
    return int(header)


def _wants_bytes(asked: InferBody) -> bool:
    as_bytes = (asked.parameters or {}).get("binary_data_output", False)
    for output in asked.outputs or ():
        parameters = output.parameters or {}
        if output.name != OUTPUT:
            raise UserError(f"outputs: there is no {output.name!r}; the only one is {OUTPUT!r}.")
        if others := sorted(parameters.keys() - {"binary_data"}):
            raise UserError(f"outputs: the parameter {others[0]!r} is not supported.")
        as_bytes = parameters.get("binary_data", as_bytes)
    if not isinstance(as_bytes, bool):
        raise UserError("parameters: binary_data and binary_data_output must be true or false.")
    return as_bytes


def _columns(
    inputs: list[InputTensor], binary: memoryview, loaded: LoadedModels
) -> tuple[dict[str, list[Any]], dict[str, Any]]:
    """The rows by column, and the values that all rows share."""
    leader = next((tensor for tensor in inputs if tensor.rows != 1), inputs[0])
    limit_rows(f"input {leader.name!r}", leader.rows, len(inputs), loaded.options)
    loaded.scorer.require_known([dict.fromkeys(it.name for it in inputs)], "inputs")
    columns: dict[str, list[Any]] = {}
    context: dict[str, Any] = {}
    for tensor in inputs:
        name = tensor.name
        if name in columns or name in context:
            raise UserError(f"input {name!r}: it is given twice.")
        if tensor.rows not in (1, leader.rows):
            others = f"{leader.name!r} has {leader.rows:,}"
            raise UserError(f"input {name!r}: it has {tensor.rows:,} rows, and {others}.")
        cells, binary = tensor.take(binary)
        if tensor.rows == leader.rows:
            columns[name] = cells
        else:
            context[name] = cells[0]
    if binary:
        raise UserError(f"body: its last {len(binary):,} bytes belong to no binary_data_size.")
    limit_context("inputs", context, leader.rows, loaded.options)
    return columns, context
