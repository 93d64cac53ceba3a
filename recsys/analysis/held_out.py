"""The labelled rows that a model is measured on: a raw file, or the splits of its run."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from recsys import distributed
from recsys.batch import Batch
from recsys.data import Dataset
from recsys.data.encoder.encoder import Encoded, Encoder
from recsys.data.encoder.rows import Rows
from recsys.data.settings import FROZEN
from recsys.data.stream.stream import Stream
from recsys.errors import UserError
from recsys.growing.tables import with_rows
from recsys.inference.load import BATCH_SIZE, Trained

_USUAL_ROWS = 64
"""Few rows are padded to a multiple of this, since each new shape of a product has a cost."""


@dataclass(frozen=True)
class HeldOut:
    """Labelled rows to measure on: a file, or a split of a run's data."""

    name: str
    split: str
    """`valid` or `test`, which decides what counts as the past."""
    source: Rows | str | Path
    frozen: "HeldOut | None" = None
    """Where counters follow these rows: the same rows, with counters that don't."""
    encoder: Encoder | None = None
    """What reads the file, if not the model's own."""

    @property
    def is_file(self) -> bool:
        return not isinstance(self.source, Rows)

    @property
    def words(self) -> str:
        return f"the {self.name} split" if self.name == self.split else self.name

    def chunks(self, trained: Trained, keep: Sequence[str] = ()) -> Iterator[Encoded]:
        """All of them, on every rank. Only a file has raw columns to `keep`."""
        if not isinstance(self.source, Rows):
            reader = self.encoder or trained.encoder
            return reader.read(self.source, labels=True, keep=keep, draws=trained.encoder)
        return (Encoded(it, pa.table({}), {}) for it in self.source.pieces(16 * BATCH_SIZE))


def held_out(
    trained: Trained, file: str | Path | None, dataset_of: Callable[[Path], Dataset | Stream]
) -> list[HeldOut]:
    """Return the file, or else the held-out splits of the run's data. All ranks must call."""
    if file is not None:
        return [HeldOut(str(file), "test", file)]
    if trained.run is None:
        raise UserError("An export holds no rows to evaluate on. Name a file after it.")
    if trained.encoder.refit_of:
        raise UserError(f"{trained.source} has trained on its run's held-out rows. Name a file.")
    if isinstance(data := dataset_of(trained.run), Stream):
        found = [HeldOut("test", "test", path) for path in [data.settings.test_path] if path]
    else:
        rows = {name: it.data for name, it in data.held_out(1, 0, 1).items()}
        frozen = {it: HeldOut(name, it, rows[name]) for it, name in FROZEN.items() if name in rows}
        counts = bool(trained.encoder.transforms.schema.counters)
        splits = (it for it in FROZEN if it in rows)
        found = [HeldOut(it, it, rows[it], frozen.get(it) if counts else None) for it in splits]
    if not found:
        raise UserError(f"{trained.run} has no validation or test rows. Name a file to evaluate.")
    return found


def batches_of(trained: Trained, rows: Rows) -> Iterator[Batch]:
    """Cut rows into batches, and yield this rank's slices."""
    features, rows_of = trained.encoder.features, trained.encoder.transforms.rows_of_keys
    size = min(BATCH_SIZE, _USUAL_ROWS * (1 + (len(rows) - 1) // _USUAL_ROWS)) or 1
    for batch in rows.in_order(size, distributed.rank(), distributed.world_size()):
        yield with_rows(batch, features, rows_of)
