"""`trainer.watch`: the metric that picks the best weights, stops a run and cuts its rate."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from recsys.errors import SettingError, require, suggest
from recsys.inference.evaluation import Evaluation


@dataclass(frozen=True)
class WatchedMetric:
    """The metric that validations are compared by."""

    name: str | None
    """None leaves the choice to the objective."""
    directions: Mapping[str, int]
    """The metrics that can be watched: 1 where higher is better, and -1 where lower is."""

    def __post_init__(self) -> None:
        if self.name is not None and self.name not in self.directions:
            choices = suggest(self.name, self.directions, most=40)
            problem = f"this run has no such metric that is better one way. {choices}"
            raise SettingError("trainer.watch", self.name, problem)

    def scored(self, result: Evaluation) -> Evaluation:
        if self.name is None:
            return result
        problem = "is undefined on the validation part, as AUC is where all labels are alike."
        require(self.name in result.metrics, "trainer.watch", self.name, problem)
        score = self.directions[self.name] * result.metrics[self.name]
        return replace(result, watched=self.name, score=score)
