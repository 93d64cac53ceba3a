"""A generated click log whose true click probabilities, and so its best AUC, are known."""

from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from recsys.data.arrays import offsets_of
from recsys.data.cache import build_once, cache_dir, digest_of
from recsys.data.declarations import Feature, Join
from recsys.data.schema_inference.leaks import auc_of
from recsys.data.settings import SPLITS, DataSettings, Split
from recsys.errors import require

_VERSION = 1
_CATEGORIES, _TAGS, _LONGEST_HISTORY, _ROWS_AT_ONCE = 12, 40, 8, 2**18
_DEVICES = np.array(["phone", "tablet", "desktop", "tv"])


@dataclass(frozen=True)
class Synthetic(DataSettings):
    """Clicks with skewed ids, lists, numbers and planted interactions, written as CSV files.

    They are then read like any user's.
    """

    rows: int = 100_000
    """The size of the log."""
    users: int = 2000
    """How many users there are; a few make most of the rows."""
    items: int = 500
    """How many items there are; a few get most of the rows."""
    log_seed: int = 0
    """Seeds the log, which the run's `seed` leaves alone."""
    label: str | None = "clicked"
    ids: tuple[str, ...] = ("device", "category")
    numbers: tuple[str, ...] = ("age", "price", "position")
    features: dict[str, Feature] = field(
        default_factory=lambda: {
            "tags": Feature("list"),
            "history": Feature("history", max_length=_LONGEST_HISTORY),
            "hour": Feature("hour", "time"),
        }
    )
    user: str | None = "user"
    item: str | None = "item"
    time: str | None = "time"
    split: Split = "random"
    """Nothing in this log changes with time, so any rows stand for the future."""
    counters: Literal["auto", "none"] = field(default="none", kw_only=True)
    """For the same reason, it needs none."""

    def __post_init__(self) -> None:
        for key in ("path", "valid_path", "test_path", "joins"):
            value = getattr(self, key)
            require(not value, key, value, "data=synthetic writes its own files; add data=file")
        super().__post_init__()
        require(self.rows >= 100, "rows", self.rows, "must be at least 100")
        require(self.users >= 2, "users", self.users, "must be at least 2")
        require(self.items >= 2, "items", self.items, "must be at least 2")
        require(self.log_seed >= 0, "log_seed", self.log_seed, "must be 0 or more")

    def located(self) -> DataSettings:
        folder = self._folder()
        plain = DataSettings(**{key.name: getattr(self, key.name) for key in fields(DataSettings)})
        joins = (Join(str(folder / "users.csv"), "user"), Join(str(folder / "items.csv"), "item"))
        return replace(plain, path=str(folder / "clicks.csv"), joins=joins)

    def facts(self, parts: np.ndarray) -> dict[str, Any]:
        """The AUC of the true probabilities, which no model can expect to beat."""
        chances, clicks = (
            np.frombuffer((self._folder() / "truth.bin").read_bytes()).reshape(-1, 2).T
        )
        best = {
            part: auc_of(chances[parts == place], clicks[parts == place] > 0)
            for place, part in enumerate(SPLITS)
            if place and place in parts and len(np.unique(clicks[parts == place])) == 2
        }
        return {"synthetic": True, "best_auc": best}

    def _folder(self) -> Path:
        name = digest_of([_VERSION, self.rows, self.users, self.items, self.log_seed])
        return build_once(cache_dir() / "synthetic" / name, self._write)

    def _write(self, folder: Path) -> None:
        world = _World(self.users, self.items, np.random.default_rng(self.log_seed))
        csv.write_csv(world.user_table(), folder / "users.csv")
        csv.write_csv(world.item_table(), folder / "items.csv")
        with (folder / "clicks.csv").open("wb") as log, (folder / "truth.bin").open("wb") as truth:
            for start in range(0, self.rows, _ROWS_AT_ONCE):
                progress = np.arange(start, min(start + _ROWS_AT_ONCE, self.rows)) / self.rows
                table, chances = world.clicks(progress)
                csv.write_csv(
                    table, log, csv.WriteOptions(include_header=start == 0, quoting_style="none")
                )
                truth.write(np.column_stack([chances, table["clicked"]]).tobytes())


def _named(prefix: str, numbers: np.ndarray) -> pa.Array:
    return pc.binary_join_element_wise(prefix, pa.array(numbers).cast(pa.string()), "")


def _listed(prefix: str, numbers: np.ndarray, present: np.ndarray) -> pa.Array:
    offsets = offsets_of(present.sum(axis=1)).astype(np.int32)
    return pc.binary_join(pa.ListArray.from_arrays(offsets, _named(prefix, numbers[present])), "|")


class _World:
    """Users and items with hidden traits."""

    def __init__(self, users: int, items: int, random: np.random.Generator) -> None:
        self.random = random
        self.age = random.integers(16, 75, users)
        self.eagerness = random.normal(0, 0.5, users)
        self.taste = random.normal(0, 0.7, (users, 2))
        self.category = random.integers(0, _CATEGORIES, items)
        self.style = random.normal(0, 0.8, (_CATEGORIES, 2))[self.category]
        self.price = np.round(random.lognormal(3, 1, items), 2) + 0.01
        self.tags = (random.integers(0, _TAGS, (items, 1)) + 7 * np.arange(4)) % _TAGS
        self.has_tag = np.arange(4) < random.integers(1, 5, (items, 1))
        by_tags = (random.normal(0, 0.5, _TAGS)[self.tags] * self.has_tag).sum(axis=1)
        self.appeal = by_tags / self.has_tag.sum(axis=1) + random.normal(0, 0.5, items)
        self.fit_of_device = random.normal(0, 0.7, (len(_DEVICES), _CATEGORIES))

    def user_table(self) -> pa.Table:
        return pa.table({"user": _named("u", np.arange(len(self.age))), "age": self.age})

    def item_table(self) -> pa.Table:
        return pa.table(
            {
                "item": _named("i", np.arange(len(self.price))),
                "category": _named("c", self.category),
                "price": np.round(self.price, 2),
                "tags": _listed("t", self.tags, self.has_tag),
            }
        )

    def _skewed(self, count: int, shape: int | tuple[int, int]) -> np.ndarray:
        chances = 1 / (np.arange(count) + 5.0)
        return self.random.choice(count, shape, p=chances / chances.sum())

    def clicks(self, progress: np.ndarray) -> tuple[pa.Table, np.ndarray]:
        """Rows at these shares of four weeks, and their click probabilities."""
        random, rows = self.random, len(progress)
        user, item = self._skewed(len(self.age), rows), self._skewed(len(self.price), rows)
        history = self._skewed(len(self.price), (rows, _LONGEST_HISTORY))
        in_history = np.arange(_LONGEST_HISTORY) < random.integers(
            0, _LONGEST_HISTORY + 1, (rows, 1)
        )
        device = random.choice(len(_DEVICES), rows, p=[0.5, 0.15, 0.3, 0.05])
        position = random.geometric(0.2, rows)
        seconds = (progress * 28 * 86400).astype(np.int64)
        familiar = (self.category[history] == self.category[item, None]) & in_history
        logit = (
            self.eagerness[user]
            + self.appeal[item]
            + (self.taste[user] * self.style[item]).sum(axis=1)
            + self.fit_of_device[device, self.category[item]]
            + 0.5 * (np.log(self.price[item]) - 3) * (self.age[user] - 45) / 17
            + 0.7 * familiar.any(axis=1)
            + 0.3 * np.sin(seconds // 3600 * 2 * np.pi / 24)
            - 0.6 * np.log(position)
            - 0.7
        )
        chances = 1 / (1 + np.exp(-logit))
        columns = {
            "time": np.datetime64("2024-01-01T00:00:00") + seconds,
            "user": _named("u", user),
            "item": _named("i", item),
            "device": _DEVICES[device],
            "position": position,
            "history": _listed("i", history, in_history),
            "clicked": (random.random(rows) < chances).astype(np.int8),
        }
        return pa.table(columns), chances
