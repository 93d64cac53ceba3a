"""A model's loss and its evaluation."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from recsys.models import Model, RetrievalModel
from recsys.models.layers.head import require_tasks
from recsys.training.objectives.base import Objective
from recsys.training.objectives.ranking import Ranking
from recsys.training.objectives.retrieval import Retrieval

if TYPE_CHECKING:
    from recsys.data.encode.encoder import Encoder

__all__ = ["Objective", "make_objective"]


def make_objective(model: Model, encoder: Encoder | None = None) -> Objective:
    """The objective that suits `model`. Retrieval needs the encoder, for its catalogs."""
    if model.trained_on == "interactions":
        assert encoder is not None
        return Retrieval(cast(RetrievalModel, model), encoder)
    features = model.inputs.features
    return Ranking(require_tasks(features), has_groups=features.group is not None)
