"""What maps raw values to a model's inputs. It is stored with every run and export."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pyarrow as pa

from recsys.data.array_files import read_table, write_table
from recsys.data.cells.chunk import Malformed, find_column
from recsys.data.encoder.catalog import Catalog
from recsys.data.encoder.describing import with_past
from recsys.data.encoder.events.files import load_state, save_state
from recsys.data.encoder.events.state import EventState
from recsys.data.encoder.events.timeline import Timeline
from recsys.data.encoder.fields import Parsed
from recsys.data.encoder.id_index import IdIndex, StoredIndex
from recsys.data.encoder.item_rows import ItemRows
from recsys.data.encoder.key_index import KeyIndex
from recsys.data.encoder.mapped_files import MappedFiles
from recsys.data.encoder.negatives import DrawnNegatives
from recsys.data.encoder.parsing import Parser, Side, parser_for
from recsys.data.encoder.rows import Rows
from recsys.data.encoder.separators import require_separators
from recsys.data.encoder.trained_on import TrainedOn
from recsys.data.encoder.transforms import Transforms
from recsys.data.encoder.vocabulary import Vocabulary
from recsys.data.kinds.base import DenseKind, Scaler
from recsys.data.progress import tell, warn
from recsys.data.readers.files import Listing, find_files
from recsys.data.readers.formats import names_its_columns
from recsys.data.readers.source import Source
from recsys.data.schema import CATALOGS, Schema
from recsys.data.settings import SPLITS
from recsys.errors import UserError, require_one_of, suggest
from recsys.features import Features
from recsys.storage import Address, Format, migrations, resolve_path

if TYPE_CHECKING:
    from recsys.batch import Batch

FORMAT = Format(3, migrations.encoder)


@dataclass(frozen=True)
class Encoded:
    """Consecutive rows of a file or data frame."""

    rows: Rows
    kept: pa.Table
    """The raw columns that were asked for."""
    unseen: dict[str, int]
    """For each feature with a vocabulary, how many of its ids are not in it."""
    hashes: np.ndarray | None = None
    """Of labelled rows, for `TrainedOn.holds`, where the encoder knows its training rows."""

    def __len__(self) -> int:
        return len(self.rows)

    def batches(self, batch_size: int, rank: int = 0, world_size: int = 1) -> Iterator[Batch]:
        """A rank's slices of global batches, in order."""
        return self.rows.in_order(batch_size, rank, world_size)


@dataclass(frozen=True)
class Encoder:
    """Maps raw columns to a model's inputs, as fitted to one data set."""

    transforms: Transforms
    features: Features
    fingerprint: str
    """That of the data set it was fitted to."""
    log_columns: Sequence[str] = ()
    trained_on: TrainedOn | None = None
    files: MappedFiles = field(default_factory=MappedFiles)
    """Whoever reads the arrays of `transforms` has these verify them first."""
    refit_of: str | None = None
    """Where it has been fitted to another encoder's held-out rows too: that one's fingerprint."""

    def read(
        self,
        source: Any,
        *,
        labels: bool = False,
        keep: Sequence[str] = (),
        draws: Encoder | None = None,
    ) -> Iterator[Encoded]:
        """Encode a path, folder, glob or data frame: every row, in order, a piece at a time.

        `labels` also reads labels, weights and groups, and adds the rows of `data.negatives`.
        `keep` names raw columns to carry along. `draws` draws those rows in this one's place.
        What a row gives for a built history or a side table's column replaces what is stored.
        """
        self.files.verify_all()
        schema = self.transforms.schema
        if isinstance(source, str | os.PathLike | Address):
            files = find_files(str(resolve_path(source)), "file")
            for note in files.notes:
                tell(note)
            needed = Parser(schema, schema.fields(labels), self.transforms.sides).columns
            opened = self.open(files, list(dict.fromkeys([*needed, *keep])))
            for time in schema.optional_time() if schema.reads_the_past else ():
                if not find_column(time.column, opened.names):
                    past = "histories" if schema.built_histories else "counters"
                    tell(
                        f"{opened.path} has no column {time.column!r}, so its rows' {past} "
                        "hold all that is stored, however late."
                    )
        else:
            opened = Source.of_frame(source, schema.reading)
        anonymous = [schema.role(role) for role in self.transforms.state.catalogs if not labels]
        sides, own = self.transforms.sides, set(self.log_columns)
        may_be_empty = [*schema.optional_time(), *anonymous]
        parser = parser_for(opened, schema, sides, labels, own, may_be_empty=may_be_empty)
        if labels and parser.counts_once:
            tell(
                f"{opened.path} has no column {schema.roles['weight']!r}, so each row counts once."
            )
        parser.optional -= {it.column for it in anonymous}
        drawing = (draws or self).transforms
        negatives = DrawnNegatives(drawing, "test") if labels and schema.negatives else None
        kept = list(dict.fromkeys(keep))
        for parsed, chunk in parser.read(opened, Malformed(keeps_empty=not labels), kept):
            if not labels:  # Labelled rows are measured as training read them.
                require_separators(self.transforms, chunk)
            hashes = self.trained_on.hashes_of(parsed) if labels and self.trained_on else None
            if negatives is None:
                yield self._encoded(parsed, chunk.table.select(kept), hashes)
            else:
                for both, sources in negatives.added_to(parsed):
                    its = None if hashes is None else hashes[sources]
                    yield self._encoded(both, chunk.table.select(kept).take(sources), its)
        if negatives and negatives.unmatched:
            tell(f"{negatives.unmatched:,} rows don't count, as their items are new or long idle.")
        for warning in opened.warnings:
            warn(warning)

    def _encoded(self, parsed: Parsed, kept: pa.Table, hashes: np.ndarray | None) -> Encoded:
        rows, unseen = self.transforms.encode(parsed)
        rows = with_past(self.transforms, rows, parsed) if len(rows) else rows
        return Encoded(rows, kept, unseen, hashes)

    def open(self, files: Listing, columns: list[str]) -> Source:
        """Files that should hold these columns, to be read as the training files were."""
        schema = self.transforms.schema
        reading, opened = schema.reading, None
        labels = [str(label.column) for label in schema.labels.values()]
        optional = [schema.roles.get("weight"), *(it.column for it in schema.optional_time())]
        if reading.format and names_its_columns(files.files[0], reading):
            reading = replace(reading, format=None, header=None)
        if reading.format:
            opened = Source.of_files(files, reading, part="test")
        elif reading.delimiter is not None:
            # A delimiter that was set for the training files needn't be that of these.
            with suppress(UserError):
                given = Source.of_files(files, reading, columns, labels)
                if all(find_column(name, given.names) for name in columns if name not in optional):
                    opened = given
        return opened or Source.of_files(files, replace(reading, delimiter=None), columns, labels)

    def vocabulary(self, table: str) -> Vocabulary:
        self.files.verify_all()
        vocabularies = self.transforms.vocabularies
        if table in self.transforms.schema.growing:
            raise UserError(f"Table {table!r} grows, and keeps no list of its raw ids.")
        if table not in vocabularies:
            raise UserError(
                f"Table {table!r} has no vocabulary of raw ids. {suggest(table, vocabularies)}"
            )
        return vocabularies[table]

    def sized(self, capacities: Mapping[str, int]) -> Encoder:
        """With these rows in its growing tables."""
        tables = [replace(it, rows=capacities.get(it.name, it.rows)) for it in self.features.tables]
        fitted = replace(self.transforms, capacities=dict(capacities))
        return replace(
            self, transforms=fitted, features=replace(self.features, tables=tuple(tables))
        )

    def with_grown(self, grown: Mapping[str, KeyIndex]) -> Encoder:
        return replace(self, transforms=replace(self.transforms, grown=dict(grown)))

    def with_state(self, state: EventState) -> Encoder:
        return replace(self, transforms=replace(self.transforms, state=state))

    def catalog(self, role: str, parts: Sequence[str] = ("train",)) -> Catalog:
        """All users or all items, as `parts` show them: by their events and latest values there."""
        require_one_of("role", role, CATALOGS)
        fitted, events = self.transforms, self._events()
        unknown = next((part for part in SPLITS[1:] if part not in parts), "")
        latest = fitted.state.latest_before.get(unknown, fitted.state.latest)
        events = events.of_splits(parts) if role == "user" else events
        state = replace(fitted.state, events=events, latest=latest)
        return Catalog(role, replace(fitted, state=state))

    def interactions(self, parts: Sequence[str] = ("train",)) -> tuple[np.ndarray, np.ndarray]:
        """By catalog position: user `u` had `items[offsets[u] : offsets[u + 1]]` in `parts`."""
        return self._events().of_splits(parts).distinct_items()

    def _events(self) -> Timeline:
        self.files.verify_all()
        if self.transforms.state.events is None:
            raise UserError("This needs data that was prepared with data.user and data.item.")
        return self.transforms.state.events

    def save(self, folder: Path, indexed: bool = False) -> None:
        """Write JSON, Arrow and NumPy files, none of which can hold code.

        If `indexed`, each table of ids gets its hash table, so that loading needn't build it.
        """
        fitted = self.transforms
        folder.mkdir(parents=True, exist_ok=True)

        def store(name: str, table: pa.Table, index: IdIndex) -> None:
            write_table(table, folder / f"{name}.arrow")
            if indexed:
                index.save(folder / f"{name}-slots.npy")

        for place, vocabulary in enumerate(fitted.vocabularies.values()):
            store(f"vocabulary-{place}", vocabulary.table, vocabulary.index)
        for place, grown in enumerate(fitted.grown.values()):
            grown.save(folder / f"grown-{place}")
        for place, side in enumerate(fitted.sides):
            store(f"side-{place}", side.table, side.keys)
        if fitted.item_rows is not None:
            fitted.item_rows.save(folder)
        manifest = {
            "fingerprint": self.fingerprint,
            "features": self.features.to_json(),
            "schema": fitted.schema.to_json(),
            "vocabularies": list(fitted.vocabularies),
            "grown": list(fitted.grown),
            "sides": [side.key for side in fitted.sides],
            "scalers": {name: asdict(cast(Any, scaler)) for name, scaler in fitted.scalers.items()},
            "edges": fitted.edges,
            **save_state(fitted.state, folder, store),
            "follows": fitted.follows,
            "item_columns": fitted.item_columns,
            "item_rows": fitted.item_rows is not None,
            "draws_met_items": fitted.draws_met_items,
            "live_period": fitted.live_period,
            "newest_first": fitted.newest_first,
            "popularity_window": fitted.popularity_window,
            "refit_of": self.refit_of,
            "log_columns": list(self.log_columns),
            "trained_on": self.trained_on and self.trained_on.save(folder),
        }
        FORMAT.write(folder / "encoder.json", manifest, indent=1)

    @classmethod
    def load(cls, folder: Path, files: MappedFiles | None = None) -> Encoder:
        """Given the `files` of an export that has checksums, nothing large is read."""
        folder = Path(folder)
        stored = FORMAT.read(folder / "encoder.json")
        try:
            features = Features.from_json(stored["features"])
            fitted, trained = _load_transforms(folder, stored, files), stored["trained_on"]
            fitted.capacities = {it.name: it.rows for it in features.tables if it.grows}
            trained_on = TrainedOn.load(folder, trained) if trained else None
            known = stored["fingerprint"], stored["log_columns"], trained_on
            return cls(fitted, features, *known, files or MappedFiles(), stored["refit_of"])
        except (OSError, EOFError, ValueError, KeyError, TypeError, pa.ArrowException) as error:
            raise UserError(f"The encoder in {folder} is damaged: {error}") from None


def _load_transforms(folder: Path, stored: dict[str, Any], files: MappedFiles | None) -> Transforms:
    schema = Schema.from_json(stored["schema"])

    def table(name: str) -> pa.Table:
        return (files.table if files else read_table)(folder / f"{name}.arrow")

    def array(name: str) -> np.ndarray:
        return (files or MappedFiles()).array(folder / f"{name}.npy")

    def index(name: str) -> StoredIndex | None:
        return StoredIndex(folder / f"{name}-slots.npy", files) if files else None

    def side(name: str, key: str) -> Side:
        return Side(key, table(name), index(name))

    def vocabulary(name: str) -> Vocabulary:
        return Vocabulary(table(name), schema.reading, index(name))

    def scaler(name: str) -> Scaler:
        how = schema.features[name].how
        assert isinstance(how, DenseKind)
        return type(how).scaler(**stored["scalers"][name])

    sides = enumerate(stored["sides"])
    fitted = Transforms(
        schema,
        [side(f"side-{place}", key) for place, key in sides],
        {name: vocabulary(f"vocabulary-{i}") for i, name in enumerate(stored["vocabularies"])},
        {name: scaler(name) for name in stored["scalers"]},
        stored["edges"],
    )
    for place, name in enumerate(stored["grown"]):
        fitted.grown[name] = KeyIndex.load(folder / f"grown-{place}", files or MappedFiles())
    fitted.state = load_state(fitted, stored, files or MappedFiles(), folder, table, vocabulary)
    if schema.has_catalogs:
        fitted.follows = stored["follows"]
        fitted.item_columns, fitted.draws_met_items = (
            stored["item_columns"],
            stored["draws_met_items"],
        )
    if stored["item_rows"]:
        by_item = Timeline(array("item-row-offsets"), array("item-rows"))
        fitted.item_rows = ItemRows(
            fitted.state.catalogs["item"], by_item, table("item-row-values")
        )
    fitted.popularity_window = stored["popularity_window"]
    fitted.newest_first, fitted.live_period = stored["newest_first"], stored["live_period"]
    return fitted
