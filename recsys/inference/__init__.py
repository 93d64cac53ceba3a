"""Using a trained model on ranks: evaluating, predicting, recommending and writing exports."""

from recsys.serving import Scorer

__all__ = ["Scorer"]
