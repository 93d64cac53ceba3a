"""From a user's files to batches: readers, features, the prepared data set and its loader.

Most names load on first use, so that serving, which only encodes, imports none of the rest.
"""

from typing import TYPE_CHECKING

from recsys.data.declarations import Feature, Join, Label
from recsys.data.settings import DataSettings, PrepareSettings
from recsys.lazy import on_first_use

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

__getattr__ = on_first_use(
    __name__,
    {
        "datasets.public": ["CensusIncome", "Download", "MovieLens", "PublicSet"],
        "datasets.synthetic": ["Synthetic"],
        "loading.dataset": ["Dataset"],
        "preparation.entry_points": ["prepare"],
    },
)


def __dir__() -> list[str]:
    return __all__
