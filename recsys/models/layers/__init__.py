"""The parts that models are made of. They give the same result on any number of ranks."""

from recsys.models.layers.dropout import Dropout
from recsys.models.layers.head import Head
from recsys.models.layers.mlp import MLP
from recsys.models.layers.norm import BatchNorm
from recsys.models.layers.tables import Embeddings, Fields, FirstOrder

__all__ = ["MLP", "BatchNorm", "Dropout", "Embeddings", "Fields", "FirstOrder", "Head"]
