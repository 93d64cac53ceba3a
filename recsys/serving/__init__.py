"""Reading exports, and scoring with them in one process."""

from recsys.serving.scorer import Scorer

__all__ = ["Scorer"]
