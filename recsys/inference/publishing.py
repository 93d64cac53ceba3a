"""Publishing a model while it trains: a full export now and then, and deltas in between."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from recsys import distributed
from recsys.data.encoder.encoder import Encoder
from recsys.data.encoder.key_index import KeyIndex
from recsys.data.stream.events import StreamEvents
from recsys.errors import UserError, require
from recsys.growing.id_maps import IdMaps
from recsys.inference.changes import Changes
from recsys.inference.export import Exporter, bytes_of, run_mark
from recsys.models import Model
from recsys.serving.deltas import Delta, DeltaIndex
from recsys.serving.export import identity_of, is_export, manifest_of, require_replaceable
from recsys.serving.output import on_writer, staged
from recsys.sharding import ShardedTables
from recsys.storage import discard_drafts_of
from recsys.storage.versions import current

IN_THE_RUN = "${run_dir}"
"""At the start of `export.path` it stays, while the run has no folder yet."""
_LEAST_DELTA_BYTES, _MOST_DELTA_BYTES = 2**26, 2**30
"""A server holds the deltas' rows in memory. Between these, they may take as much as the tables."""


@dataclass(frozen=True)
class ExportSettings:
    """Publishing the model during training, for `recsys serve` to follow."""

    every: int | None = None
    """Steps between publications; with a validation split, only a new best is published."""
    path: Path | None = None
    """The export's folder; by default `export` in the run's. Alone, it gets the final model."""
    full_every: int = 100
    """Every so many publications, at the latest, a full export replaces the deltas."""

    def __post_init__(self) -> None:
        for key in ("every", "full_every"):
            value = getattr(self, key)
            require(value is None or value >= 1, key, value, "must be 1 or more")
        usable = self.every is not None or self.full_every == ExportSettings.full_every
        require(usable, "full_every", self.full_every, "needs export.every")

    def folder_for(self, run: Path) -> Path:
        if self.path and self.path.parts[:1] == (IN_THE_RUN,):
            return run / self.path.relative_to(IN_THE_RUN)
        return (self.path or run / "export").expanduser()


class Publisher:
    """Writes a training model's exports and deltas. All ranks must call."""

    def __init__(
        self,
        settings: ExportSettings,
        run: Path,
        model: Model,
        tables: ShardedTables,
        maps: IdMaps,
        encoder: Encoder,
    ) -> None:
        self.settings, self.folder = settings, settings.folder_for(run)
        self._run = distributed.on_rank_zero(lambda: run_mark(run, encoder))
        self._is_in_the_run = run.resolve() in self.folder.resolve().parents
        self._tables, self._encoder = tables, encoder
        self.events: StreamEvents | None = None
        """A stream's, which take the place of the encoder's own."""
        self._changes, self._exporter = Changes(tables, maps), Exporter(model, tables)
        self._index: DeltaIndex | None = None
        self._bytes = 0
        self._notes: set[str] = set()
        whole = sum(4 * rows * width for rows, width in tables.shapes.values())
        self._most_bytes = min(max(whole, _LEAST_DELTA_BYTES), _MOST_DELTA_BYTES)
        on_writer(self.folder, self._clear_the_way)

    def is_due(self, step: int, since: int) -> bool:
        """Whether a multiple of `export.every` has been reached after step `since`."""
        every = self.settings.every
        return every is not None and step // every > since // every

    def holds_another_runs(self) -> bool:
        """An export that names no run is taken for another's, unless it lies in this run."""

        def look() -> bool:
            return is_export(self.folder) and manifest_of(self.folder).get("run") != self._run

        return not self._is_in_the_run and on_writer(self.folder, look)

    def publish(self, step: int) -> None:
        """If it fails, readers keep what they had, and the next call writes a full export."""
        index, self._index = self._index, None
        if not all(tensor.isfinite().all() for tensor in self._tables.dense_parameters().values()):
            raise UserError("The dense model has weights that are not finite.")
        changed = self._changes.rows()
        self._bytes += sum(
            4 * len(it) * self._tables.shapes[name][1] for name, it in changed.items()
        )
        if (
            index is not None
            and len(index.deltas) + 1 < self.settings.full_every
            and self._bytes <= self._most_bytes
            and (self.events is None or self.events.fit_in_a_delta)
            and distributed.on_rank_zero(lambda: index.is_all_in(current(self.folder)))
        ):
            self._index = self._write_delta(index, step, changed)
        if self._index is None:
            self._index, self._bytes = self._write_full(step), 0

    def _clear_the_way(self) -> None:
        require_replaceable(self.folder, "export.path")
        discard_drafts_of(self.folder.resolve())

    def _write_full(self, step: int) -> DeltaIndex:
        keys = self._changes.keys(of_all=True)
        encoder = (self.events.exported() if self.events else self._encoder).with_grown(
            {name: KeyIndex.of(it.values) for name, it in keys.items()}
        )
        on_writer(self.folder, require_replaceable, self.folder, "export.path")
        with staged(self.folder, replacing=True) as staging:
            notes = self._exporter.write(staging, encoder, step=step, deltas=True, run=self._run)
            index = DeltaIndex(on_writer(self.folder, identity_of, staging))
            on_writer(self.folder, index.write, staging)
        for note in sorted(set(notes) - self._notes):
            distributed.say(note)
        self._notes.update(notes)
        return index

    def _write_delta(
        self, index: DeltaIndex, step: int, changed: dict[str, np.ndarray]
    ) -> DeltaIndex | None:
        """None if the graph can't take the new dense weights."""
        weights, keys = self._changes.weights(changed), self._changes.keys(of_all=False)
        events = self.events.for_a_delta() if self.events else []

        def write() -> DeltaIndex | None:
            dense = {name: it.detach().cpu() for name, it in self._tables.dense_state().items()}
            if (graph := self._exporter.onnx.graph_with(dense)) is None:
                return None
            raw = {f"dense.{name}": bytes_of(it) for name, it in dense.items()}
            given = {table: it for table, it in keys.items() if len(it.rows)}
            delta = Delta(raw, graph, weights, given, events)
            return index.added(current(self.folder), step, delta.to_bytes())

        return on_writer(self.folder, write)
