import contextlib
import io
import json
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from recsys.checkpoint.store import best_checkpoint
from recsys.training.device import on_device
from recsys.training.display import Display
from recsys.training.objectives.ranking import Ranking
from tests.support.ranks import run_ranks
from tests.support.runs import (
    assert_same_end,
    checkpoint_at,
    lines_of,
    run,
    steps_saved,
    tensors_of,
    write_log,
)

pytestmark = pytest.mark.quick
SCORES = [0.5, 0.9, 0.6, 0.7, 0.8, 0.1, 0.95, 0.2]


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return write_log(tmp_path_factory.mktemp("log") / "log.csv")


def _printing(*arguments, **keywords):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        return run(*arguments, **keywords), printed.getvalue()


def _with_given_scores(settings, root):
    evaluate, scores = Ranking.evaluate, iter(SCORES)

    def scored(self, module, batches, part):
        result = evaluate(self, module, batches, part)
        return replace(result, score=next(scores)) if part == "valid" else result

    more = ("trainer.eval_every=2", "trainer.max_steps=16", "checkpoint.keep=2")
    with mock.patch.object(Ranking, "evaluate", scored):
        early = run(settings, root / "early", *more, "trainer.patience=3")
        kept = steps_saved(root / "early")
        again = _printing(settings, root / "early", *more, "trainer.patience=3")
        patient = run(settings, root / "early", *more, "trainer.patience=5")
    return early, kept, again, patient, run(settings, root / "four", "trainer.max_steps=4")


def test_early_stopping_reports_the_best_point_and_keeps_its_checkpoint(settings, tmp_path):
    early, kept, (again, printed), patient, four = run_ranks(
        2, _with_given_scores, settings, tmp_path
    )[0]
    assert (early["steps"], early["best_step"], early["stopped_early"]) == (10, 4, True)
    assert (early["valid"], early["test"]) == (four["valid"], four["test"])
    assert kept == [4, 8, 10]
    assert again == early and "raise trainer.patience" in printed
    assert (patient["steps"], patient["best_step"]) == (16, 14)
    assert steps_saved(tmp_path / "early") == [14, 16]
    assert best_checkpoint(tmp_path / "early").step == 14


def _often_and_never(settings, root):
    settings = [*settings, "trainer.max_steps=7", "model.norm=batch"]
    settings += ["optimizer=ensemble_rowwise_adagrad", "optimizer.step_ema=2"]
    settings += ["optimizer.step_swap=2"]
    run(settings, root / "often", "trainer.eval_every=1", "trainer.log_every=1")
    run(settings, root / "never", "trainer.eval_every=100", "trainer.profile=true")


def test_evaluating_logging_saving_and_profiling_leave_the_weights_unchanged(settings, tmp_path):
    run_ranks(2, _often_and_never, settings, tmp_path)
    assert_same_end(tmp_path / "often", tmp_path / "never")


def _two_schedules(settings, root):
    plain = [*settings, "optimizer=sgd", "dense_optimizer=sgd", "trainer.log_every=1"]
    plain += ["checkpoint.every=1", "trainer.max_steps=2"]
    rates = ("optimizer.lr={}", "dense_optimizer.lr={}")
    run(plain, root / "low", *(r.format(0.25) for r in rates))
    run(plain, root / "warm", *(r.format(1.0) for r in rates), "schedule.warmup_steps=4")


def test_the_schedule_reaches_tables_and_dense_weights_on_the_right_step(settings, tmp_path):
    run_ranks(2, _two_schedules, settings, tmp_path)
    (low_1, low_2), (warm_1, warm_2) = (
        [tensors_of(checkpoint_at(tmp_path / name, step)) for step in (1, 2)]
        for name in ("low", "warm")
    )
    torch.testing.assert_close(warm_1, low_1)
    for key in (key for key in low_1 if key.startswith(("tables.", "dense."))):
        change = warm_2[key] - warm_1[key]
        assert change.abs().max() > 1e-5
        torch.testing.assert_close(change, 2 * (low_2[key] - low_1[key]), atol=1e-6, rtol=1e-4)

    first, second = (line for line in lines_of(tmp_path / "warm") if "train" in line)
    assert (first["train"]["lr_factor"], second["train"]["lr_factor"]) == (0.25, 0.5)
    change = warm_2["tables.user.weight"] - warm_1["tables.user.weight"]
    expected = {"touched_rows": change.any(1).sum().item(), "update_norm": change.norm().item()}
    assert second["tables"]["user"] == pytest.approx(expected, rel=1e-3)


def _stop_and_go_on(settings, folder):
    more = ("trainer.max_steps=12", "trainer.log_every=4", "trainer.profile=true")
    run(settings, folder, *more, signal_at=6)
    return _printing(settings, folder, *more)


def test_the_run_folder_and_the_output(settings, tmp_path):
    (summary, printed), (same, silence) = run_ranks(2, _stop_and_go_on, settings, tmp_path)
    assert summary == same == json.loads((tmp_path / "summary.json").read_text())
    assert (summary["steps"], summary["valid"]["rows"], summary["test"]["rows"]) == (12, 9, 9)
    assert (tmp_path / "config.yaml").exists() and "user" in (tmp_path / "plan.txt").read_text()
    assert silence == "" and "\x1b" not in printed
    assert re.search(r"step 10/12  loss 0\.\d+  [\d,]+ rows/s  [\d:]+ left", printed)

    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    losses = {line["step"]: line["train"]["loss"] for line in lines_of(tmp_path) if "train" in line}
    assert [event.step for event in events.Scalars("train/loss")] == [4, 5, 8, 10, 12]
    assert {e.step: e.value for e in events.Scalars("train/loss")} == pytest.approx(losses)

    phases, operators = (
        re.findall(r"ms +([\d.]+)%  (.+)", part) for part in printed.split("Operators with")
    )
    assert sum(float(share) for share, _ in phases) == pytest.approx(100, abs=0.5)
    assert {"waiting for data", "forward", "dense update"} <= {name for _, name in phases}
    assert len(operators) == 10
    for rank in (0, 1):
        trace = json.loads((tmp_path / "profile" / f"rank-{rank}.json").read_text())
        assert any(event.get("name") == "step: forward" for event in trace["traceEvents"])


def _both_precisions(settings, root):
    for precision in ("fp32", "bf16"):
        run(settings, root / precision, "trainer.max_steps=3", f"trainer.precision={precision}")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bf16_autocast_is_close_to_fp32_and_keeps_fp32_weights(settings, tmp_path, device):
    settings = [*settings, f"device={device}"]
    run_ranks(1, _both_precisions, settings, tmp_path, device=device)
    exact, rough = (lines_of(tmp_path / name)[0]["train"]["loss"] for name in ("fp32", "bf16"))
    assert rough != exact and rough == pytest.approx(exact, rel=0.02)
    assert {t.dtype for t in checkpoint_at(tmp_path / "bf16").tensors.values()} == {"float32"}


def _precisions_stored(settings, folder):
    for steps, more in enumerate((["trainer.precision=fp32"], [], ["trainer.precision=auto"]), 1):
        run(settings, folder, f"trainer.max_steps={steps}", *more)
        yield yaml.safe_load((folder / "config.yaml").read_text())["trainer"]["precision"]


def test_a_run_that_began_in_fp32_keeps_to_it_until_told_otherwise(settings, tmp_path):
    assert list(_precisions_stored(settings, tmp_path / "run")) == ["fp32", "fp32", "auto"]


def test_tf32_on_a_cpu_is_refused_before_a_run_folder_is_made(settings, tmp_path):
    (refusal,) = run_ranks(1, run, settings, tmp_path / "run", "trainer.precision=tf32")
    assert re.search(r"trainer\.precision.*tf32.*needs CUDA", str(refusal))
    assert not (tmp_path / "run").exists()


def test_a_run_with_no_validation_part_keeps_its_last_weights(settings, tmp_path):
    more = ("data.valid_fraction=0", "trainer.max_steps=3")
    (summary,) = run_ranks(1, run, settings, tmp_path, *more)
    assert "valid" not in summary and summary["test"]["rows"] == 9
    assert summary["best_step"] == best_checkpoint(tmp_path).step == 3


def _with_a_short_clock(settings, folder):
    with mock.patch("recsys.training.checkpoint_manager._MOST_SECONDS_UNSAVED", 0):
        run(settings, folder, "trainer.max_steps=3")


def test_a_long_epoch_is_saved_by_the_clock(settings, tmp_path):
    run_ranks(2, _with_a_short_clock, settings, tmp_path)
    assert steps_saved(tmp_path) == [1, 2, 3]


def test_a_terminal_gets_a_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    with contextlib.redirect_stdout(Terminal()) as screen, Display(0, 10, 5, False) as display:
        for step in range(1, 6):
            display.advance(step, loss=0.25, rows=100, seconds=0.05, pause=step == 5)
    assert "━" in screen.getvalue()
    assert "step 5/10  loss 0.2500  2,000 rows/s  0:00:00 left" in screen.getvalue()


@pytest.mark.gpu
def test_batches_reach_the_gpu_unchanged():
    from recsys.data import Dataset, Synthetic, prepare

    loader = Dataset(prepare(Synthetic(rows=2000), progress=False)).loader("valid", 32)
    for there, here in zip(on_device(loader, torch.device("cuda")), loader, strict=True):
        assert there.numbers.is_cuda and torch.equal(there.numbers.cpu(), here.numbers)
        assert torch.equal(there.ids.values().cpu(), here.ids.values())
