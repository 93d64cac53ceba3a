"""Reading exports, and answering requests with them. Only `eager` needs torch."""

from recsys.serving.scorer import Scorer

__all__ = ["Scorer"]
