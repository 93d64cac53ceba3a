"""The `recommender` keys."""

from dataclasses import dataclass, field
from typing import Any, Literal

from recsys.errors import require


@dataclass(frozen=True)
class RecommenderSettings:
    """More retrievers beside the trained one, and a ranker of all their candidates."""

    retrievers: tuple[Literal["trending", "covisitation", "ease"], ...] = (
        "trending",
        "covisitation",
        "ease",
    )
    """Those to try. With `data.repeats`, the user's own items are one more."""
    candidates: int = 64
    """How many items each retriever gives the ranker."""
    model_without_times: dict[str, Any] = field(default_factory=dict)
    """The keys of the `two_tower` that replaces a recipe's `sasrec` without `data.time`."""

    def __post_init__(self) -> None:
        require(
            1 <= self.candidates <= 1000, "candidates", self.candidates, "must be from 1 to 1,000"
        )
