"""What the benchmarks share: their flags, taking turns, and printing."""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch


def parser(description: str | None, rounds: int) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    flags.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    flags.add_argument("--rounds", type=int, default=rounds, help="turns that each side gets")
    flags.add_argument("--quick", action="store_true", help="tiny sizes, to check that it runs")
    flags.add_argument("--json", action="store_true", help="end with one line of JSON")
    return flags


@dataclass(frozen=True)
class Spread:
    """A median and the quartiles around it."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(*map(float, np.quantile(values, [0.5, 0.25, 0.75])))

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.low:.2f}-{self.high:.2f})"


def take_turns(
    sides: Mapping[str, Callable[[], object]],
    rounds: int,
    between: Callable[[], object] = lambda: None,
) -> dict[str, list[float]]:
    """Each side's seconds in each round, after one round of warming up. The order alternates."""
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for turn in range(rounds + 1):
        for name in list(sides)[:: 1 if turn % 2 else -1]:
            between()
            took = seconds_of(sides[name])
            if turn:
                seconds[name].append(took)
    return seconds


def seconds_of(work: Callable[[], object]) -> float:
    start = _now()
    work()
    return _now() - start


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Spread:
    """Round by round, so that a slow spell of the machine hits both sides."""
    return Spread.of([a / b for a, b in zip(numerators, denominators, strict=True)])


def milliseconds(seconds: Sequence[float], steps: int) -> float:
    return 1000 * statistics.median(seconds) / steps


def draw_ids(count: int, rows: int, skewed: bool, generator: np.random.Generator) -> np.ndarray:
    """Uniform, or Zipf 1.05 with the popular rows scattered over the table."""
    if not skewed:
        return generator.integers(rows, size=count)
    cumulative = np.cumsum(np.arange(1, rows + 1) ** -1.05)
    ranks = np.searchsorted(cumulative, generator.random(count) * cumulative[-1])
    return ranks * 2_654_435_761 % rows


def print_table(title: str, rows: Sequence[Mapping[str, Any]]) -> None:
    cells = [list(rows[0])]
    cells += [
        [f"{v:.2f}" if isinstance(v, float) else str(v) for v in row.values()] for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    print(f"\n{title}")
    for line in cells:
        print("  ".join(map(str.rjust, line, widths)), flush=True)


def print_json(result: Mapping[str, Any]) -> None:
    print(json.dumps(result, default=vars))
