"""From a user's files to batches: readers, features, the prepared data set and its loader."""

from recsys.data.dataset import Dataset
from recsys.data.preparation import prepare
from recsys.data.public import Download, MovieLens, PublicSet
from recsys.data.settings import DataSettings, Feature, Join, Label
from recsys.data.synthetic import Synthetic

__all__ = [
    "DataSettings",
    "Dataset",
    "Download",
    "Feature",
    "Join",
    "Label",
    "MovieLens",
    "PublicSet",
    "Synthetic",
    "prepare",
]
