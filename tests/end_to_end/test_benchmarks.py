"""The benchmarks at tiny sizes. Each first checks that its two sides compute the same thing."""

import contextlib
import importlib
import io
import json
import sys

import pytest

from tests.ranks import run_ranks


def _last_line(name, *flags):
    sys.argv = [name, "--quick", "--rounds", "1", "--json", *flags]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        importlib.import_module(f"benchmarks.{name}").main()
    return json.loads(printed.getvalue().splitlines()[-1])


@pytest.mark.parametrize(
    ("name", "flags", "key"),
    [
        ("kernel", "--rule rowwise_adagrad adam --widths 16 --threads 1", "speedup"),
        ("own_rules", "--widths 16 --threads 1", "speed"),
        ("ensemble", "", "worst"),
        ("first_weights", "", "slowest"),
        ("training", "--ranks 2 --widths 16 --no-memory", "speedup"),
    ],
)
def test_a_benchmark_ends_with_its_figure(name, flags, key):
    (result,) = run_ranks(1, _last_line, name, *flags.split())
    assert result[key] > 0


def test_the_streams_benchmark_times_a_step_and_both_maps():
    (result,) = run_ranks(1, _last_line, "stream.__main__", "--parts", "step", "map")
    (step,), maps = result.values()
    assert step["evictions a step"] > 0 and all(it["ours"] > 0 for it in maps)
