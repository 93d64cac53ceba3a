"""Whole lives on a GPU that two ranks share, with no CUDA kernels in FBGEMM."""

from dataclasses import replace
from functools import partial

import pytest

from tests.life_cycle.axes import PLAIN, life_of
from tests.life_cycle.stages import live
from tests.support.pretend_cuda.launching import run_on_pretend_gpus
from tests.support.ranks import run_on_gpus

CASES = {
    "ensemble": {"optimizer": "ensemble_rowwise_adagrad", "sharding": "row_wise"},
    "din": {"model": "din", "sharding": "column_wise", "placement": "host"},
    "sasrec": {"model": "sasrec", "label": "none", "sharding": "table_wise"},
    "growing": {"vocabulary": "lru", "feature": "list", "sharding": "data_parallel"},
}


@pytest.mark.parametrize(
    "launch",
    [
        pytest.param(run_on_gpus, marks=pytest.mark.gpu, id="cuda"),
        pytest.param(
            partial(run_on_pretend_gpus, bare=True), marks=pytest.mark.simulated, id="pretend"
        ),
    ],
)
def test_a_row_has_one_score_all_through_a_life_on_a_gpu(launch, files, tmp_path):
    lives = [
        life_of(PLAIN | {"backend": "triton"} | case, files, tmp_path / name)
        for name, case in CASES.items()
    ]
    live([replace(life, device="cuda") for life in lives], 2, launch)
