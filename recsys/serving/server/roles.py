"""The two parts that an export can play, and what each asks of it."""

from collections.abc import Callable
from pathlib import Path

from recsys.errors import UserError
from recsys.serving.served import Served
from recsys.serving.server.options import ServerOptions
from recsys.storage import place_of


def openers(options: ServerOptions) -> dict[str, tuple[Path, Callable[[Path, bool], Served]]]:
    """For `model`, and `ranker` if there is one: its folder, and how to open it or its copy."""

    def model(folder: Path, verify_all: bool) -> Served:
        served = Served.open(folder, options.model_class, verify_all=verify_all)
        if options.ranker and not served.retrieves:
            raise UserError(f"--ranker needs candidates, and {folder} is not a retrieval model.")
        return served

    def ranker(folder: Path, verify_all: bool) -> Served:
        served = Served.open(folder, options.ranker_class, verify_all=verify_all)
        if served.retrieves:
            raise UserError(f"--ranker {folder}: it is a retrieval model, and not a ranking one.")
        if "item" not in served.encoder.transforms.schema.roles:
            raise UserError(f"--ranker {folder}: it has no items. Train it with data.item set.")
        return served

    if options.ranker is None:
        return {"model": (place_of(options.export), model)}
    return {
        "model": (place_of(options.export), model),
        "ranker": (place_of(options.ranker), ranker),
    }
