"""A model's life: train, stop, continue on other ranks, evaluate, export, serve, warm-start."""

import contextlib
import io
import json
import math
import re
import signal
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch

import recsys
from recsys import distributed
from recsys.app.scoring import evaluate, export, predict
from recsys.app.training import open_trainer
from recsys.data.cache import remove_entry
from recsys.inference.publishing import Publisher
from recsys.models.outputs import evaluating
from recsys.optim.lazy import Lazy
from recsys.runs.data_note import DataNote
from recsys.serving import predicting
from recsys.serving.served import Served
from recsys.storage.moving import arrow_file
from recsys.training.checkpoint_manager import CheckpointManager
from tests.support.ranks import run_ranks
from tests.support.runs import SignalledStep, config_of
from tests.support.servers import serving_in_thread

STOP, END = 3, 5


@dataclass(frozen=True)
class Life:
    settings: list
    folder: Path
    rows: Path
    """The raw file that is scored at every stage."""
    own_class: type | None = None
    rows_are_the_test_part: bool = False
    device: str = "cpu"

    @property
    def model_class(self):
        return self.own_class and f"{self.own_class.__module__}.{self.own_class.__name__}"

    @property
    def metrics(self):
        """The classes of the run's own, by name."""
        return dict(re.findall(r"metrics\.(\S+)\._target_=(\S+)", " ".join(self.settings)))

    def moved(self, old, new):
        """With all that was below `old` below `new`."""
        settings = [it.replace(str(old), str(new)) for it in self.settings]
        folder, rows = (new / it.relative_to(old) for it in (self.folder, self.rows))
        return replace(self, settings=settings, folder=folder, rows=rows)

    def open(self, run, *more):
        short = [f"trainer.max_steps={END}", "trainer.eval_every=2", "trainer.patience=null"]
        short += [f"device={self.device}"] * (self.device != "cpu")
        return open_trainer(config_of(self.settings, self.folder / run, *short, *more))


def live(lives, ranks, launch=run_ranks):
    """Several lives share each launch, which costs more than any of their stages."""
    other = 2 if ranks == 1 else 1
    launches = [(ranks, _train_and_stop), (other, _go_on), (ranks, _use), (other, _serve)]
    stages = [launch(size, each, stage, lives, deadline=500)[0] for size, stage in launches]
    for life, *found in zip(lives, *stages, strict=True):
        with _named(life):
            _check({name: value for stage in found for name, value in stage.items()}, life)


def _check(found, life):
    trained = found["trained"]
    assert np.isfinite(trained).all() and len(trained) > 10
    close = {"rtol": 2e-5, "atol": 2e-6}
    np.testing.assert_allclose(found["continued"], found["stopped"], **close)
    for stage in ("from the run", "from the export", "scorer", "warm"):
        np.testing.assert_allclose(found[stage], trained, **close, err_msg=stage)
    assert found["notes"] == [], "it must be served without torch"
    within = {"rtol": 0, "atol": 1e-5 * max(1, np.abs(trained).max())}
    published = ["published"] * any(it.startswith("export.") for it in life.settings)
    for stage in (
        "from the export",
        "without torch",
        "scorer",
        "row by row",
        "over HTTP",
        *published,
    ):
        np.testing.assert_allclose(found[stage], found["from the run"], **within, err_msg=stage)
    # Ranks sum in another order, which may tip a bf16 rounding. Lost state does far more.
    moved, apart = (np.linalg.norm(found["unbroken"] - found[it]) for it in ("stopped", "last"))
    assert apart <= 0.02 * moved + 1e-5
    summary = found["summary"]
    assert summary["steps"] == END and found["warm steps"] == summary["best_step"] + 1
    assert math.isfinite(found["warm loss"])
    measured = {part: summary[part] for part in ("valid", "test") if part in summary}
    assert found["evaluated"].keys() == measured.keys()
    for part, metrics in measured.items():
        assert found["evaluated"][part] == pytest.approx(metrics, rel=1e-4, abs=1e-5)
    if life.rows_are_the_test_part:
        # An export knows nothing of the run's own metrics, and a stream's has no test events.
        tested = summary.get("test_frozen" if "progressive" in summary else "", measured["test"])
        ours = {name: value for name, value in tested.items() if name not in life.metrics}
        assert found["export evaluated"] == pytest.approx(ours, rel=1e-4, abs=1e-5)


@contextlib.contextmanager
def _named(life):
    try:
        yield
    except BaseException as error:
        error.add_note(f"In the life of: {' '.join(life.settings)}")
        raise


def each(stage, lives):
    found = []
    for life in lives:
        quiet = io.StringIO()
        with _named(life), contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
            found.append(stage(life))
    return found


def _scores_in_training(trainer, life):
    """What the model gives while it has its optimizer, past all that scoring does."""
    events, sharded, scores = getattr(trainer.data, "events", None), trainer.step.model, []
    encoder = events.stored() if events else trainer.data.encoder
    with evaluating(sharded) as device, trainer.step.average.in_place():
        for encoded in encoder.read(life.rows):
            for batch in encoded.batches(
                len(encoded), distributed.rank(), distributed.world_size()
            ):
                outputs = distributed.gather_rows(sharded(batch.to(device)))[: batch.total_rows]
                scores.append(sharded.module.scores_from_outputs(outputs))
    return torch.cat(scores).cpu().numpy()


def predicted(life, source):
    output = life.folder / f"{Path(source).name}.parquet"
    how = {"model_class": life.model_class, "device": life.device}
    predict(life.folder / source, life.rows, output, **how)
    return np.stack(pyarrow.parquet.read_table(arrow_file(output)).columns, axis=1)


def predicted_without_torch(life, source):
    predicting.predict(
        life.folder / source, life.rows, output := life.folder / "light.parquet", (), False
    )
    return np.stack(pyarrow.parquet.read_table(arrow_file(output)).columns, axis=1)


class _Reached(Exception):
    pass


def _fit_up_to(trainer, last):
    """Leave `fit` right after step `last`, before it loads the best weights. Returns the loss."""
    take = trainer.step.take

    def take_or_leave(number, *batches, **options):
        loss, vote = take(number, *batches, **options)
        if number == last:
            raise _Reached(loss.read())
        return loss, vote

    with mock.patch.object(trainer.step, "take", take_or_leave), pytest.raises(_Reached) as reached:
        trainer.fit()
    return reached.value.args[0]


def _train_and_stop(life):
    with life.open("run") as trainer:
        trainer.step = SignalledStep(trainer.step, STOP, signal.SIGTERM)
        with pytest.raises(SystemExit):
            trainer.fit()
        stopped = _scores_in_training(trainer, life)
        # The same model goes on in memory, and must leave the next job its checkpoint at STOP.
        with mock.patch.object(CheckpointManager, "save"), mock.patch.object(Publisher, "publish"):
            _fit_up_to(trainer, END)
        unbroken = _scores_in_training(trainer, life)
    # The run must go on with what it has stored itself.
    if trainer.step.loader is not None:
        distributed.on_rank_zero(lambda: remove_entry(DataNote.read(trainer.folder.path).folder))
    return {"stopped": stopped, "unbroken": unbroken}


def _go_on(life):
    with life.open("run") as trainer:
        assert trainer.step.tables.step == STOP
        return {
            "continued": _scores_in_training(trainer, life),
            "summary": trainer.fit(),
            "trained": _scores_in_training(trainer, life),
        }


def _use(life):
    run, how = life.folder / "run", {"model_class": life.model_class, "device": life.device}
    found = {"evaluated": evaluate(run, metric_classes=[*life.metrics.values()], **how)}
    export(run, life.folder / "export", **how)
    with life.open("warm", f"init_from={run}", "trainer.restart_tables=null") as trainer:
        found["warm"], rounded = _scores_in_training(trainer, life), _rounded_tables(trainer)
        found["warm loss"] = _fit_up_to(trainer, 1)
        found["warm steps"] = trainer.step.tables.step
    if rounded:
        with life.open(
            "warm in fp32", f"init_from={run}", "trainer.restart_tables=null", "dtype=fp32"
        ) as trainer:
            found["warm"] = _scores_in_training(trainer, life)
            for name, weights in rounded.items():
                assert torch.equal(trainer.step.tables.gather(name).bfloat16().float(), weights)
    return found


def _rounded_tables(trainer):
    """An average, or a row after a penalty's idle steps, has more digits than bf16 can store."""
    tables = trainer.step.tables
    return {
        name: tables.gather(name)
        for name, it in tables.options.items()
        if it.dtype.weights == "bf16" and isinstance(it.rule, Lazy) and it.rule.changes_reads(False)
    }


def _as_a_request(life, exported, labels=False):
    """The file's cells, as JSON can hold them."""
    served = Served.open(exported)
    needed = [
        name for name, column in served.inputs.items() if column.required or column.kind == "time"
    ]
    needed = served.live.log_columns if labels else needed
    table = pa.concat_tables(piece.kept for piece in served.encoder.read(life.rows, keep=needed))
    return json.loads(json.dumps(table.to_pylist(), default=str))


def _serve(life):
    exported = life.folder / "export"
    scorer = recsys.Scorer.load(exported)
    served, rows = scorer.score(life.rows), _as_a_request(life, exported)
    follower = recsys.Scorer.load(exported)
    with tempfile.TemporaryDirectory() as events:
        with serving_in_thread(exported, "--events", events) as client:
            over_http = client.answer("/score", rows=rows)["scores"]
            client.answer("/events", rows=_as_a_request(life, exported, labels=True))
            after_events = client.answer("/score", rows=rows)["scores"]
        follower.observe(events)
    np.testing.assert_allclose(after_events, follower.score(rows), rtol=1e-5, atol=1e-6)
    found = {
        "from the run": predicted(life, "run"),
        "last": predicted(life, f"run/checkpoints/step-{END:09d}"),
        "from the export": predicted(life, "export"),
        "without torch": predicted_without_torch(life, "export"),
        "scorer": served.reshape(len(served), -1),
        "row by row": np.reshape([scorer.score([row]) for row in rows], (len(rows), -1)),
        "over HTTP": np.reshape(over_http, (len(rows), -1)),
        "notes": Served.open(exported).notes,
    }
    if (life.folder / "run/export").exists():
        found["published"] = predicted(life, "run/export")
    if life.rows_are_the_test_part:
        how = {"model_class": life.model_class, "device": life.device}
        found["export evaluated"] = evaluate(exported, life.rows, **how)
    return found
