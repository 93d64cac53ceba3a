"""Runs on a folder of files, each row of which must be trained on once."""

import gzip
import os
import signal
import threading

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

import recsys
from recsys.app.scoring import evaluate, predict
from recsys.data.readers import source
from recsys.data.stream import arrivals, files
from recsys.errors import UserError
from recsys.runs.report import write_report
from tests.support.launches import last_step
from tests.support.ranks import run_ranks
from tests.support.runs import assert_same_end, checkpoint_at, lines_of, tensors_of
from tests.support.servers import until
from tests.support.stream_logs import HEADER, flat, lines, settings_for, stream, write_files

SIZES = [33, 0, 8, 1, 40, 5, 3, 3, 3, 3, 21]


@pytest.fixture
def folder(tmp_path):
    write_files(tmp_path / "log", SIZES)
    return tmp_path / "log"


@pytest.fixture
def settings(folder):
    return settings_for(folder)


def learnt(run):
    return {k: v for k, v in tensors_of(checkpoint_at(run)).items() if k != "stream.position"}


def test_rows_come_once_in_the_order_of_names_and_no_batch_spans_files(settings, tmp_path):
    (tmp_path / "test.csv").write_text(HEADER + lines(100, 30))
    summary, steps = stream(settings, tmp_path / "run", f"data.test_path={tmp_path}/test.csv")
    assert flat(steps) == list(range(120))
    assert list(map(len, steps[:8])) == [8, 8, 8, 5, 4, 8, 1, 8]
    assert summary["progressive"].keys() >= {"auc", "logloss"} and summary["files"] == len(SIZES)
    assert (summary["progressive"]["rows"], summary["test"]["rows"]) == (120, 30)
    assert evaluate(tmp_path / "run", device="cpu") == {"test": pytest.approx(summary["test"])}
    assert lines_of(tmp_path / "run")[-1]["step"] == len(steps) == summary["steps"]
    page = write_report([tmp_path / "run"], tmp_path / "report.html").read_text()
    assert "Progressive auc" in page and "<td>progressive</td>" in page


def test_progressive_metrics_are_those_of_the_scores_before_each_step(tmp_path):
    write_files(tmp_path / "log", [8, 8, 8])
    more = ["checkpoint.every=1", "trainer.progressive_rows=16", "trainer.log_every=1"]
    summary, _ = stream(settings_for(tmp_path / "log"), tmp_path / "run", *more)
    labels, scores = [], []
    for step in (1, 2):
        file, output = tmp_path / f"log/part-{step}.csv", tmp_path / "scores.csv"
        predict(checkpoint_at(tmp_path / "run", step).folder, file, output, device="cpu")
        labels += pyarrow.csv.read_csv(file)["y"].to_pylist()
        scores += pyarrow.csv.read_csv(output)["score"].to_pylist()
    first, _, latest = (line["progressive"] for line in lines_of(tmp_path / "run"))
    assert latest["auc"] == pytest.approx(roc_auc_score(labels, scores))
    assert latest["logloss"] == pytest.approx(log_loss(labels, scores), rel=1e-5)
    whole = (first["logloss"] + 2 * latest["logloss"]) / 3
    assert summary["progressive"]["logloss"] == pytest.approx(whole) and latest["rows"] == 16


def _in_small_chunks(*arguments, signal_at=None):
    source.CHUNK_ROWS, files.SHARED_BYTES = 7, 200
    return stream(*arguments, signal_at=signal_at)


def _stopped_in_small_chunks(step, *arguments):
    return _in_small_chunks(*arguments, signal_at=step)


@pytest.mark.parametrize("shuffle", [1, 12])
def test_a_resized_run_takes_each_row_once_without_the_files_behind_it(shuffle, folder, tmp_path):
    settings = [*settings_for(folder)[:-1], f"data.shuffle_rows={shuffle}"]
    calm, steps = stream(settings, tmp_path / "calm")
    assert sorted(flat(steps)) == list(range(120))
    assert max(abs(place - row) for place, row in enumerate(flat(steps))) in (
        range(1, 12) if shuffle == 12 else [0]
    )
    _, first = run_ranks(3, _stopped_in_small_chunks, 9, settings, tmp_path / "run")[0]
    assert checkpoint_at(tmp_path / "run").values["stream"]["file"] == "part-4.csv"
    for number in range(4):
        (folder / f"part-{number}.csv").unlink()
    moved = folder.rename(tmp_path / "moved")
    summary, rest = run_ranks(
        2, _in_small_chunks, settings, tmp_path / "run", f"data.path={moved}"
    )[1]
    assert first + rest == steps and summary["growing"] == calm["growing"]
    assert summary["progressive"] == pytest.approx(calm["progressive"], abs=2e-3)
    ours, theirs = (learnt(tmp_path / name) for name in ("run", "calm"))
    del ours["progressive.grid"], theirs["progressive.grid"]
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


def test_a_stopped_run_ends_as_an_unbroken_one(settings, tmp_path):
    stream(settings, tmp_path / "calm")
    for step in (2, 5, 6):
        assert isinstance(stream(settings, tmp_path / "run", signal_at=step)[0], SystemExit)
    stream(settings, tmp_path / "run")
    assert_same_end(tmp_path / "run", tmp_path / "calm")
    assert lines_of(tmp_path / "run") == lines_of(tmp_path / "calm")


def test_what_happens_to_files_later_loses_no_row_and_repeats_none(folder, tmp_path, capsys):
    settings = settings_for(folder)
    stream(settings, tmp_path / "run")
    assert stream(settings, tmp_path / "run")[1] == []
    (folder / "part-00.csv").write_text(HEADER + lines(120, 2))
    with (folder / "part-2.csv").open("a") as file:
        file.write(lines(122, 3))
    (folder / "part-3.csv").write_text(HEADER + lines(41, 1), newline="\r\n")
    (folder / "part-4.csv").rename(folder / "part-4.done")
    (folder / "part-5.csv").touch()
    (folder / "part-11.csv.gz").write_bytes(gzip.compress((HEADER + lines(125, 2)).encode()))
    (folder / "part-12.csv").write_text("item;more;user;x;y\ni1;0;u1;127;1\n")
    (folder / "part-13.csv").write_text("\n")
    table = pyarrow.table({"y": [True], "x": [128.0], "user": ["u"], "item": ["i"]})
    pyarrow.parquet.write_table(table, folder / "part-14.parquet")
    capsys.readouterr()
    assert flat(stream(settings, tmp_path / "run")[1]) == list(range(120, 129))
    said = capsys.readouterr().err
    assert "part-00.csv came after part-10.csv" in said and "part-2.csv has had its first 8" in said
    assert "part-4.done has been trained on" in said
    assert "column 'more'" in said and "part-5" not in said


def test_a_bad_row_stops_the_run_with_all_before_it_saved(folder, tmp_path):
    settings, good = settings_for(folder), (folder / "part-4.csv").read_text()
    (folder / "part-4.csv").write_text(good + "maybe,0,u,i\n")
    error, first = run_ranks(2, stream, settings, tmp_path / "run")[1]
    assert "part-4.csv, line 42" in str(error) and checkpoint_at(tmp_path / "run").step == 7
    assert stream(settings, tmp_path / "skip", "data.skip_malformed=true")[0]["skipped_rows"] == 1
    (folder / "part-4.csv").write_text(good)
    assert flat(first + stream(settings, tmp_path / "run")[1]) == list(range(120))


def test_a_run_goes_on_without_the_file_that_it_had_begun_until_that_is_back(
    settings, folder, tmp_path, capsys
):
    stream(settings, tmp_path / "run", signal_at=1)
    (folder / "part-0.csv").rename(tmp_path / "away")
    assert flat(stream(settings, tmp_path / "run")[1]) == list(range(33, 120))
    assert "part-0.csv, which is gone" in capsys.readouterr().err
    (tmp_path / "away").rename(folder / "part-0.csv")
    assert flat(stream(settings, tmp_path / "run")[1]) == list(range(8, 33))


def test_following_reads_no_half_file_and_ends_as_a_run_on_the_whole_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(arrivals, "QUIET_SECONDS", 0.0)
    folder, run, waited = tmp_path / "log", tmp_path / "run", []
    monkeypatch.setattr(arrivals, "tell", waited.append)
    texts = [HEADER + lines(16 * number, 16) for number in range(4)]

    def arrive():
        folder.mkdir()
        (folder / "a.csv.part").write_text(texts[0])
        (folder / "a.csv.part").rename(folder / "a.csv")
        with (folder / "b.csv").open("w") as file:
            file.write(HEADER + texts[1].splitlines(keepends=True)[1])
            file.flush()
            until(lambda: any("b.csv, which a process has open" in it for it in waited))
            file.writelines(texts[1].splitlines(keepends=True)[2:])
        for name, whole in (
            ("c.csv", texts[2].encode()),
            ("d.gz", gzip.compress(texts[3].encode())),
        ):
            (folder / name).write_bytes(whole[:-5])
            until(lambda: any(f"{name}, which seems cut short" in it for it in waited))  # noqa: B023
            (folder / name).write_bytes(whole)
        until(lambda: last_step(run) == 8)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Timer(0.3, arrive).start()
    end, steps = stream(settings_for(folder), run, "data.follow=true")
    assert isinstance(end, SystemExit) and flat(steps) == list(range(64))
    stream(settings_for(folder), tmp_path / "calm")
    assert_same_end(run, tmp_path / "calm")
    assert stream(settings_for(folder), run)[0]["progressive"]["rows"] == 64


def test_a_stream_and_a_prepared_log_start_from_each_other(settings, folder, tmp_path):
    prepared = [it for it in settings if not it.startswith(("data.s", "tables."))]
    still = ["optimizer.lr=0", "dense_optimizer.lr=0", "tables.user.capacity=99"]
    recsys.train(
        [
            *prepared,
            "data.min_count=1",
            "data.valid_fraction=0",
            "data.test_fraction=0",
            f"run_dir={tmp_path}/0",
        ]
    )
    stream(settings, tmp_path / "1", f"init_from={tmp_path}/0", *still)
    stream(prepared, tmp_path / "2", f"init_from={tmp_path}/1", "data.vocabulary=growing", *still)
    scores = []
    for run in "012":
        predict(tmp_path / run, folder, tmp_path / "scores.csv", device="cpu")
        scores.append(pyarrow.csv.read_csv(tmp_path / "scores.csv")["score"].to_numpy())
    np.testing.assert_allclose(scores[1:], [scores[0]] * 2, atol=1e-6)


@pytest.mark.parametrize(
    "setting",
    [
        *(
            "data.vocabulary=fixed",
            "data.split=time",
            "data.valid_fraction=0.1",
        ),
        *("data.valid_path=v.csv", "data.test_path=none.csv", "data.path=none", "trainer.epochs=2"),
        *("schedule=cosine", "schedule=plateau", "decay_rows=5", "trainer.watch=auc"),
    ],
)
def test_what_a_stream_cannot_do_is_refused(setting, settings, tmp_path):
    error, _ = stream(settings, tmp_path / "run", "data.time=x", setting)
    assert isinstance(error, UserError) and str(error).replace("'", "").startswith(setting)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "key", ["data.follow=true", "data.shuffle_rows=9", "trainer.progressive_rows=9"]
)
def test_a_streams_settings_need_a_stream(key, settings, tmp_path):
    error, _ = stream(settings[:-1], tmp_path, "data.stream=false", key)
    assert "needs data.stream=true" in str(error)


def test_a_run_goes_on_with_its_stored_side_table_and_any_test_file(settings, tmp_path, capsys):
    side, test = tmp_path / "items.csv", tmp_path / "test.csv"
    more = [f"data.joins=[{{path:{side},key:item}}]", f"data.test_path={test}", "data.ids=[kind]"]
    for number, stop in enumerate((3, None)):
        side.write_text("item,kind\n" + "".join(f"i{i},k{(i + number) % 3}\n" for i in range(9)))
        test.write_text(HEADER + lines(100, 20 + number))
        summary, _ = stream(settings, tmp_path / "run", *more, signal_at=stop)
    assert (summary["progressive"]["rows"], summary["test"]["rows"]) == (120, 21)
    assert "data.joins.0.path have changed" in capsys.readouterr().err
