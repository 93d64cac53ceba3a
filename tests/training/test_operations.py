"""How many operations a step starts on a GPU. Each costs the host some microseconds."""

import numpy as np
import pytest

from tests.support.pretend_cuda.launching import run_on_pretend_gpus
from tests.support.pretend_cuda.operations import counting_operations
from tests.support.pretend_cuda.waits import worst_step

pytestmark = pytest.mark.simulated

IDS = [f"c{number}" for number in range(26)]
_CLICKS = ["data.label=y", f"data.ids=[{','.join(IDS)}]", "data.numbers=[x]"]
_EVENTS = ["data.user=c0", "data.item=c1", "data.time=time", "data.sequence=before"]
_EVENTS += ["data.features.before={kind:history,max_length:50}", "data.repeats=true"]
# Ranks, settings and the most operations.
CASES = {
    "default": (1, _CLICKS, 70),
    "three widths": (1, [*_CLICKS, "tables.c1*.dim=8", "tables.c2*.dim=32"], 89),
    "dropout and batch norm": (1, [*_CLICKS, "model.dropout=0.1", "model.norm=batch"], 86),
    "table_wise": (2, [*_CLICKS, "sharding=table_wise"], 101),
    "data_parallel": (2, [*_CLICKS, "sharding=data_parallel"], 126),
    "sasrec": (1, [*_EVENTS, "model=sasrec"], 179),
    "hstu": (1, [*_EVENTS, "model=hstu"], 153),
}


def operations_of(case, folder):
    ranks, settings, _ = CASES[case]
    rng, log = np.random.default_rng(0), folder / "log.csv"
    rows = np.column_stack([rng.integers(2, size=400), rng.integers(12, size=(400, 27))])
    rows = np.column_stack([rows, 1_700_000_000 + 1000 * np.arange(400)])
    np.savetxt(log, rows, "%d", ",", header=",".join(["y", "x", *IDS, "time"]), comments="")
    settings = ["data=file", f"data.path={log}", "data.infer=false", "backend=triton", *settings]
    arguments = settings, folder / "run", False, counting_operations
    return max(run_on_pretend_gpus(ranks, worst_step, *arguments), key=lambda it: it.total())


@pytest.mark.parametrize("case", CASES)
def test_a_step_starts_few_operations(case, tmp_path):
    found = operations_of(case, tmp_path)
    assert 20 < found.total() <= CASES[case][2], found.most_common()
