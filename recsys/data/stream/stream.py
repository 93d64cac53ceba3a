"""A stream, opened for training."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from recsys import distributed
from recsys.batch import Batch
from recsys.data.encoder.encoder import Encoder
from recsys.data.encoder.rows import Rows
from recsys.data.encoder.vocabulary import Carried
from recsys.data.loading.loader import forgotten
from recsys.data.settings import DataSettings
from recsys.data.stream.batching import ParsedRows, in_batches, shuffled
from recsys.data.stream.events import StreamEvents
from recsys.data.stream.source import RowSource
from recsys.features import Features
from recsys.seeding import derive_key
from recsys.storage import resolve_path


@dataclass(frozen=True)
class _FileBatches:
    stream: "Stream"
    path: str
    slicing: tuple[int, int, int]

    def __iter__(self) -> Iterator[Batch]:
        events = self.stream.events
        encoder = events.stored() if events else self.stream.encoder
        for encoded in encoder.read(self.path, labels=True):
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
        return {} if path is None else {"test": _FileBatches(self, path, slicing)}

    def batches(
        self, source: RowSource, batch_size: int, seed: int, done: int
    ) -> Iterator[tuple[Batch, Batch] | None]:
        """For each step after `done`, this rank's batch as it is scored and as it is trained on.

        None says that there are no rows yet. `source` stands after the latest batch. All ranks
        must take each.
        """
        schema, place = (
            self.encoder.transforms.schema,
            (distributed.rank(), distributed.world_size()),
        )
        keys = [
            key
            for key, name in enumerate(schema.id_features)
            if schema.table_of(name) in schema.growing
        ]
        window = self.settings.shuffle_rows or schema.shuffle_rows

        def order(pieces: Iterator[Rows], name: str) -> Iterator[Rows]:
            key = derive_key(seed, "order", name)
            return shuffled(pieces, window, key) if window > 1 else pieces

        for pieces in source.segments(order):
            if pieces is None:
                yield None
                continue
            for rows, last in in_batches(pieces, batch_size):
                source.advance(rows, last)
                if self.events and isinstance(rows, ParsedRows):
                    self.events.take(parsed := rows.parsed())
                    rows = self.events.encoder.transforms.encode(parsed)[0]
                key, every = derive_key(seed, "step", done), np.arange(len(rows))
                batch = rows.batch(every, batch_size, *place, key)
                forget = forgotten(keys, self.settings.unknown_rate, seed, done, len(rows))
                yield (
                    batch,
                    batch if forget is None else rows.batch(every, batch_size, *place, key, forget),
                )
                done += 1
            source.advance(None, finished=True)
