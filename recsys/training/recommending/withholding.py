"""The training rows that a ranker learns from, which its retrievers must not have seen."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from recsys.data import Dataset
from recsys.data.encoder.events.timeline import Timeline
from recsys.data.encoder.rows import Rows
from recsys.data.loading.loader import Loader
from recsys.data.loading.windows import event_rows
from recsys.data.shuffle import fractions

_SHARE, _MOST_EVENTS = 0.1, 200_000


class Withholding(Dataset):
    """A data set in which some training rows weigh nothing, and which holds nothing else out.

    They are to its other rows what the validation split is to the training split.
    """

    def __init__(self, folder: Path, split: str) -> None:
        super().__init__(folder)
        fitted, self._rows = self.encoder.transforms, super().loader("train", 1).data
        assert fitted.state.events is not None
        log, count = fitted.state.events.of_splits(["train"]), len(self._rows)
        records = self._rows.take(np.arange(count))
        times = self.training_times() if "time" in fitted.schema.roles else np.zeros(count, int)
        rows, share = event_rows(log, records, times), min(_SHARE, _MOST_EVENTS / max(count, 1))
        lengths, owners = np.diff(log.offsets), log.owners()
        if fitted.schema.replays:
            since = np.sort(times)[-1 - int(share * count)]
            since -= times.min() < since == times.max()  # The last date may hold more than that.
            chosen, self.withheld = log.events["time"] > since, np.flatnonzero(times > since)
        else:
            if split in ("leave_one_out", "user_time"):
                last = np.ceil(_SHARE * lengths) if split == "user_time" else 1
                most = np.minimum(last, lengths - 1) * (fractions(0, len(lengths)) < share / _SHARE)
                chosen = np.arange(len(log)) >= (log.offsets[1:] - most)[owners]
            else:
                chosen = fractions(0, len(log)) < share
            self.withheld = np.sort(rows[chosen & (rows >= 0)])
        self.kept: Timeline = log.where(~chosen | (rows < 0))
        """The training events without those of the `withheld` rows."""
        records["weight"][self.withheld] = 0
        values, weights = (it[np.arange(len(it))] for it in (self._rows.values, self._rows.weights))
        self.weighed = Rows(self._rows.format, records, values, weights)

    def loader(self, part: str, batch_size: int, **options: Any) -> Loader:
        return replace(super().loader(part, batch_size, **options), data=self.weighed)

    def held_out(self, batch_size: int, rank: int, world_size: int) -> dict[str, Loader]:
        return {}
