"""From the `data` settings to a prepared data set."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from recsys import data, distributed
from recsys.app.stored import as_begun, cached_dataset, stored_data
from recsys.checkpoint.events import EVENTS, with_events
from recsys.checkpoint.identity import require_same
from recsys.checkpoint.manifest import Checkpoint
from recsys.checkpoint.store import best_checkpoint
from recsys.config import Config, ConfigFiles, DescribedData, compose
from recsys.data.encoder.encoder import Encoder
from recsys.data.preparation.entry_points import (
    one_message,
    parentage,
    prepare_again,
    prepare_pinned,
)
from recsys.data.preparation.origin import Origin
from recsys.data.preparation.pinning import IdColumn
from recsys.data.preparation.pipeline import HeldOutRowsRefitted
from recsys.distributed import say
from recsys.embedding import Pretrained
from recsys.embedding.init.vector_files import VectorFile
from recsys.errors import SettingError, UserError, blame
from recsys.models.layers.tables import LINEAR_SUFFIX
from recsys.runs.run_dir import final_checkpoint


def prepare(overrides: Sequence[str] = (), *, config_dir: ConfigFiles = None) -> Path:
    """Read and encode the data ahead of training, and return the folder that holds the result."""
    config = compose(overrides, config_dir)
    distributed.start("cpu")
    config = as_begun(config)
    folder = prepared_folder(config)
    say(data.Dataset(folder).describe())
    say(f"Prepared in {folder}")
    return folder


def prepared_folder(config: Config) -> Path:
    """Prepare on rank 0, unless the cache has the result. All ranks must call."""
    with distributed.activity("preparing the data"):
        folder = distributed.on_rank_zero(lambda: _prepare_here(config))
    distributed.together(lambda: _require_visible(folder))
    return folder


def _prepare_here(config: Config) -> Path:
    settings = config.data
    if isinstance(settings, DescribedData):
        raise UserError(
            "data=described has sizes but no rows, which is enough for `recsys plan` only. "
            "To train, choose a data set, such as data=file data.path=FILE data.label=COLUMN."
        )
    if (run := config.run_dir) and (begun := stored_data(run)):
        encoder, then = begun
        with blame("data"), one_message():
            origin = Origin.of(settings)
        require_same(run, then, origin.identity | parent_now(config, then))
        with suppress(UserError):
            if folder := cached_dataset(run):
                return folder
        with blame("data"):
            return prepare_again(origin, then, encoder, config.prepare)
    vectors = partial(_vectors_by_id, config)

    def after(start: Checkpoint | None) -> Path:
        previous, drop_after = encoder_of(start) if start else None, config.drop_ids_after
        with blame("data"):
            return prepare_pinned(settings, previous, drop_after, vectors, where=config.prepare)

    *refitted, measured = starting_points(config.init_from) if config.init_from else [None]
    for start in refitted:
        with suppress(HeldOutRowsRefitted):
            return after(start)
    return after(measured)


def parent_now(config: Config, then: Mapping[str, str]) -> dict[str, str]:
    """A run that has a checkpoint needs its parent no more. But it can't be given another."""
    before = then.get("init_from")
    if config.init_from is None:
        return {"init_from": before} if before else {}
    try:
        now = parentage(encoder_of(starting_point(config, then)), config.drop_ids_after)
        # A parent that is a stream may have gone on since.
        is_same = re.sub(r"@\d+", "", now) == re.sub(r"@\d+", "", before or "")
        return {"init_from": before if before and is_same else now}
    except UserError:
        same = before and before.endswith(f"drop_after={config.drop_ids_after}")
        given = f"{config.init_from}, drop_after={config.drop_ids_after}"
        return {"init_from": before if before and same else given}


def encoder_of(start: Checkpoint) -> Encoder:
    """The encoder that is stored with a checkpoint, with a stream's events up to that step."""
    encoder = with_events(Encoder.load(start.encoder_folder), start)
    step = f"@{start.step}" * (EVENTS in start.values)  # Each step's events give other data.
    return replace(encoder, fingerprint=encoder.fingerprint + step)


def _vectors_by_id(config: Config, table: str) -> list[IdColumn]:
    columns = []
    for name in (table, table + LINEAR_SUFFIX):
        with suppress(UserError):  # Planning reports it, if the model has such a table.
            init = config.tables[name].init
            if isinstance(init, Pretrained) and init.id_column is not None:
                path = VectorFile(init.path, init.key, init.id_column).path
                columns.append(IdColumn(path, init.id_column))
    return columns


def starting_points(init_from: Path) -> list[Checkpoint]:
    """A run's refitted checkpoint, if it has one, and its measured one."""
    try:
        final, best = final_checkpoint(init_from), best_checkpoint(init_from)
    except UserError as error:
        raise SettingError("init_from", str(init_from), str(error)) from None
    return [best] if final.folder == best.folder else [final, best]


def starting_point(config: Config, identity: Mapping[str, str]) -> Checkpoint:
    """That of `init_from` which the data of this `identity` was prepared for, or else the first."""
    assert config.init_from is not None
    first, *others = starting_points(config.init_from)
    prepared_for = identity.get("init_from")
    chosen = (
        it for it in others if parentage(encoder_of(it), config.drop_ids_after) == prepared_for
    )
    return next(chosen, first)


def run_of(start: Checkpoint) -> Path:
    """The run in whose folder a checkpoint lies, or in whose refit."""
    run = start.folder.resolve().parents[1]
    return run.parent if "refit.of" in start.identity else run


def _require_visible(folder: Path) -> None:
    if not folder.is_dir():
        raise UserError(
            f"Rank {distributed.rank()} cannot see the prepared data in {folder}. "
            "Set RECSYS_CACHE_DIR to an address in an object store, or a folder that all share."
        )
