"""Metrics that count each row once on any number of ranks, in bounded memory."""

from recsys.training.metrics.binary import BinaryMetrics
from recsys.training.metrics.grouped import GroupedAUC
from recsys.training.metrics.means import RegressionMetrics, RetrievalMetrics

__all__ = ["BinaryMetrics", "GroupedAUC", "RegressionMetrics", "RetrievalMetrics"]
