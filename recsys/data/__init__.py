"""From a user's files to batches: readers, features, the prepared data set and its loader."""

from recsys.data.dataset import Dataset
from recsys.data.encoder import Catalog, Encoded, Encoder
from recsys.data.inspection import Inspection, inspect_file
from recsys.data.loader import Loader
from recsys.data.preparation import prepare
from recsys.data.public import Download, MovieLens, PublicSet
from recsys.data.settings import DataSettings, Feature, Join, Label
from recsys.data.synthetic import Synthetic
from recsys.data.vocabulary import Carried, Vocabulary

__all__ = [
    "Carried",
    "Catalog",
    "DataSettings",
    "Dataset",
    "Download",
    "Encoded",
    "Encoder",
    "Feature",
    "Inspection",
    "Join",
    "Label",
    "Loader",
    "MovieLens",
    "PublicSet",
    "Synthetic",
    "Vocabulary",
    "inspect_file",
    "prepare",
]
