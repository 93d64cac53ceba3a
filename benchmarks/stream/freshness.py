"""A real `recsys train` that follows a folder, and a `recsys serve` that follows its export."""

import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import httpx
from pyarrow import csv

from benchmarks.stream.learning import COLUMNS
from benchmarks.stream.logs import clicks
from recsys.serving.deltas import DeltaIndex

_PATIENCE_SECONDS = 300


@contextmanager
def _command(log: Path, *arguments: str) -> Iterator[Callable[[Callable[[], Any]], Any]]:
    """Yields a function that waits for a condition, while the command lives."""
    with log.open("w") as file:
        command = [sys.executable, "-m", "recsys", *arguments]
        process = subprocess.Popen(command, stdout=file, stderr=file)

    def until(condition: Callable[[], Any]) -> Any:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not (value := condition()):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(log.read_text())
            time.sleep(0.05)
        return value

    try:
        yield until
    finally:
        process.terminate()
        process.wait()


def delays(scratch: Path, device: str, quick: bool) -> list[dict[str, Any]]:
    """The default model, with a million rows in each of two tables. Files come by a rename."""
    files, size, capacity = (2, 1000, 2**10) if quick else (11, 20_000, 2**20)
    table, folder, export = clicks(files * size), scratch / "arriving", scratch / "live"
    settings = [*COLUMNS, f"data.path={folder}", "data.stream=true", "data.follow=true"]
    settings += [f"tables.{name}.capacity={capacity}" for name in ("user", "item")]
    settings += ["export.every=1000", f"export.path={export}", f"device={device}"]
    rows, found = table.slice(0, 10).drop_columns("label").to_pylist(), []

    def arrive(number: int) -> None:
        csv.write_csv(table.slice(number * size, size), scratch / "next")
        (scratch / "next").rename(folder / f"{number}.csv")

    folder.mkdir()
    arrive(0)
    with _command(
        scratch / "train.log", "train", *settings, f"run_dir={scratch}/following"
    ) as until:
        until(export.exists)
        with _command(
            log := scratch / "serve.log", "serve", str(export), "--port", "0"
        ) as until_served:
            url = until_served(lambda: re.search(r"Serving at (\S+)\n", log.read_text()))[1]
            with httpx.Client(base_url=url, timeout=_PATIENCE_SECONDS, trust_env=False) as client:

                def scores() -> list[float]:
                    return client.post("/score", json={"rows": rows}).json()["scores"]

                for number in range(1, files):
                    before = scores()
                    arrive(number)
                    start = time.perf_counter()
                    until(lambda: scores() != before)  # noqa: B023
                    found.append(time.perf_counter() - start)
    sizes = [delta.size / 1e6 for delta in DeltaIndex.read(export).deltas]
    row = {"files": files - 1, "rows each": size, "median": median(found), "longest": max(found)}
    whole = (export / "model.safetensors").stat().st_size / 1e6
    return [row | {"a delta, MB": median(sizes), "the weights, MB": whole}]
