"""From a user's files to batches: readers, features, the prepared data set and its loader."""

from recsys.data.load.dataset import Dataset
from recsys.data.preparation.job import prepare
from recsys.data.sets.public import Download, MovieLens, PublicSet
from recsys.data.sets.synthetic import Synthetic
from recsys.data.settings import DataSettings, Feature, Join, Label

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
