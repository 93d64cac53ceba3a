"""How far a run has come: everything about the loop that a checkpoint must remember."""

import math
from dataclasses import dataclass, field
from typing import Any

REFIT = "refit"
"""The folder in a run where it goes on over its held-out rows, and the summary's entry on that."""


@dataclass
class StepTotals:
    """Sums over training steps."""

    loss: float = 0.0
    """Each step's loss times its rows."""
    rows: int = 0
    seconds: float = 0.0

    def add(self, loss: float, rows: int, seconds: float) -> None:
        self.loss += loss * rows
        self.rows += rows
        self.seconds += seconds

    @property
    def mean_loss(self) -> float:
        return self.loss / self.rows

    @property
    def rows_per_second(self) -> float:
        return self.rows / self.seconds if self.rows else 0.0


@dataclass
class Validation:
    """The metrics of one validation."""

    step: int
    metrics: dict[str, Any]
    watched: str
    score: float
    """The watched metric, signed so that higher is better."""
    scheduled: bool = True
    """False if it took place only because the run ended here."""
    lost: bool = False
    """Whether its checkpoint turned out to be damaged or gone."""


@dataclass
class Progress:
    """The state of the training loop."""

    step: int = 0
    """Completed steps. It is the data position too, since a batch is a function of its step."""
    validated_step: int = 0
    validations: list[Validation] = field(default_factory=list)
    metrics_log_lines: int = 0
    """The length of `metrics.jsonl`."""
    recent: StepTotals = field(default_factory=StepTotals)
    """Since the last training line."""
    overall: StepTotals = field(default_factory=StepTotals)

    def best(self, scheduled_only: bool = False) -> Validation | None:
        """The earliest validation with the highest score."""
        kept = [v for v in self.validations if not v.lost and (v.scheduled or not scheduled_only)]
        return max(kept, key=lambda v: v.score, default=None)

    def needed_steps(self) -> set[int]:
        """The checkpoints that hold the best weights, as the run is and if it is extended."""
        return {v.step for v in (self.best(), self.best(scheduled_only=True)) if v}

    def scores(self, min_gain: float = 0.0) -> list[tuple[int, float]]:
        """The step and score of each validation that an unbroken run would have had too.

        A score that beats the last record by no more than `min_gain` only equals it.
        """
        scores, record = [], -math.inf
        for validation in self.validations:
            if validation.scheduled:
                if validation.score > record + min_gain:
                    record = validation.score
                scores.append((validation.step, min(validation.score, record)))
        return scores

    def out_of_patience(self, patience: int | None, min_gain: float = 0.0) -> bool:
        scores = [score for _, score in self.scores(min_gain)]
        if patience is None or not scores:
            return False
        return len(scores) - 1 - scores.index(max(scores)) >= patience

    def extend(self) -> None:
        """Forget the validation of an earlier end, which an unbroken run would not have had."""
        self.validations = [v for v in self.validations if v.scheduled]

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Progress":
        nested = {
            "validations": [Validation(**v) for v in stored["validations"]],
            "recent": StepTotals(**stored["recent"]),
            "overall": StepTotals(**stored["overall"]),
        }
        return cls(**{**stored, **nested})
