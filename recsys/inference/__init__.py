"""Using a trained model: the export format, and scoring with no process group."""

from recsys.inference.scorer import Scorer

__all__ = ["Scorer"]
