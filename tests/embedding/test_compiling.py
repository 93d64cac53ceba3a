"""The Triton kernels compile for each kind of GPU, once a run, into the instructions meant."""

import json
import os
import re
import subprocess
import sys

import pytest

from recsys.optim.tracing import trace
from tests.support.own_rules import rule_of

pytestmark = pytest.mark.simulated
compiling = pytest.importorskip("tests.embedding.compiling", exc_type=ModuleNotFoundError)

OF_IDS = {"list_uses", "follow_order"}
SUMMING = {*OF_IDS, "sum_chunks", "update"}


def _compiled(architecture, cases):
    said = subprocess.run(
        [sys.executable, "-m", compiling.__name__, str(architecture), cases],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert said.returncode == 0, said.stderr
    result = json.loads(said.stdout)
    assert result["compiled_later"] == []
    return result["kernels"]


@pytest.mark.parametrize("architecture", [75, 80, 90, 100])
def test_every_kernel_compiles_to_exact_arithmetic(architecture):
    compiled = _compiled(architecture, "rules")
    for case, (width, pooled, *_) in compiling.CASES.items():
        kernels = compiled[case]
        assert {kernel["name"] for kernel in kernels} == {*SUMMING, "pool" if pooled else "gather"}
        for kernel in kernels:
            used = " ".join(kernel["instructions"])
            assert kernel["target"].startswith(f"sm_{architecture}") and "ld.global" in used
            assert kernel["shared"] <= 48 << 10
            # Atomic sums have no fixed order, and approximate results differ from a CPU's.
            assert not re.search(r"\b(atom|red)\.|approx|div\.full", used), case
            # The logarithm is a library's polynomial, which is written with them.
            assert "fma.rn.f32" not in used or case == "every operation", case
            if width == 128 and kernel["name"] in ("pool", "update"):
                assert "ld.global.v4" in used and "st.global.v4" in used
                assert kernel["barriers"] <= 1 and kernel["registers"] <= 96, (case, kernel)


def test_at_every_width_kernels_are_lean_and_move_rows_in_the_widest_loads():
    compiled = _compiled(90, "widths")
    for case, (width, *_) in compiling.WIDTH_CASES.items():
        for kernel in compiled[case]:
            facts = {key: it for key, it in kernel.items() if key != "instructions"} | {"of": case}
            # 128 registers leave room for 16 warps on a multiprocessor, and 96 for 21.
            assert kernel["registers"] <= (96 if width % 4 == 0 and width <= 2048 else 128), facts
            assert kernel["spilled"] <= 16, facts
            assert kernel["warps"] == 1 or width > 256 or kernel["name"] in OF_IDS, facts
            # The update has one before its stores. Across warps, a row's sum takes two more.
            allowed = (kernel["name"] == "update") + 2 * (width > 256 and "adagrad" in case)
            assert kernel["barriers"] <= allowed, facts
            # Rows lie end to end, so they are aligned to 16 bytes only if 4 divides the width.
            if width % 2 == 0 and kernel["name"] not in OF_IDS:
                used, lanes = " ".join(kernel["instructions"]), 2 if width % 4 else 4
                assert f"ld.global.v{lanes}.b32" in used, facts
                assert f"st.global.v{lanes}.b32" in used, facts


def test_the_cases_use_every_operation():
    from recsys.kernels.rules.for_triton import _EXPRESSIONS

    program = trace(rule_of(compiling.every_operation), 21)
    assert {program.nodes[index][0] for index in program.needed} >= {*_EXPRESSIONS}


@pytest.mark.parametrize("architecture", [75, 90])
def test_the_dense_layers_kernels_compile_with_no_atomic_sum(architecture):
    for case, kernels in _compiled(architecture, "layers").items():
        assert len(kernels) == 6
        for kernel in kernels:
            used = " ".join(kernel["instructions"])
            assert not re.search(r"\b(atom|red)\.", used) and kernel["shared"] <= 64 << 10, kernel
            rounds = "tf32" in case and kernel["name"] in ("_attend", "_differentiate")
            assert ("tf32" in used) == (rounds and architecture >= 80), (case, kernel["name"])
