"""A stream, opened for training."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from recsys import distributed
from recsys.batch import Batch
from recsys.data.encoder.encoder import Encoder
from recsys.data.encoder.extending import extended
from recsys.data.encoder.rows import Rows
from recsys.data.encoder.vocabulary import Carried
from recsys.data.loading.loader import Loader
from recsys.data.settings import FROZEN, DataSettings
from recsys.data.stream.batching import ParsedRows, in_batches, shuffled
from recsys.data.stream.events import Described, StreamEvents
from recsys.data.stream.source import RowSource
from recsys.features import Features
from recsys.seeding import derive_key
from recsys.storage import resolve_path


@dataclass(frozen=True)
class _FileBatches:
    stream: "Stream"
    path: str
    slicing: tuple[int, int, int]
    is_live: bool
    """Whether its rows see the file's earlier ones."""

    def __iter__(self) -> Iterator[Batch]:
        events = self.stream.events
        live = frozen = events.stored() if events else self.stream.encoder
        if frozen.transforms.schema.reads_the_past:
            live = extended(frozen, self.path, ranks_items=False)
        for encoded in (live if self.is_live else frozen).read(self.path, labels=True, draws=live):
            yield from encoded.batches(*self.slicing)


@dataclass
class Stream:
    """What a `Dataset` is to a run that prepares its data."""

    settings: DataSettings
    encoder: Encoder
    """With the events from before the stream's first row."""
    identity: dict[str, str]
    description: str = ""
    carried: dict[str, Carried] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        keeps_events = self.encoder.transforms.schema.keeps_events
        self.events = StreamEvents(self.encoder) if keeps_events else None

    @property
    def features(self) -> Features:
        return self.encoder.features

    @property
    def fingerprint(self) -> str:
        return self.encoder.fingerprint

    @property
    def folder(self) -> Path:
        return resolve_path(str(self.settings.path))

    def describe(self) -> str:
        return self.description

    def resize(self, capacities: Mapping[str, int]) -> None:
        self.encoder = self.encoder.sized(capacities)
        self.__post_init__()

    def held_out(self, batch_size: int, rank: int, world_size: int) -> dict[str, Iterable[Batch]]:
        path, slicing = self.settings.test_path, (batch_size, rank, world_size)
        if path is None:
            return {}
        follows = self.encoder.transforms.schema.reads_the_past
        ways = {"test": follows} | ({FROZEN["test"]: False} if follows else {})
        return {name: _FileBatches(self, path, slicing, it) for name, it in ways.items()}

    def batches(self, source: RowSource, batch_size: int, seed: int) -> Iterator[Described | None]:
        """The rows of each step, with any drawn negatives, or None while there are none yet.

        `source` and `events` stand after the latest batch. All ranks must take each.
        """
        schema = self.encoder.transforms.schema
        window = self.settings.shuffle_rows or schema.shuffle_rows

        def order(pieces: Iterator[Rows], name: str) -> Iterator[Rows]:
            key = derive_key(seed, "order", name)
            return shuffled(pieces, window, key) if window > 1 else pieces

        for pieces in source.segments(order):
            if pieces is None:
                yield None
                continue
            for rows, last in in_batches(pieces, max(1, batch_size // (1 + schema.negatives))):
                source.advance(rows, last)
                if self.events and isinstance(rows, ParsedRows):
                    yield self.events.describe(rows.parsed())
                else:
                    yield Described(rows)
            source.advance(None, finished=True)

    def loader(self, rows: Rows, batch_size: int, seed: int) -> Loader:
        """At any step, it gives this rank's slice of `rows` as they are trained on."""
        schema, size = self.encoder.transforms.schema, max(batch_size, len(rows))
        tables = enumerate(map(schema.table_of, schema.id_features))
        keys = [key for key, table in tables if table in schema.growing]
        place = distributed.rank(), distributed.world_size()
        unknown = keys, self.settings.unknown_rate
        return Loader(rows, size, seed, *place, True, *unknown, oldest_first=True)
