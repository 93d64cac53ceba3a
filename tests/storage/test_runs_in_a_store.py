import json
import os
import shutil
import tempfile
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import recsys
from recsys import cli
from recsys.app.scoring import export
from recsys.app.training import open_trainer
from recsys.checkpoint import parts
from recsys.errors import UserError
from recsys.storage import Address, lease, versions
from recsys.storage.lease import Lease
from recsys.storage.moving import download, upload, upload_folder
from recsys.storage.stores import Store
from tests.life_cycle.axes import PLAIN, life_of, write_files
from tests.life_cycle.stages import live
from tests.life_cycle.test_data import STREAM, STREAMED, of_sequences
from tests.support.ranks import run_ranks
from tests.support.runs import (
    assert_same_end,
    checkpoint_at,
    config_of,
    lines_of,
    run,
    steps_saved,
    write_log,
)
from tests.support.s3_server import KEY, SECRET, forget_connections, names_in
from tests.support.servers import serving_in_thread, until
from tests.support.stream_logs import HEADER, lines, settings_for

pytestmark = pytest.mark.services
SHORT = ["trainer.max_steps=6", "checkpoint.every=2", "trainer.log_every=1"]
ROWS = [{"x": 0.5, "user": f"id{n}", "item": "id3"} for n in range(5)]


@pytest.fixture
def settings(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", 3001)
    local = write_log(tmp_path / "log.csv")
    upload(tmp_path / "log.csv", bucket / "log.csv")
    return [it.replace(str(tmp_path), str(bucket)) for it in local] + SHORT


def test_a_row_has_one_score_all_through_a_life_in_a_store(bucket, tmp_path, monkeypatch):
    (files := tmp_path / "files").mkdir()
    write_files(files)
    lives = [
        life_of(PLAIN | {"feature": "list", "init": "pretrained"}, files, files / "plain"),
        of_sequences(files, "sasrec", "model=sasrec", "dense_optimizer.eps=1e-3"),
        life_of(STREAMED, files, files / "streamed", *STREAM),
    ]
    upload_folder(files, bucket / "files")
    shutil.rmtree(files)
    monkeypatch.setenv("RECSYS_LOCAL_GB", "1e-9")  # So rows are read page by page.
    live([life.moved(tmp_path, bucket) for life in lives], ranks=2)


def _on_a_machine_of_its_own(settings, folder, root, signal_at):
    os.chdir(own := tempfile.mkdtemp(dir=root))
    tempfile.tempdir = own
    end = run(settings, folder, "placement.state=disk", signal_at=signal_at)
    assert not isinstance(end, UserError), end


def test_ranks_that_share_no_disk_make_the_model_of_those_that_do(settings, bucket, tmp_path):
    for folder in (bucket / "run", tmp_path / "run"):
        with pytest.MonkeyPatch.context() as patch:
            if not isinstance(folder, Address):
                patch.setenv("RECSYS_CACHE_DIR", str(tmp_path / "cache"))
                settings = [it.replace(str(bucket), str(tmp_path)) for it in settings]
            for ranks, stop in ((2, 3), (1, None)):
                run_ranks(ranks, _on_a_machine_of_its_own, settings, folder, tmp_path, stop)
    assert_same_end(bucket / "run", tmp_path / "run")
    assert lines_of(bucket / "run") == lines_of(tmp_path / "run")
    assert len(list((bucket / "run/tensorboard").iterdir())) == 1
    for file in bucket.rglob("*"):
        assert KEY.encode() not in (content := file.read_bytes()) and SECRET.encode() not in content


def test_a_run_goes_on_after_it_is_copied_either_way(settings, bucket, tmp_path):
    run(settings, tmp_path / "calm")
    run(settings, tmp_path / "first", signal_at=1)
    upload_folder(tmp_path / "first", bucket / "second")
    run(settings, bucket / "second", signal_at=3)
    assert len(list(checkpoint_at(bucket / "second").files.glob("rank-0.bin.*"))) > 1
    second = bucket / "second"
    download({it: tmp_path / "third" / it.relative_to(second) for it in second.rglob("*")})
    run(settings, tmp_path / "third")
    assert_same_end(tmp_path / "third", tmp_path / "calm")


def test_checkpoints_that_were_copied_from_a_disk_leave_nothing_behind(settings, bucket, tmp_path):
    run(settings, tmp_path / "run", signal_at=1)
    upload_folder(tmp_path / "run", bucket / "run")
    run(settings, bucket / "run", "checkpoint.keep=1", "trainer.max_steps=2")
    assert {it.name for it in (bucket / "run/checkpoints").iterdir()} == {"step-000000002"}


def test_a_save_asks_the_store_little(settings, bucket, monkeypatch):
    asked, ask = [], Store.ask
    with open_trainer(config_of(settings, bucket / "run")) as trainer:
        monkeypatch.setattr(Store, "ask", lambda *it: asked.append(it[1]) or ask(*it))
        trainer._checkpoints.save(trainer._progress)
    written = [it for it in asked if "/encoder/" in it]
    assert len(written) == len(names_in(checkpoint_at(bucket / "run").files / "encoder")) > 3


def test_a_save_outlasts_a_server_that_is_killed_in_the_middle_of_it(
    settings, server, bucket, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    forget_connections()
    put, restart = Address.put, threading.Timer(3, server.start)

    def and_kill(address, content, **options):
        if address.name == "rank-0.bin.000001" and "step-000000004" in address.names:
            server.kill()
            restart.start()
        put(address, content, **options)

    monkeypatch.setattr(Address, "put", and_kill)
    assert run(settings, bucket / "run", "checkpoint.keep=3")["steps"] == 6
    restart.join()
    assert "Trying again" in capsys.readouterr().err
    run(settings, tmp_path / "calm", "trainer.max_steps=4")
    for later in set(steps_saved(bucket / "run")) - {2, 4}:
        (checkpoint_at(bucket / "run", later).folder / "manifest.json").unlink()
    assert_same_end(bucket / "run", tmp_path / "calm")


@pytest.mark.parametrize("size", [3001, 10], ids=["zeroed", "cut short"])
def test_what_has_no_manifest_is_cleared_away_and_what_is_damaged_is_kept(
    settings, bucket, tmp_path, capsys, size
):
    run(settings, tmp_path / "calm")
    run(settings, folder := bucket / "run", "checkpoint.keep=9")
    unfinished, damaged = checkpoint_at(folder, 6), checkpoint_at(folder, 5)
    (unfinished.folder / "manifest.json").unlink()
    (damaged.files / "rank-0.bin.000000").write_bytes(bytes(size))
    assert run(settings, folder, "checkpoint.keep=1")["steps"] == 6
    out, error = capsys.readouterr()
    assert "from step 4" in out and f"It is kept as step-000000005/{damaged.attempt}" in error
    assert not names_in(unfinished.files) and "rank-0.bin.000001" in names_in(damaged.files)
    assert_same_end(folder, tmp_path / "calm")


def test_a_second_job_is_kept_out_and_one_that_was_taken_over_writes_nothing(
    settings, bucket, monkeypatch
):
    folder = bucket / "run"
    with open_trainer(config_of(settings, folder, f"export.path={bucket}/export")) as trainer:
        assert "is in use by another job" in str(run(settings, folder))
        monkeypatch.setattr(lease, "_lives", lambda record: False)
        (successor := Lease(folder / ".run")).acquire()
        before = {it: it.read_bytes() for it in folder.rglob("*") if ".lease" not in it.name}
        for write in (trainer.fit, lambda: trainer._checkpoints.save(trainer._progress)):
            with pytest.raises(UserError, match="taken over by another job"):
                write()
        with pytest.raises(UserError, match="taken over by another job"):
            trainer._publisher.publish(0)
    assert {it: it.read_bytes() for it in before} == before and not steps_saved(folder)
    assert not (bucket / "export/current.json").exists() and successor.check()
    successor.release()


def test_an_export_is_replaced_in_one_step_and_a_server_follows(settings, bucket, monkeypatch):
    run(settings, bucket / "run", "checkpoint.keep=9")
    export(checkpoint_at(bucket / "run", 2).folder, target := str(bucket / "export"))
    with pytest.raises(UserError, match="add --replace"):
        export(bucket / "run", target)
    first = recsys.Scorer.load(target).score(ROWS).tolist()

    def cut_short(files, to, fenced):
        upload(files / "model.json", to / "model.json")
        raise KeyboardInterrupt

    with serving_in_thread(target, "--watch-seconds", 0.05) as client:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(versions, "upload_folder", cut_short)
            export(bucket / "run", target, replace=True)
        assert recsys.Scorer.load(target).score(ROWS).tolist() == first
        assert client.answer("/score", rows=ROWS)["scores"] == pytest.approx(first)
        export(checkpoint_at(bucket / "run", 6).folder, target, replace=True)
        second = recsys.Scorer.load(target).score(ROWS).tolist()
        assert second != pytest.approx(first)
        until(lambda: client.answer("/score", rows=ROWS)["scores"] == pytest.approx(second))
    assert len({name.partition("/")[0] for name in names_in(bucket / "export")}) == 2


def test_a_stream_follows_a_bucket_and_a_server_takes_its_deltas(bucket):
    def arrive(number):
        (bucket / f"log/{number}.csv").write_text(HEADER + lines(16 * number, 16))

    def feed():
        until(lambda: (bucket / "run/export/current.json").exists())
        with serving_in_thread(bucket / "run/export", "--watch-seconds", 0.05) as client:
            seen.append(client.answer("/score", rows=ROWS)["scores"])
            arrive(1)
            seen.append(until(lambda: client.answer("/score", rows=ROWS)["scores"] != seen[0]))
        arrive(2)

    arrive(0)
    seen, feeder = [], threading.Thread(target=feed)
    feeder.start()
    more = ["data.follow=true", "export.every=2", "trainer.max_steps=6"]
    summary = run(settings_for(bucket / "log"), bucket / "run", *more)
    feeder.join()
    assert summary["steps"] == 6 and seen[1]
    assert "deltas/000002.npz" in names_in(versions.current(bucket / "run/export"))


def test_every_command_takes_addresses(settings, bucket, capsys):
    side = pa.table({"item": [f"id{n}" for n in range(14)], "price": np.arange(14.0)})
    pyarrow.parquet.write_table(side, "items.parquet")
    upload(Path("items.parquet"), bucket / "items.parquet")
    settings = [it for it in settings if not it.startswith("data.numbers")]
    settings.append(f"data.joins=[{{path:'{bucket}/items.parquet',key:item}}]")
    for line in (
        ["inspect", bucket / "log.csv"],
        ["prepare", *settings],
        ["train", *settings, f"run_dir={bucket}/run", "trainer.profile=true"],
        [
            "train",
            "-m",
            *settings,
            f"run_dir={bucket}/sweep",
            f"init_from={bucket}/run",
            "seed=1,2",
        ],
        ["predict", bucket / "run", bucket / "log.csv", "-o", bucket / "scores.csv"],
        ["report", bucket / "run", bucket / "sweep/0", "-o", bucket / "both.html"],
        ["cache", "--prune"],
    ):
        assert cli.main(list(map(str, line))) == 0, capsys.readouterr().err
    out = capsys.readouterr().out
    assert "s3:/t" not in out and not list(Path().glob("s3:*")) and "Removed 0 entries" in out
    assert f'"{bucket}/log.csv"' in Path("log.yaml").read_text()
    assert len((bucket / "scores.csv").read_text().splitlines()) == 91
    assert json.loads((bucket / "run/summary.json").read_text())["steps"] == 6
    assert (bucket / "run/profile/rank-0.json").exists() and "price" in out
