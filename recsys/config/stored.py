"""The text of a run's `config.yaml`, and what it means for another run."""

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from recsys import distributed
from recsys.config.tree import Tree, escape, find, merge, nest, unescape
from recsys.data.frames import kept_frame
from recsys.errors import UserError
from recsys.inference.publishing import IN_THE_RUN
from recsys.runs.data_note import DataNote
from recsys.storage import Format, migrations, resolve_path
from recsys.training.tracking import without_secrets

FORMAT = Format(2, migrations.config)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Loaders disagree on what else is a number, and only double quotes hold any character.
        plain = re.fullmatch(r"([^\W\d]|/)[\w./-]*", data)
        return self.represent_scalar("tag:yaml.org,2002:str", data, None if plain else '"')


_Dumper.add_representer(str, _Dumper.represent_str)


def as_yaml(tree: Tree) -> str:
    """Text in which every name and value stays text, for `compose` and for `StoredConfig`."""
    stored = escape(tree)
    if inside := _export_in_the_run(tree):
        stored["export"]["path"] = inside
    return yaml.dump(stored, Dumper=_Dumper, allow_unicode=True, sort_keys=False)


def for_this_run(layer: Tree, folder: Path, run_dir: Any, typed: Collection[str]) -> Tree:
    """A stored config from `folder`, as it holds for the run in `run_dir` with the keys `typed`.

    An export outside the stored run is that run's alone. One inside it goes with the run.
    """
    stored, changes = unescape(layer), dict[tuple[str, str], Any]()
    path, home = find(stored, ("export", "path")), stored.get("run_dir")
    if inside := _export_in_the_run(stored):
        changes["export", "path"] = inside
    elif isinstance(path, str) and home and "export.path" not in typed:
        # A relative export moves with the working directory, and so does the run that it is of.
        if resolve_path(path).is_absolute() and not resolve_path(str(home)).is_absolute():
            with suppress(UserError):
                home = DataNote.read(folder).working_directory / str(home)
        if not run_dir or _whole(run_dir) != _whole(home):
            changes["export", "path"] = None
            distributed.warn(
                f"{path} is the export of {home}. To publish there, add export.path={path}"
            )
    data = find(stored, ("data", "path"))
    if isinstance(data, str) and (own := kept_frame(data, folder)):
        changes["data", "path"] = escape(str(own))
    uri = find(stored, ("tracking", "uri"))
    if isinstance(uri, str) and without_secrets(uri) != uri:
        changes["tracking", "uri"] = escape(without_secrets(uri))
        distributed.warn(
            "The stored tracking.uri loses its user and query. Set MLFLOW_TRACKING_URI."
        )
    for key, value in changes.items():
        layer = merge(layer, nest(key, value))
    return layer


def _export_in_the_run(tree: Tree) -> str | None:
    """`export.path` in terms of `${run_dir}`, if it lies there."""
    path, run = find(tree, ("export", "path")), tree.get("run_dir")
    if isinstance(path, str) and path.startswith(f"{IN_THE_RUN}/"):
        return IN_THE_RUN + escape(path.removeprefix(IN_THE_RUN))
    if isinstance(path, str) and run and _whole(run) in _whole(path).parents:
        return f"{IN_THE_RUN}/{escape(str(_whole(path).relative_to(_whole(run))))}"
    return None


def _whole(path: object) -> Path:
    return resolve_path(str(path)).resolve()
