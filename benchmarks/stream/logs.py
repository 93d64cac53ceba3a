"""Logs in time order, each as one file for each of ten periods."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from recsys.config import build_option

PERIODS = 10


@dataclass(frozen=True)
class Log:
    folder: Path
    periods: list[pa.Table]
    """`label`, `user`, `item`, `tags` joined by `|`, and `time` in seconds."""

    @classmethod
    def written(cls, folder: Path, table: pa.Table) -> "Log":
        size = len(table) // PERIODS
        periods = [table.slice(number * size, size) for number in range(PERIODS)]
        folder.mkdir()
        for number, period in enumerate(periods):
            csv.write_csv(period, folder / f"period-{number}.csv")
        return cls(folder, periods)

    def files(self, start: int, stop: int) -> str:
        return f"'{self.folder}/period-[{start}-{stop - 1}].csv'"

    def distinct(self, column: str, stop: int) -> int:
        return len(pc.unique(pa.concat_tables(self.periods[:stop])[column]))


def coming_and_going(
    rows: int, ids: int, lifetime: float, random: np.random.Generator
) -> np.ndarray:
    """Each id is about for a `lifetime`, a share of the log, and has a log-normal popularity."""
    weights = random.lognormal(sigma=1.5, size=ids)
    drawn = random.choice(ids, size=2 * rows, p=weights / weights.sum())
    times = random.uniform(-3 * lifetime, 1, ids)[drawn] + random.exponential(lifetime, 2 * rows)
    order = np.argsort(times)
    first = np.searchsorted(times[order], 0)
    return drawn[order[np.linspace(first, np.searchsorted(times[order], 1) - 1, rows).astype(int)]]


def clicks(rows: int) -> pa.Table:
    """The odds follow a user's and an item's own bias, and the user's taste for the item's tag."""
    random, users, items, tags = np.random.default_rng(0), rows // 10, rows // 40, 8
    user, item = (
        coming_and_going(rows, users, 0.2, random),
        coming_and_going(rows, items, 0.1, random),
    )
    tag = random.integers(tags, size=items)[item]
    tastes = random.normal(size=(users, 2))[user] * random.normal(size=(tags, 2))[tag]
    logits = random.normal(size=users)[user] + random.normal(size=items)[item] + tastes.sum(1) / 2
    named = {"user": user, "item": item, "tags": tag}
    columns = {name: np.char.add(name[0], ids.astype(str)) for name, ids in named.items()}
    columns["time"] = 1_700_000_000 + 10 * np.arange(rows)
    return pa.table({"label": (logits + random.logistic(size=rows) > 1).astype(int), **columns})


def generated(folder: Path, quick: bool) -> Log:
    return Log.written(folder, clicks(4000 if quick else 200_000))


def movietweetings(folder: Path, quick: bool) -> Log:
    """Is a rating 8 or more? The tags are the movie's genres."""
    settings = build_option("data", "movietweetings").located()

    def cells(path: str) -> list[list[str]]:
        return [line.split("::") for line in Path(path).read_text("utf-8").splitlines()]

    genres = {movie: its for movie, _, its in cells(settings.joins[0].path)}
    ratings = sorted(cells(settings.path), key=lambda row: int(row[3]))[: 4000 if quick else None]
    rows = [
        {
            "label": int(int(rating) >= 8),
            "user": f"u{user}",
            "item": f"i{movie}",
            "tags": genres[movie],
            "time": int(time),
        }
        for user, movie, rating, time in ratings
    ]
    return Log.written(folder, pa.Table.from_pylist(rows))


LOGS = {"generated": generated, "movietweetings": movietweetings}
