"""A shard of a table: its options, initial weights, storage and lookup."""

from recsys.embedding.init.plain import Constant, Normal, TruncatedNormal, Uniform
from recsys.embedding.init.policy import Init
from recsys.embedding.init.pretrained import Pretrained
from recsys.embedding.init.scaled import KaimingNormal, KaimingUniform, XavierNormal, XavierUniform
from recsys.embedding.options import Dtypes, Placement, TableOptions

__all__ = [
    "Constant",
    "Dtypes",
    "Init",
    "KaimingNormal",
    "KaimingUniform",
    "Normal",
    "Placement",
    "Pretrained",
    "TableOptions",
    "TruncatedNormal",
    "Uniform",
    "XavierNormal",
    "XavierUniform",
]
