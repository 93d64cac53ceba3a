"""From the `data` settings to a prepared data set."""

from collections.abc import Sequence
from pathlib import Path

from recsys import comm, data
from recsys.comm import say
from recsys.config import Config, DescribedData, compose
from recsys.config.building import blame
from recsys.data.encode.encoder import Encoder
from recsys.errors import SettingError, UserError
from recsys.runs.checkpoint.manifest import Checkpoint
from recsys.runs.checkpoint.store import best_checkpoint


def prepare(overrides: Sequence[str] = (), *, config_dir: str | Path | None = None) -> Path:
    """Read and encode the data ahead of training, and return the folder that holds the result."""
    config = compose(overrides, config_dir)
    comm.start("cpu")
    folder = prepared_folder(config)
    say(data.Dataset(folder).describe())
    say(f"Prepared in {folder}")
    return folder


def prepared_folder(config: Config) -> Path:
    """Prepare on rank 0, unless the cache has the result. All ranks must call."""
    folder = comm.on_rank_zero(
        lambda: prepare_here(config.data, config.init_from, config.drop_ids_after)
    )
    comm.together(lambda: _require_visible(folder))
    return folder


def prepare_here(
    settings: data.DataSettings | DescribedData, init_from: Path | None, drop_after: int | None
) -> Path:
    if isinstance(settings, DescribedData):
        raise UserError(
            "data=described has sizes but no rows, which is enough for `recsys plan` only. "
            "To train, choose a data set, such as data=file data.path=FILE data.label=COLUMN."
        )
    previous = Encoder.load(starting_point(init_from).encoder_folder) if init_from else None
    with blame("data"):
        return data.prepare(settings, previous=previous, drop_after=drop_after)


def starting_point(init_from: Path) -> Checkpoint:
    try:
        return best_checkpoint(init_from)
    except UserError as error:
        raise SettingError("init_from", str(init_from), str(error)) from None


def _require_visible(folder: Path) -> None:
    if not folder.is_dir():
        raise UserError(
            f"Rank {comm.rank()} cannot see the prepared data in {folder}. "
            "Set RECSYS_CACHE_DIR to a folder that all machines share."
        )
