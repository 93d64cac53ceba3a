"""Metrics that count each row once on any number of ranks, in bounded memory.

Import this package only when evaluating: torchmetrics loads pyplot, which takes over half a second.
"""

from recsys.metrics.binary import BinaryMetrics
from recsys.metrics.grouped import GroupedAUC
from recsys.metrics.means import RetrievalMetrics
from recsys.metrics.task import TaskMetrics

__all__ = ["BinaryMetrics", "GroupedAUC", "RetrievalMetrics", "TaskMetrics"]
