"""`export.every`: a base and its deltas must score as a full export of the same step."""

import json
import os
import shutil
import signal
from unittest import mock

import numpy as np
import pyarrow.csv
import pytest

import recsys
from recsys import distributed
from recsys.app.scoring import export, predict
from recsys.app.training import open_trainer
from recsys.embedding.shard import RowList, Shard
from recsys.errors import UserError
from recsys.inference.changes import Changes
from recsys.serving.deltas import Delta, DeltaIndex
from recsys.serving.served import Served
from recsys.training import streaming
from tests.support.ranks import run_ranks
from tests.support.runs import checkpoint_at, config_of, flip_a_bit, write_log
from tests.support.servers import serving, serving_in_thread, until
from tests.support.stream_logs import HEADER, lines, settings_for, stream, write_files

ENSEMBLE = ["optimizer=ensemble_rowwise_adagrad", "optimizer.step_ema=1", "optimizer.step_swap=2"]
ROWS = pyarrow.csv.read_csv(pyarrow.py_buffer((HEADER + lines(0, 40) + lines(40, 40)).encode()))
ROWS = ROWS.drop_columns("y").to_pylist()


def _keeping_copies(settings, folder):
    """Train, and copy the export to `at-STEP` after each publication."""
    with open_trainer(config_of(settings, folder / "run")) as trainer:
        publish = trainer._publisher.publish

        def and_copy(step):
            publish(step)
            if distributed.rank() == 0:
                shutil.rmtree(folder / f"at-{step}", ignore_errors=True)
                shutil.copytree(folder / "run/export", folder / f"at-{step}")

        trainer._publisher.publish = and_copy
        return trainer.fit()


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    write_files(folder / "log", [16] * 4)
    settings = [*settings_for(folder / "log"), *ENSEMBLE, "sharding=row_wise", "data.min_count=1"]
    settings += ["tables.item.optimizer=adagrad", "tables.item.sharding=column_wise"]
    settings += ["model.norm=batch", "export.every=1", "export.full_every=6", "checkpoint.every=1"]
    run_ranks(2, _keeping_copies, [*settings, "checkpoint.keep=9"], folder)
    return folder


def scores(export):
    return Served.open(export).score(ROWS).scores[:, 0]


def test_a_full_export_comes_now_and_then_and_deltas_between(published):
    indexes = [DeltaIndex.read(published / f"at-{step}") for step in range(1, 9)]
    assert [len(index.deltas) for index in indexes] == [0, 1, 2, 3, 4, 5, 0, 1]
    last = Delta.from_bytes(indexes[5].content(published / "at-6", 4))
    assert 0 < len(last.tables["item"].rows) <= 8 and last.keys.keys() == {"user"}


def test_base_and_deltas_are_a_full_export_of_their_step(published, tmp_path):
    export(checkpoint_at(published / "run", 6).folder, tmp_path / "full", device="cpu")
    full, patched = Served.open(tmp_path / "full"), Served.open(published / "at-6")
    for name, rows in (("user", 10), ("item", 20)):
        ours, theirs = (it.export.weights.table(name, (rows, 8), False) for it in (patched, full))
        np.testing.assert_allclose(
            ours.rows(np.arange(rows)), theirs.rows(np.arange(rows)), atol=1e-8
        )
    found, wanted = patched.score(ROWS), full.score(ROWS)
    assert found.unknown == wanted.unknown and found.unknown["user"]
    np.testing.assert_allclose(found.scores, wanted.scores, atol=1e-6)
    for step in (3, 8):
        for name, source in (
            ("a", published / f"at-{step}"),
            ("b", checkpoint_at(published / "run", step).folder),
        ):
            predict(source, published / "log", tmp_path / f"{name}.csv", device="cpu")
        a, b = (pyarrow.csv.read_csv(tmp_path / f"{it}.csv")["score"].to_numpy() for it in "ab")
        np.testing.assert_allclose(a, b, atol=1e-6)


FAULTS = {
    "gone": lambda deltas, other: (deltas / "000002.npz").unlink(),
    "last gone": lambda deltas, other: (deltas / "000003.npz").unlink(),
    "damaged": lambda deltas, other: flip_a_bit(deltas / "000002.npz", 300),
    "no index": lambda deltas, other: (deltas / "index.json").unlink(),
    "of another base": lambda deltas, other: shutil.copytree(other, deltas, dirs_exist_ok=True),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_missing_or_damaged_delta_is_noticed(fault, published, tmp_path):
    shutil.copytree(published / "at-4", tmp_path / "export")
    FAULTS[fault](tmp_path / "export/deltas", published / "at-8/deltas")
    with pytest.raises(UserError, match=r"deltas.* is damaged or missing"):
        recsys.Scorer.load(tmp_path / "export")


def _serves(client, export):
    wanted = scores(export)
    return lambda: np.allclose(
        client.answer("/score", rows=ROWS)["scores"], wanted, atol=1e-9, rtol=0
    )


def test_a_server_follows_and_keeps_its_model_past_a_bad_delta(published, tmp_path):
    live = shutil.copytree(published / "at-1", tmp_path / "live")
    with serving_in_thread(live, "--watch-seconds", 0.02) as client:
        DeltaIndex.read(published / "at-3").copy(published / "at-3", live)
        until(_serves(client, published / "at-3"))
        shutil.copyfile(published / "at-5/deltas/000004.npz", live / "deltas/000004.npz")
        DeltaIndex.read(published / "at-5").write(live)
        until(lambda: client.metric("recsys_export_stale") == 1)
        assert _serves(client, published / "at-3")()
        shutil.copyfile(published / "at-5/deltas/000003.npz", live / "deltas/000003.npz")
        until(_serves(client, published / "at-5"))
        live.rename(tmp_path / "old")
        shutil.copytree(published / "at-8", tmp_path / "new").rename(live)
        until(_serves(client, published / "at-8"))


def test_all_workers_follow(published, tmp_path):
    live = shutil.copytree(published / "at-2", tmp_path / "live")
    with serving(live, "--workers", 2, "--watch-seconds", 0.02) as client:
        client.headers["Connection"] = "close"
        DeltaIndex.read(published / "at-4").copy(published / "at-4", live)
        serves = _serves(client, published / "at-4")
        until(lambda: all(serves() for _ in range(10)))


def test_a_run_ends_by_publishing_its_best_weights_and_mends_a_lost_delta(tmp_path):
    settings = [
        *write_log(tmp_path / "log.csv"),
        "model=two_tower",
        "data.user=user",
        "data.item=item",
    ]
    settings = [it for it in settings if not it.startswith(("model.", "data.label"))]
    settings += [
        "data.ignore=[y]",
        "data.valid_fraction=0",
        "trainer.max_steps=11",
        "trainer.epochs=4",
        "export.every=3",
        f"export.path={tmp_path}/live",
    ]
    with open_trainer(config_of(settings, tmp_path / "run", "optimizer.lr=1")) as trainer:
        publish = trainer._publisher.publish

        def and_lose(step):
            publish(step)
            if step == 6 and trainer._progress.step == 6:
                (tmp_path / "live/deltas/000001.npz").unlink()

        trainer._publisher.publish = and_lose
        best = trainer.fit()["best_step"]
    assert json.loads((tmp_path / "live/model.json").read_text())["step"] == 9
    assert DeltaIndex.read(tmp_path / "live").deltas[-1].step == best
    export(tmp_path / "run", tmp_path / "full", device="cpu")
    ours, theirs = (
        recsys.Scorer.load(tmp_path / it).recommend({"user": "id1"}) for it in ("live", "full")
    )
    assert ours["item"] == theirs["item"]
    np.testing.assert_allclose(ours["score"], theirs["score"], atol=1e-5)


def test_a_folder_that_is_no_export_is_left_alone(tmp_path):
    write_files(tmp_path / "log", [16])
    error, steps = stream(
        settings_for(tmp_path / "log"), tmp_path / "run", f"export.path={tmp_path}/log"
    )
    assert "exists already" in str(error) and not steps and (tmp_path / "log/part-0.csv").exists()


def test_a_failed_publication_is_tried_again_while_the_stream_waits(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "_LOOKS_BETWEEN_TRIES", 2)
    monkeypatch.setattr("recsys.data.stream.arrivals.QUIET_SECONDS", 0.0)
    write_files(tmp_path / "log", [16])
    more, tries = ["data.follow=true", "export.every=100"], []
    with open_trainer(config_of(settings_for(tmp_path / "log"), tmp_path / "run", *more)) as run:
        publish = run._publisher.publish

        def fail_twice(step):
            tries.append(step)
            if len(tries) < 3:
                raise UserError("The disk is full.")
            publish(step)
            os.kill(os.getpid(), signal.SIGTERM)

        run._publisher.publish = fail_twice
        with pytest.raises(SystemExit):
            run.fit()
    assert tries == [2, 2, 2]
    assert json.loads((tmp_path / "run/export/model.json").read_text())["step"] == 2


def _rows_read_and_changed(settings, folder):
    """At each step: the rows that were read to find the changes, and whether those are right."""
    with open_trainer(config_of(settings, folder)) as trainer:
        step, found = trainer.step, []
        changes = Changes(step.tables, step.maps)
        changes.rows()
        for arguments in step.batches(0, 4):
            before = step.tables.gather("item")
            step.take(*arguments)
            if arguments[0] == 3:
                step.tables.start_over()
            with mock.patch.object(
                Shard, "present", autospec=True, side_effect=Shard.present
            ) as it:
                rows = changes.rows()["item"].tolist()
            read = [call.args[1] for call in it.call_args_list if call.args[0].table == "item"]
            count = sum(len(its) if isinstance(its, RowList) else its.stop for its in read)
            moved = (step.tables.gather("item") != before).any(1).nonzero()[:, 0].tolist()
            found.append((count, rows == moved))
        return found


def _changes_of_a_frozen_table(settings, folder):
    with open_trainer(config_of(settings, folder)) as trainer:
        step, changes = trainer.step, Changes(trainer.step.tables, trainer.step.maps)
        changes.rows()
        before = step.tables.gather("item")
        step.take(*next(step.batches(0, 1)))
        moved = (step.tables.gather("item") != before).any(1).nonzero()[:, 0]
        return changes.rows()["item"].tolist(), moved.tolist()


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_row_given_to_a_new_id_is_published_though_no_step_updates_it(dtype, tmp_path):
    settings = [*write_log(tmp_path / "log.csv"), "data.vocabulary=growing", f"dtype={dtype}"]
    settings += ["tables.item.frozen=true", "tables.item.admit_after=1", "sharding=row_wise"]
    for found, moved in run_ranks(2, _changes_of_a_frozen_table, settings, tmp_path / "run"):
        assert found == moved != []


@pytest.mark.parametrize("more", [[], ["optimizer.half_life=3"], ["sharding=data_parallel"]])
def test_a_publication_reads_only_the_rows_that_were_written(more, tmp_path):
    settings = [*write_log(tmp_path / "log.csv"), "trainer.batch_size=2", *more]
    by_rank = run_ranks(2, _rows_read_and_changed, settings, tmp_path / "run")
    counts, right = np.array(by_rank).max(0)[:, 0], np.array(by_rank)[..., 1]
    assert right.all() and counts[[0, 1, 3]].max() <= 2 < counts[2]
