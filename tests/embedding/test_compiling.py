"""The Triton kernels compile for each kind of GPU, once a run, into the instructions meant."""

import json
import os
import re
import subprocess
import sys

import pytest

from recsys.optim.tracing import trace
from tests.optim.own_rules import rule_of

pytestmark = pytest.mark.simulated
compiling = pytest.importorskip("tests.embedding.compiling", exc_type=ModuleNotFoundError)

SUMMING = {"list_uses", "follow_order", "sum_chunks", "update"}


@pytest.mark.parametrize("architecture", [80, 90, 100])
def test_every_kernel_compiles(architecture):
    said = subprocess.run(
        [sys.executable, "-m", compiling.__name__, str(architecture)],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert said.returncode == 0, said.stderr
    result = json.loads(said.stdout)
    assert result["compiled_later"] == []
    for case, (width, pooled, *_) in compiling.CASES.items():
        kernels = result["kernels"][case]
        assert {kernel["name"] for kernel in kernels} == {*SUMMING, "pool" if pooled else "gather"}
        for kernel in kernels:
            used = " ".join(kernel["instructions"])
            assert kernel["target"].startswith(f"sm_{architecture}") and kernel["cubin"]
            assert kernel["shared"] <= 48 << 10
            # Atomic sums have no fixed order, and approximate results differ from a CPU's.
            assert not re.search(r"\b(atom|red)\.|approx|div\.full", used)
            if width == 128 and kernel["name"] in ("pool", "update"):
                assert "ld.global.v4" in used and "st.global.v4" in used


def test_the_cases_use_every_operation():
    from recsys.kernels.rules.for_triton import _EXPRESSIONS

    program = trace(rule_of(compiling.every_operation), 21)
    assert {program.nodes[index][0] for index in program.needed} >= {*_EXPRESSIONS}
