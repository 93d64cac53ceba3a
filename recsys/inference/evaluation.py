"""A model's metrics on some rows."""

from dataclasses import dataclass, field
from typing import Any

from recsys import distributed
from recsys.runs.record import BASELINE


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

    def warn_if_collapsed(self, rows: object) -> None:
        if self.collapsed:
            distributed.warn(
                f"The model gives every row of {rows} the same score for "
                f"{', '.join(self.collapsed)}. Look for a learning rate that is 0 or far too high, "
                "a constant init, or ids that are all unknown."
            )


def figures(metrics: dict[str, float], digits: int = 4) -> str:
    """Metrics on one line, each with its baseline."""
    shown: dict[str, str] = {}
    for name, value in metrics.items():
        text = f"{value:,}" if isinstance(value, int) else f"{value:.{digits}f}"
        if (of := name.removeprefix(BASELINE)) in shown:
            shown[of] += f" (popularity {text})"
        else:
            shown[name] = f"{name} {text}"
    return "  ".join(shown.values())
