"""Update rules for tables, and the learning-rate schedule."""

from recsys.optim.adagrad import Adagrad
from recsys.optim.adam import Adam
from recsys.optim.ensemble_rowwise_adagrad import EnsembleRowwiseAdagrad
from recsys.optim.ftrl import Ftrl
from recsys.optim.lamb import Lamb
from recsys.optim.lars_sgd import LarsSGD
from recsys.optim.partial_rowwise_adam import PartialRowwiseAdam
from recsys.optim.partial_rowwise_lamb import PartialRowwiseLamb
from recsys.optim.rowwise_adagrad import RowwiseAdagrad
from recsys.optim.rowwise_rmsprop import RowwiseRmsprop
from recsys.optim.rule import Rule
from recsys.optim.schedule import Schedule
from recsys.optim.sgd import SGD

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "EnsembleRowwiseAdagrad",
    "Ftrl",
    "Lamb",
    "LarsSGD",
    "PartialRowwiseAdam",
    "PartialRowwiseLamb",
    "RowwiseAdagrad",
    "RowwiseRmsprop",
    "Rule",
    "Schedule",
]
