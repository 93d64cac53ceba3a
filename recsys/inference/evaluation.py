"""A model's metrics on some rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from recsys import distributed
from recsys.durations import spelled
from recsys.runs.record import BASELINE, WINDOW, baseline_of

T = TypeVar("T")


@dataclass(frozen=True)
class Evaluation:
    """A model's metrics on some rows."""

    metrics: dict[str, float]
    """Those that are undefined on this data, such as AUC on one class, are left out."""
    watched: str
    """The metric that early stopping follows."""
    score: float
    """That metric, signed so that higher is better."""
    curves: dict[str, Any] = field(default_factory=dict)
    """For each binary task, `roc` and `calibration` in at most 200 points."""
    collapsed: list[str] = field(default_factory=list)
    """The tasks for which all rows got one score."""

    def with_groups_of(self, frozen: "Evaluation") -> "Evaluation":
        """With the grouped AUC of the same rows under counters that don't follow them.

        It compares one user's rows of different moments. A running rate is highest just after the
        user's positives, so it would score under 0.5 even where it tells nothing.
        """
        return replace(self, metrics=self.metrics | grouped(frozen.metrics))

    def warn_if_collapsed(self, rows: object) -> None:
        if self.collapsed:
            distributed.warn(
                f"The model gives every row of {rows} the same score for "
                f"{', '.join(self.collapsed)}. Look for a learning rate that is 0 or far too high, "
                "a constant init, or ids that are all unknown."
            )


def grouped(by_name: Mapping[str, T]) -> dict[str, T]:
    """The entries of the grouped AUC, of one task or of each."""
    return {name: it for name, it in by_name.items() if name.rpartition("/")[2] == "gauc"}


def figures(metrics: dict[str, float], digits: int = 4) -> str:
    """Metrics on one line, each with its baseline."""
    shown: dict[str, str] = {}
    prefix, words = baseline_of(metrics)
    for name, value in metrics.items():
        text = f"{value:,}" if isinstance(value, int) else f"{value:.{digits}f}"
        if (of := name.removeprefix(prefix)) in shown:
            shown[of] += f" ({words} {text})"
        elif name == WINDOW:
            shown[name] = f"window {spelled(value)}"
        elif name.removeprefix(BASELINE) not in shown:
            shown[name] = f"{name} {text}"
    return "  ".join(shown.values())
