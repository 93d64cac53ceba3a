"""`trainer.compile`: one graph for each model, with the results of none."""

import contextlib
import io
import itertools
import os
import signal
from unittest import mock

import pytest
import torch

from recsys.app.training import open_trainer
from recsys.errors import UserError
from recsys.training import compiling
from tests.life_cycle import own
from tests.life_cycle.axes import AXES, PLAIN, settings_of, write_files
from tests.support.pretend_cuda.launching import run_on_pretend_gpus
from tests.support.ranks import run_ranks
from tests.support.runs import assert_same_end, config_of, run, steps_saved

_MORE = {
    "dcn_v2": ["model.dropout=0.2", "model.norm=batch"],
    "dlrm": ["trainer.micro_batches=2"],
    "deepfm": ["trainer.precision=bf16"],
    "two_tower": ["model.negatives=4", "model.dropout=0.2"],
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    write_files(folder := tmp_path_factory.mktemp("files"))
    return folder


def _losses(settings, folder):
    """Of 12 steps with and without it, then the graphs that were compiled, and their runs."""
    graphs, runs, losses = [], [], []

    def counted(graph, inputs):
        graphs.append(compiled := torch._dynamo.lookup_backend("aot_eager")(graph, inputs))
        return lambda *arguments: runs.append(None) or compiled(*arguments)

    for it in ("true", "false"):
        config = config_of(settings, folder / it, f"trainer.compile={it}")
        with (
            mock.patch.object(compiling, "compile_graph", counted),
            open_trainer(config) as trainer,
        ):
            batches = list(trainer.step.batches(0, 12))
            losses.append([trainer.step.take(*each)[0].read() for each in batches])
    short = sum(b.choices is None and b.total_rows < 10 for _, b, _ in batches)
    return losses, len(graphs), len(runs) // trainer.step.settings.micro_batches + short


def _of_each(models, files, folder, *more):
    found = {}
    for model in models:
        settings = settings_of(PLAIN | {"model": model, "feature": "list"}, files)
        with contextlib.redirect_stdout(io.StringIO()):
            found[model] = _losses([*settings, *_MORE.get(model, []), *more], folder / model)
    return found


@pytest.mark.parametrize(
    ("ranks", "models"), [(1, AXES["model"]), (2, ["dcn_v2", "two_tower", "sasrec"])]
)
def test_every_model_is_one_graph_that_all_full_steps_take(ranks, models, files, tmp_path):
    for found in run_ranks(ranks, _of_each, models, files, tmp_path, deadline=400):
        for model, ((compiled, plain), graphs, steps) in found.items():
            assert compiled == pytest.approx(plain, rel=1e-3 if model == "deepfm" else 1e-5), model
            # Sequences this short sometimes fill one block, and sometimes more.
            assert 1 <= graphs <= 1 + (model in ("sasrec", "hstu")) and steps == 12, model


@pytest.mark.simulated
def test_on_the_pretend_gpu_too(files, tmp_path):
    (found,) = run_on_pretend_gpus(
        1, _of_each, ["dcn_v2", "sasrec"], files, tmp_path, "device=cuda"
    )
    for (compiled, plain), graphs, steps in found.values():
        assert compiled == pytest.approx(plain, rel=1e-5) and graphs >= 1 and steps == 12


class Branching(own.Ranker):
    def forward(self, batch):
        return super().forward(batch) * (2 if batch.labels.sum() > 3 else 1)


def test_a_model_that_is_no_graph_is_refused_by_the_settings_name(files, tmp_path):
    settings = settings_of(PLAIN | {"model": "custom"}, files)
    settings += ["model._target_=tests.training.test_compiling.Branching", "trainer.compile=true"]
    (end,) = run_ranks(1, run, settings, tmp_path / "run")
    assert isinstance(end, UserError) and "trainer.compile" in str(end) and "branch" in str(end)
    assert "batch.labels.sum() > 3" in str(end)


def _with_a_compiler_that_fails(settings, folder, failures):
    tries = itertools.count()

    def compile_graph(graph, inputs):
        if next(tries) < failures:
            os.kill(os.getpid(), signal.SIGINT if failures == 1 else 0)
            raise OSError("no g++")
        return graph

    with mock.patch.object(compiling, "compile_graph", compile_graph):
        return run(settings, folder)


def test_a_signal_that_ends_the_compiler_too_still_saves_the_run(files, tmp_path):
    settings = [*settings_of(PLAIN, files), "trainer.compile=true"]
    (end,) = run_ranks(1, _with_a_compiler_that_fails, settings, tmp_path / "once", 1)
    assert isinstance(end, SystemExit) and steps_saved(tmp_path / "once") == [1]
    (end,) = run_ranks(1, _with_a_compiler_that_fails, settings, tmp_path / "always", 9)
    assert "the compiler failed" in str(end) and "no g++" in str(end)


def _run_with_cache(settings, folder, cache, signal_at):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    no_miss = {"_MISSES_TO_TELL": 1, "warn": mock.Mock(side_effect=AssertionError("no graph"))}
    with mock.patch.multiple(compiling, **no_miss):
        return run(settings, folder, signal_at=signal_at, number=signal.SIGTERM)


@pytest.mark.pairs
def test_with_inductor_a_run_whose_sizes_vary_continues_bit_for_bit(files, tmp_path):
    settings = settings_of(PLAIN | {"model": "din"}, files)
    settings += ["trainer.compile=true", "trainer.batch_size=64", "trainer.max_steps=6"]
    settings += ["model.dropout=0.2", "model.hidden=[8]", "model.attention=[4]"]
    for name, cache, signal_at in (("calm", "a", None), ("broken", "a", 1), ("broken", "b", None)):
        (end,) = run_ranks(
            1, _run_with_cache, settings, tmp_path / name, tmp_path / cache, signal_at, deadline=400
        )
        assert isinstance(end, SystemExit if signal_at else dict), end
    assert_same_end(tmp_path / "calm", tmp_path / "broken")
