"""`kind: counter`. Its values come from the event state, and not from a row's own cells."""

from dataclasses import dataclass

import numpy as np

from recsys.data.declarations import Feature
from recsys.data.field import Field
from recsys.data.kinds.base import DenseKind
from recsys.data.kinds.number import CLIP
from recsys.durations import seconds_of, spelled
from recsys.errors import require


@dataclass(frozen=True)
class CounterScaler:
    """How one counter counts, and how its inputs are standardised.

    The inputs are, for each half-life, a count and each task's rate. Then come the lift, if it has
    a partner, the pause, and the age, if it has one.
    """

    half_lives: list[float]
    """In seconds, longest first."""
    priors: list[float]
    """Each task's mean label."""
    spreads: list[float]
    """Each task's standard deviation."""
    grace: float
    """For so many seconds after the newest event, counts go on decaying. Then time stands still."""
    partner: str | None
    """The counter whose rate says what to expect of each event: the item's, for one of the user."""
    has_age: bool
    mean: list[float]
    std: list[float]
    flags_missing: bool = False

    @property
    def width(self) -> int:
        return len(self.mean)

    def apply(self, values: np.ndarray) -> np.ndarray:
        """[rows, width] -> [width, rows]."""
        return standardised(values, np.array(self.mean), np.array(self.std)).T


def standardised(values: np.ndarray, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """With 0 for the pause and the age of a key that has no events."""
    scaled = np.minimum(np.maximum((values - mean) / std, -CLIP), CLIP)
    scaled[np.isnan(scaled)] = 0
    return scaled


class CounterKind(DenseKind):
    """How often, how well and how lately the earlier rows with the same ids in `by` did."""

    name, reads, scaler, keys = "counter", "id", CounterScaler, ("by", "half_life")

    def __init__(self, spec: Feature) -> None:
        super().__init__(spec)
        require(bool(spec.by), "by", list(spec.by), "name the columns to count by, as in by:[item]")
        require(len(set(spec.by)) == len(spec.by), "by", list(spec.by), "names a column twice")
        self.fields = [Field("id", column) for column in spec.by]
        given = spec.half_life
        self.half_life = None if given is None else seconds_of("half_life", given)
        require(self.half_life != 0, "half_life", given, "must be above 0")

    def details(self, scaler: CounterScaler) -> str:
        lives = " and ".join(map(spelled, scaler.half_lives))
        return f"by {' and '.join(self.spec.by)}; half-life {lives}"
