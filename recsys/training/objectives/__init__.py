"""A model's loss and its evaluation."""

from __future__ import annotations

from typing import TYPE_CHECKING

from recsys.models import Model, TwoTower
from recsys.models.layers.head import require_tasks
from recsys.training.objectives.base import Evaluation, Objective
from recsys.training.objectives.ranking import Ranking
from recsys.training.objectives.retrieval import Retrieval

if TYPE_CHECKING:
    from recsys.data.encoder import Encoder

__all__ = ["Evaluation", "Objective", "make_objective"]


def make_objective(model: Model, encoder: Encoder | None = None) -> Objective:
    """The objective that suits `model`. Retrieval needs the encoder, for its catalogs."""
    if isinstance(model, TwoTower):
        assert encoder is not None
        return Retrieval(model, encoder)
    return Ranking(require_tasks(model.inputs.features))
