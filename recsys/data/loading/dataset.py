"""A prepared data set, opened for training."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from recsys.data.array_files import mapped
from recsys.data.cache import verify
from recsys.data.encoder.encoder import Encoder
from recsys.data.encoder.rows import Rows
from recsys.data.encoder.vocabulary import Carried
from recsys.data.loading.fetched import Fetched, PagedRows
from recsys.data.loading.loader import Loader
from recsys.data.settings import FROZEN, SPLITS
from recsys.errors import UserError, require_one_of
from recsys.storage import Address, Format, migrations, resolve_path

FORMAT = Format(3, migrations.dataset)
TOO_SHORT = "too_short_to_measure"
"""Among the facts of a warm start's log that has no rows to spare, or none at all."""


class Dataset:
    """The folder that `prepare` returned. Its rows are memory-mapped, never loaded."""

    def __init__(self, folder: Path) -> None:
        self.folder = resolve_path(folder)
        if not self.folder.is_dir():
            raise UserError(
                f"The prepared data set {folder} isn't on this machine. With several machines, set "
                "RECSYS_CACHE_DIR to an address in an object store, or a folder that all share."
            )
        self._stored = FORMAT.read(self.folder / "dataset.json")
        self._fetched = Fetched(self.folder) if isinstance(self.folder, Address) else None
        if self._fetched is None:
            verify(self.folder)
        self.encoder = Encoder.load(self._file("encoder"))
        self.features = self.encoder.features
        self.fingerprint = self.encoder.fingerprint
        self.identity: dict[str, str] = self._stored["identity"]
        """The settings and file contents that it was made from, by the keys that users type."""
        self.facts: dict[str, Any] = self._stored["facts"]
        """What a run's summary should say of the data."""

    def resize(self, capacities: Mapping[str, int]) -> None:
        """Give the growing tables these rows. The prepared data holds keys, and suits any."""
        self.encoder = self.encoder.sized(capacities)
        self.features = self.encoder.features

    def rows(self, part: str) -> int:
        require_one_of("part", part, SPLITS)
        return int(self._stored["rows"][part])

    def describe(self) -> str:
        """Sizes, what was made of each column, and warnings."""
        text = str(self._stored["description"])
        if self._fetched and (size := sum(self._fetched.paged.values())):
            text += (
                f"\nThe rows take {size / 2**30:,.3g} GB, more than RECSYS_LOCAL_GB has room for, "
                "so each machine fetches them again in every epoch."
            )
        return text

    @cached_property
    def carried(self) -> dict[str, Carried]:
        """What became of each table of the encoder given to `prepare` as `previous`."""
        return {
            table: Carried(**counts, new_rows=np.load(self._file(f"carried-{place}.npy")))
            for place, (table, counts) in enumerate(self._stored["carried"].items())
        }

    def training_times(self) -> np.ndarray:
        """Of each training row, where the data has a time."""
        times = self._array("train-times.bin", np.dtype("<i8"))
        return times[np.arange(len(times))]

    def time_order(self) -> np.ndarray | None:
        """The training rows, oldest first. None if they lie in that order."""
        times = self.training_times()
        return np.argsort(times, kind="stable") if (times[1:] < times[:-1]).any() else None

    def held_out(self, batch_size: int, rank: int, world_size: int) -> dict[str, Loader]:
        """`valid` and `test`, where they have rows, and the `FROZEN` forms that there are."""
        parts = [part for part in SPLITS[1:] if self.rows(part)]
        parts += [FROZEN[it] for it in parts if (self.folder / f"{FROZEN[it]}.bin").exists()]
        return {it: self.loader(it, batch_size, rank=rank, world_size=world_size) for it in parts}

    def loader(
        self,
        part: str,
        batch_size: int,
        *,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        shuffle: bool | None = None,
    ) -> Loader:
        """`batch_size` is global. By default only the training split is shuffled."""
        require_one_of("part", part, (*SPLITS, *FROZEN.values()))
        form = self.encoder.transforms.row_format
        rows = (PagedRows if self._fetched and self._fetched.paged else Rows)(
            form,
            self._array(f"{part}.bin", form.dtype),
            self._array("values.bin", form.id_type),
            self._array("weights.bin", np.dtype("<f4")),
        )
        return Loader(
            rows,
            batch_size,
            seed,
            rank,
            world_size,
            shuffle=part == "train" if shuffle is None else shuffle,
            unknown_keys=self._stored["unknown_keys"],
            unknown_rate=self._stored["unknown_rate"],
        )

    def _file(self, name: str) -> Path:
        return (self._fetched.folder() if self._fetched else self.folder) / name

    def _array(self, name: str, dtype: np.dtype) -> np.ndarray:
        return (
            self._fetched.array(name, dtype) if self._fetched else mapped(self._file(name), dtype)
        )
