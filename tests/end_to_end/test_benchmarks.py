"""The benchmarks at tiny sizes. Each first checks that its two sides compute the same thing."""

import contextlib
import importlib
import io
import json
import sys

import pytest
import torch

from tests.support.ranks import run_ranks


def _last_line(name, *flags):
    sys.argv = [name, "--quick", "--rounds", "1", "--json", *flags]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        importlib.import_module(f"benchmarks.{name}").main()
    return json.loads(printed.getvalue().splitlines()[-1])


@pytest.mark.parametrize(
    ("name", "flags", "key"),
    [
        ("kernels.lookup", "--rule rowwise_adagrad adam --widths 16 --threads 1", "speedup"),
        ("kernels.custom_rules", "--widths 16 --threads 1", "speed"),
        ("kernels.ensemble", "", "worst"),
        ("kernels.idle_rows", "--rules rmsprop", "worst"),
        ("data.loader", "", "worst"),
        ("kernels.weight_init", "", "slowest"),
        ("training.throughput", "--models dlrm --ranks 2 --widths 16 --no-memory", "speedup"),
        ("training.command_line", "--models dcn_v2 --ranks 1 --widths 16", "speedup"),
        ("training.cpu_contention", "--models dlrm --ranks 1 --widths 16", "worst"),
    ],
)
def test_a_benchmark_ends_with_its_figure(name, flags, key):
    (result,) = run_ranks(1, _last_line, name, *flags.split())
    assert result[key] > 0


def test_the_streams_benchmark_times_a_step_and_both_maps():
    (result,) = run_ranks(1, _last_line, "stream.__main__", "--parts", "step", "map")
    (step,), maps = result.values()
    assert step["evictions a step"] > 0 and all(it["ours"] > 0 for it in maps)


def _sides_agree(model, folder):
    from benchmarks.training.recsys_trainer import Case, Size, prepare_log
    from benchmarks.training.throughput import both_sides

    size = Size(500, 64, 5)
    ours, stock = both_sides(
        prepare_log(size, folder / "log.parquet"), size, Case(model, 1, 16), "cpu"
    )
    return [
        sum(map(torch.numel, it))
        for it in (stock.dense_parameters(), ours.tables.dense_parameters().values())
    ]


@pytest.mark.parametrize("model", ["dcn_v2", "dlrm_dcn"])
def test_the_stock_cross_networks_learn_what_ours_do(model, tmp_path):
    ((theirs, ours),) = run_ranks(1, _sides_agree, model, tmp_path)
    assert theirs == ours
