"""The two parts that an export can play, and what each asks of it."""

from pathlib import Path

from recsys.errors import UserError
from recsys.serving.served import Served
from recsys.serving.server.options import ServerOptions
from recsys.storage import resolve_path


def folders_of(options: ServerOptions) -> dict[str, Path]:
    """Return the folder of `model`, and of `ranker` if there is one."""
    given = {"model": options.export, "ranker": options.ranker}
    return {role: resolve_path(folder) for role, folder in given.items() if folder}


def open_as(role: str, options: ServerOptions, folder: Path, verify_all: bool) -> Served:
    """Open an export or its copy, and refuse one that doesn't suit its role."""
    cls = options.model_class if role == "model" else options.ranker_class
    served = Served.open(folder, cls, verify_all=verify_all)
    if role == "model" and options.ranker and not served.retrieves:
        raise UserError(f"--ranker needs candidates, and {folder} is not a retrieval model.")
    if role == "ranker" and served.retrieves:
        raise UserError(f"--ranker {folder}: it is a retrieval model, and not a ranking one.")
    if role == "ranker" and "item" not in served.encoder.transforms.schema.roles:
        raise UserError(f"--ranker {folder}: it has no items. Train it with data.item set.")
    return served
