"""From a user's files to batches: readers, features, the prepared data set and its loader.

Most names load on first use, so that serving, which only encodes, imports none of the rest.
"""

import importlib
from typing import TYPE_CHECKING, Any

from recsys.data.declarations import Feature, Join, Label
from recsys.data.settings import DataSettings, PrepareSettings

if TYPE_CHECKING:
    from recsys.data.datasets.public import CensusIncome, Download, MovieLens, PublicSet
    from recsys.data.datasets.synthetic import Synthetic
    from recsys.data.loading.dataset import Dataset
    from recsys.data.preparation.entry_points import prepare

__all__ = [
    "CensusIncome",
    "DataSettings",
    "Dataset",
    "Download",
    "Feature",
    "Join",
    "Label",
    "MovieLens",
    "PrepareSettings",
    "PublicSet",
    "Synthetic",
    "prepare",
]

_HOMES = {
    "CensusIncome": "datasets.public",
    "Dataset": "loading.dataset",
    "Download": "datasets.public",
    "MovieLens": "datasets.public",
    "PublicSet": "datasets.public",
    "Synthetic": "datasets.synthetic",
    "prepare": "preparation.entry_points",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'recsys.data' has no attribute {name!r}")
    return getattr(importlib.import_module(f"recsys.data.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
