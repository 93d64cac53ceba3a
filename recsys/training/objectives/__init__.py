"""A model's loss and its evaluation."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, cast

from recsys.data.encoder.encoder import Encoder
from recsys.errors import UserError, require
from recsys.models import Model, RetrievalModel
from recsys.models.layers.head import require_tasks
from recsys.training.objectives.ranking import OwnLoss, Ranking
from recsys.training.objectives.requests import Lister
from recsys.training.objectives.retrieval import Retrieval

if TYPE_CHECKING:
    from torchmetrics import Metric

Objective = Ranking | Retrieval
"""A kind of training: its batches, its loss and its metrics."""


def make_objective(
    model: Model,
    encoder: Encoder | None = None,
    losses: Mapping[str | None, OwnLoss] | None = None,
    metrics: Mapping[str, Metric] | None = None,
    lister: Lister | None = None,
) -> Objective:
    """The objective that suits `model`. Retrieval needs the encoder, for its catalogs."""
    if model.trained_on == "interactions":
        assert encoder is not None
        if losses or metrics:
            raise UserError(
                f"{'loss' if losses else 'metrics'}: yours would compare a row's score with its "
                "label, and this model ranks all items instead. Leave it out, or choose a model "
                "that predicts labels."
            )
        return Retrieval(cast(RetrievalModel, model), encoder, lister)
    problem = "is for models that rank all items, and this one scores its rows. Leave it out"
    require(not (encoder and encoder.transforms.schema.repeats), "data.repeats", True, problem)
    features = model.inputs.features
    return Ranking(require_tasks(features), features.group is not None, losses, metrics)
