"""The Open Inference Protocol's messages, with its extension for binary tensors."""

from typing import Annotated, Any

from pydantic import ConfigDict, Field
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.responses import Response

from recsys.data.cells.chunk import MAX_COLUMNS
from recsys.errors import UserError
from recsys.serving.served import Served
from recsys.serving.server.bodies import StrictBody, checked, read_json
from recsys.serving.server.errors import limit_context, limit_rows
from recsys.serving.server.service import LoadedModels
from recsys.serving.server.tensors import InputTensor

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
}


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
