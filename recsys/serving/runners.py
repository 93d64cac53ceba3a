"""What computes an export's scores: its ONNX graph, or else its model in torch."""

from typing import Any

from recsys.errors import UserError
from recsys.serving.export import GRAPH, Export
from recsys.serving.onnx_runner import Feed, Graph, Runner


def open_runner(export: Export, model_class: Any) -> tuple[Runner, list[str], bool, list[str]]:
    """Return an export's runner, its score columns, whether it retrieves, and any notes."""
    if facts := export.manifest.get("graph"):
        return open_graph(export, model_class), facts["score_columns"], facts["retrieves"], []
    why = export.manifest["no_graph"]
    note = f"{export.folder} scores through torch, which is slower and heavier, because {why}."
    try:
        from recsys.serving.eager.model import EagerRunner, model_of
    except ImportError as error:
        raise UserError(f"{note} That needs the full install of recsys ({error}).") from None
    model = model_of(export, model_class)
    retrieves = model.trained_on == "interactions"
    return EagerRunner(model), model.score_columns(), retrieves, [note]


def open_graph(export: Export, model_class: Any) -> Graph:
    """Load an export's newest graph. It needs no class, but one that is given must be right."""
    stored = export.manifest["model"]["model._target_"]
    if model_class is not None and model_class.__name__ != stored.rpartition(".")[2]:
        raise UserError(f"The model's class is {stored!r}, but {model_class.__name__!r} was given.")
    onnx = export.weights.newer.graph or (export.folder / GRAPH).read_bytes()
    return graph_of(export, onnx, export.manifest["graph"])


def graph_of(export: Export, onnx: bytes, facts: dict[str, Any]) -> Graph:
    """Load these ONNX bytes as a graph over an export's tables."""
    int8 = export.manifest["int8"]
    tables = {
        name: export.weights.table(name, shape, name in int8)
        for name, shape in facts["tables"].items()
    }
    return Graph(onnx, [Feed(**feed) for feed in facts["feeds"]], tables)
