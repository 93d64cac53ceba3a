"""The OpenAPI description, with the columns of the models in use and examples that work."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel

from recsys.data.encoder.request_fields import Input
from recsys.serving.live import REQUEST_ID
from recsys.serving.server.answers import RecommendBody, RowsBody, ScoreBody
from recsys.serving.server.protocol import FORMS, MODEL, VERSION, InferBody
from recsys.serving.server.service import LoadedModels

_ID = {"type": ["string", "integer"]}
_NUMBERS = {"type": ["array", "string", "null"], "items": {"type": "number"}}
_KINDS: dict[str, tuple[dict[str, Any], Any]] = {
    "id": ({"type": ["string", "integer", "null"]}, "1"),
    "list": ({"type": ["array", "string", "null"], "items": _ID}, ["1"]),
    "text": ({"type": ["string", "null"]}, "a b"),
    "weights": (_NUMBERS, [1]),
    "number": ({"type": ["number", "string", "null"]}, 1),
    "label": ({"type": ["number", "string", "boolean", "null"]}, 1),
    "vector": (_NUMBERS, []),
    "time": ({"type": ["string", "number", "null"]}, "2025-01-31 12:00:00"),
    "times": ({"type": ["array", "string", "null"], "items": {"type": ["string", "number"]}}, []),
}
"""The JSON schema of each kind of column, and an example."""
_ERROR = {
    "description": "What is wrong, and with which field.",
    "content": {"application/json": {"schema": {"properties": {"error": {"type": "string"}}}}},
}


def describe_api(app: FastAPI, loaded: LoadedModels) -> dict[str, Any]:
    """Build the OpenAPI description, adding the bodies, which the routes read without FastAPI."""
    api = get_openapi(title=app.title, version=app.version, routes=app.routes)
    paths, schemas = api["paths"], api["components"]["schemas"]

    def takes(path: str, form: type[BaseModel], example: Any, **fields: Any) -> None:
        schema = form.model_json_schema(ref_template="#/components/schemas/{model}")
        schemas.update(schema.pop("$defs", {}))
        for name, changes in fields.items():
            kept = {k: v for k, v in schema["properties"][name].items() if k != "anyOf" and v}
            schema["properties"][name] = kept | changes
        content = {"application/json": {"schema": schema, "example": example}}
        paths[path]["post"]["requestBody"] = {"required": True, "content": content}
        paths[path]["post"]["responses"]["4XX"] = _ERROR

    inputs = loaded.scorer.inputs
    columns, row = _columns(inputs), _example(inputs)
    rows = {"items": columns, "maxItems": loaded.options.max_rows}
    takes("/score", ScoreBody, {"rows": [row]}, context=columns, rows=rows)
    if loaded.model.retrieves:
        context, most = _context_of(loaded), loaded.options.max_top_k
        example = {"context": _example(context), "top_k": min(10, most)}
        fields = {"context": _columns(context), "top_k": {"maximum": most}}
        fields["contexts"] = {"type": "array", "items": fields["context"]}
        takes("/recommend", RecommendBody, example, **fields, **_rules(loaded))
    else:
        del paths["/recommend"]
    for path, posted in _posted(loaded).items() if loaded.options.events else ():
        takes(path, RowsBody, {"rows": [_example(posted)]}, rows=rows | {"items": _columns(posted)})
    tensors = [
        {
            "name": name,
            "shape": [1, width] if (width := inputs[name].width) else [1],
            "datatype": FORMS[inputs[name].kind][0],
            "data": value if isinstance(value, list) else [value],
        }
        for name, value in row.items()
    ]
    for path in list(paths):
        if path.endswith("/infer"):
            takes(path, InferBody, {"inputs": tensors})
        paths[path.format(name=MODEL, version=VERSION)] = paths.pop(path)
    if loaded.options.token:
        api["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        api["security"] = [{"token": []}]
    return api


def _columns(inputs: Mapping[str, Input]) -> dict[str, Any]:
    properties = {
        name: _KINDS[it.kind][0] | {"description": it.kind + ", optional" * (not it.required)}
        for name, it in inputs.items()
    }
    return {"type": "object", "properties": properties}


def _example(inputs: Mapping[str, Input]) -> dict[str, Any]:
    return {
        name: [0] * it.width or _KINDS[it.kind][1] for name, it in inputs.items() if it.required
    }


def _rules(loaded: LoadedModels) -> dict[str, Any]:
    """The fields of `/recommend` that choose and order the items."""
    ids, one = {"type": "array", "items": _ID}, {"type": ["string", "number", "boolean"]}
    bounds = {"type": "object", "properties": {"min": one, "max": one}}
    condition = {"anyOf": [one, {"type": "array", "items": one}, bounds]}
    columns = [name for it in (loaded.model, loaded.scorer) for name in it.live.items.fields]
    tasks = [it.name for it in loaded.ranker.encoder.features.tasks] if loaded.ranker else []
    return {
        "exclude": ids,
        "only": ids,
        "where": {"type": "object", "properties": dict.fromkeys(columns, condition)},
        "max_age": {"type": ["string", "number"]},
        "blend": {"type": "object", "properties": {it: {"type": "number"} for it in tasks}},
    }


def _posted(loaded: LoadedModels) -> dict[str, dict[str, Input]]:
    """The columns of `/events` and of `/items`."""
    events, items = dict[str, Input](), dict[str, Input]()
    for model in (loaded.model, loaded.scorer):
        schema, inputs = model.encoder.transforms.schema, model.live.parser.inputs
        needed = {*schema.roles.values(), *(it.column for it in schema.labels.values())}
        needed -= {schema.roles["time"]} if schema.reading.format else set()
        item = schema.roles.get("item")
        events |= {it: replace(inputs[it], required=it in needed) for it in model.live.log_columns}
        own = (
            it for it in inputs if it in model.item_columns and schema.joined.get(it, item) == item
        )
        items |= {it: replace(inputs[it], required=it == item) for it in own}
    events.setdefault(REQUEST_ID, Input("id", required=False))
    return {"/events": events, "/items": items}


def _context_of(loaded: LoadedModels) -> dict[str, Input]:
    """It needs the user, and what a ranker needs that is not stored of a user or an item."""
    roles = loaded.model.encoder.transforms.schema.roles
    needed, chosen = {roles["user"]}, loaded.model.item_columns
    if ranker := loaded.ranker:
        fitted = ranker.encoder.transforms
        needed |= _example(ranker.inputs).keys() - fitted.follows.keys()
        chosen = (chosen - ranker.inputs.keys()) | ranker.item_columns
    inputs = loaded.scorer.inputs | loaded.model.inputs
    return {
        name: replace(it, required=name in needed)
        for name, it in inputs.items()
        if name not in chosen
    }
