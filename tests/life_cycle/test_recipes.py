"""Every shipped recipe lives a whole life on its real data, a few steps long."""

import gzip
from itertools import islice
from pathlib import Path

import pyarrow.parquet
import pytest

from recsys.config import DescribedData, compose, options
from tests.life_cycle.stages import Life, live

# A recipe that only describes its data and machines gets some rows and this one.
_IN_PLACE_OF_DESCRIPTIONS = [
    *("data=criteo", "cluster.world_size=null", "cluster.device_gb=null", "cluster.host_gb=null"),
    *("trainer.batch_size=16", "model.rank=8", "model.hidden=[16]"),
]


def first_rows(source, folder):
    if source.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.parquet.read_table(source)[:200], folder / source.name)
        return folder / source.name
    with (gzip.open if source.suffix == ".gz" else open)(source, "rb") as file:
        (folder / "rows.txt").write_bytes(b"".join(islice(file, 200)))
    return folder / "rows.txt"


@pytest.mark.usefixtures("data_dir")
@pytest.mark.parametrize("recipe", [it for it in options("experiment") if it != "recommender"])
def test_a_row_has_one_score_all_through_a_recipes_life(recipe, tmp_path):
    """The recommender's life is in test_recommender.py."""
    settings = [f"experiment={recipe}", "device=cpu"]
    if isinstance(compose(settings).data, DescribedData):
        settings += _IN_PLACE_OF_DESCRIPTIONS
    rows = first_rows(Path(compose(settings).data.located().path), tmp_path)
    if compose(settings).data.format == "sequences":
        # Each of a life's evaluations would rank the whole catalog for 20,000 users.
        settings += [f"data.path={rows}", "trainer.batch_size=128"]
    live([Life(settings, tmp_path, rows)], ranks=2)
