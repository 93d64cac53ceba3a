import json
from pathlib import Path

import pytest

from tests.run.jobs import SMALL, SMALL_DATA, commands

pytestmark = pytest.mark.services


def test_a_sweep_goes_to_a_store_and_a_run_continues_by_its_config_there(bucket):
    sweep = [
        "train",
        "-m",
        *SMALL,
        *SMALL_DATA,
        "trainer.max_steps=2",
        f"hydra.sweep.dir={bucket}/s",
    ]
    longer = ["train", f"experiment={bucket}/s/0/config.yaml", "trainer.max_steps=3"]
    [results] = commands(1, sweep, longer)
    assert [status for status, _, _ in results] == [0, 0], results
    assert json.loads((bucket / "s/sweep.json").read_text())["winner"] == "0"
    assert f"Continuing {bucket}/s/0 from step 2" in results[1][1]
    assert not list(Path().glob("s3*"))
