"""What scoring and continuing need from a run's folder beside its weights."""

import contextlib
import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from recsys import distributed
from recsys.checkpoint.identity import of_data
from recsys.checkpoint.store import CheckpointStore, best_checkpoint
from recsys.config import Config
from recsys.config.instantiate import Builder
from recsys.config.library import Library
from recsys.config.schema import Settings
from recsys.config.signatures import NO_DEFAULT, keys_of
from recsys.config.stored import FORMAT
from recsys.config.tree import escape, find, unescape
from recsys.data import Dataset, DataSettings
from recsys.data.cache import cache_dir, is_whole, note_use
from recsys.data.encoder.encoder import Encoder
from recsys.data.frames import kept_frame
from recsys.data.preparation.entry_points import one_message, prepare_again
from recsys.data.preparation.origin import Origin
from recsys.data.stream.stream import Stream
from recsys.embedding import Placement
from recsys.errors import UserError, blame
from recsys.runs.data_note import DataNote
from recsys.storage import Address, resolve_path
from recsys.training.settings import TrainerSettings


class StoredConfig:
    """A run's `config.yaml`, which may come from anywhere.

    It imports nothing from outside the package and fills in no `${...}`.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._builder = Builder(Library(), trust_code=False)
        try:
            self._tree = yaml.safe_load(path.read_text(encoding="utf-8"))
            if not isinstance(self._tree, dict) or "format" not in self._tree:
                raise UserError("it is not the config of a run.")
            self._tree = FORMAT.current(self._tree, path)
            if not isinstance(self._tree.get("tables"), dict):
                raise UserError("it has no `tables`.")
        except (OSError, ValueError, yaml.YAMLError) as error:
            raise UserError(f"{path} cannot be read: {error}") from None
        data = find(self._tree, ("data", "path"))
        if isinstance(data, str) and (own := kept_frame(data, path.parent)):
            self._tree["data"]["path"] = escape(str(own))

    def setting(self, key: str) -> Any:
        spec = keys_of(Settings)[key]
        if key not in self._tree and spec.default is not NO_DEFAULT:
            return spec.default
        return self._build(spec.hint, self._tree.get(key), key)

    def of_trainer(self, key: str) -> Any:
        hint = keys_of(TrainerSettings)[key].hint | None
        return self._build(hint, (self._tree.get("trainer") or {}).get(key), f"trainer.{key}")

    def placement(self, table: str) -> Placement:
        """Where a table's weights lay, without what concerned its optimizer's state."""
        values = self._tree | self._tree["tables"].get(table, {})
        kept = {**(values.get("placement") or {}), "states": {}}
        return self._build(Placement, kept, f"tables.{table}.placement").of_weights_alone()

    def _build(self, hint: Any, value: Any, key: str) -> Any:
        try:
            return self._builder.build(hint, unescape(value), key).value
        except UserError as error:
            raise UserError(f"{self._path}: {error}") from None


def dataset_of(run: Path) -> Dataset | Stream:
    """The data that `run` trained on, prepared again if need be. All ranks must call."""
    if settings := distributed.on_rank_zero(lambda: _stream_settings(run)):
        return Stream(settings, Encoder.load(best_checkpoint(run).encoder_folder), {})
    return Dataset(distributed.on_rank_zero(lambda: _find_dataset(run)))


def placements_of(run: Path, tables: Iterable[str]) -> dict[str, Placement]:
    """Where each table's weights lay. A checkpoint that was taken out of its run has no say."""
    if not (run / "config.yaml").exists():
        return dict.fromkeys(tables, Placement())
    stored = StoredConfig(run / "config.yaml")
    return {name: stored.placement(name) for name in tables}


def as_begun(config: Config) -> Config:
    """With the choices of a run that has begun, where `config` leaves them to a default.

    All ranks must call.
    """
    run, data, stored = config.run_dir, config.data, dict(config.stored)
    newest = distributed.on_rank_zero(lambda: run and CheckpointStore(run).newest())
    if not (run and newest and isinstance(data, DataSettings)):
        return config
    halved = any(it for key, it in newest.identity.items() if key.endswith(".optimizer.half_life"))
    is_default = "optimizer.half_life" not in config.varied.run.users_keys
    if getattr(config.optimizer, "half_life", None) and is_default and not halved:
        config = replace(config.varied([], ["optimizer.half_life=null"]), run_dir=run)
        stored = dict(config.stored)
    # A split that the new settings rule out is reported with the other differences.
    with contextlib.suppress(UserError, KeyError):
        split = json.loads(newest.identity["data.split"])
        if data.split == "auto" and data.chosen_split != split:
            data, stored["data"] = replace(data, split=split), stored["data"] | {"split": split}
    if data.adds_counters and "data.counters" not in newest.identity:
        data, stored["data"] = replace(data, counters="none"), stored["data"] | {"counters": "none"}
    trainer = config.trainer
    if trainer.restart_tables is None:
        trainer = replace(trainer, restart_tables="trainer.restart_tables" in newest.identity)

    def kept() -> dict[str, Any]:
        old, found = StoredConfig(run / "config.yaml"), {}
        if trainer.refit is None:
            found["refit"] = old.of_trainer("refit")
        is_typed = "trainer.precision" in config.varied.run.users_keys
        if not is_typed and trainer.precision == "auto" and old.of_trainer("precision") == "fp32":
            found["precision"] = "fp32"
        return found

    if (run / "config.yaml").exists():
        trainer = replace(trainer, **(found := distributed.on_rank_zero(kept)))
        stored["trainer"] = stored["trainer"] | found
    return replace(config, data=data, trainer=trainer, stored=stored)


def stored_data(run: Path) -> tuple[Encoder, dict[str, str]] | None:
    """The encoder of a run that has begun, and the identity of its data. One rank calls."""
    store = CheckpointStore(run)
    if checkpoint := store.stored_encoder():
        return Encoder.load(checkpoint.encoder_folder), of_data(checkpoint.identity)
    if checkpoint := store.newest():
        with contextlib.suppress(UserError):
            return Dataset(DataNote.read(run).folder).encoder, of_data(checkpoint.identity)
    return None


def _stream_settings(run: Path) -> DataSettings | None:
    """With `test_path` as it was found from where the run was launched."""
    checkpoint = CheckpointStore(run).newest()
    if checkpoint is None or "data.stream" not in checkpoint.identity:
        return None
    settings = StoredConfig(run / "config.yaml").setting("data").located()
    if settings.test_path is None:
        return settings
    start = DataNote.read(run).working_directory
    if not isinstance(path := resolve_path(settings.test_path), Address):
        path = (start if start.is_dir() else Path()) / path
    return replace(settings, test_path=str(path))


def cached_dataset(run: Path) -> Path | None:
    """The prepared data that `run` last used, if it is still whole."""
    note = DataNote.read(run)
    folders = (note.folder, cache_dir() / "prepared" / note.folder.name)
    whole = (it for it in folders if is_whole(it) and Dataset(it).fingerprint == note.fingerprint)
    return next(whole, None)


def _find_dataset(run: Path) -> Path:
    note = DataNote.read(run)
    note_use(run)
    if folder := cached_dataset(run):
        return folder
    if (begun := stored_data(run)) is None:
        raise UserError(f"{run} has no whole checkpoint to prepare its data again from.")
    encoder, then = begun
    settings = StoredConfig(run / "config.yaml").setting("data")
    problems = []
    # Relative paths start from where the run was launched, unless it has moved with its data.
    for start in filter(Path.is_dir, (note.working_directory, Path.cwd())):
        try:
            with contextlib.chdir(start), blame("data"), one_message():
                origin = Origin.of(settings)
                if origin.matches(then):
                    return prepare_again(origin, then, encoder)
            problems.append("has changed since")
        except UserError as error:
            problems.append(f"can't be read ({error})")
    raise UserError(
        f"The data that {run} trained on {problems[0]}, so its splits cannot be told apart any "
        "more. Name a file to work on instead."
    )
