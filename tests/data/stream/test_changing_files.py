"""Whatever happens to a stream's files, each row is trained on once, or the run names the file."""

import gzip
import os
import shutil

import pyarrow.csv
import pyarrow.parquet
import pytest
from xxhash import xxh3_64_intdigest

from recsys.data.readers import source
from recsys.data.stream.contents import key_of
from recsys.data.stream.files import FileSource
from recsys.errors import UserError
from tests.support.ranks import run_ranks
from tests.support.runs import assert_same_end
from tests.support.stream_logs import HEADER, flat, lines, settings_for, stream, write_files

SKIP = "data.skip_malformed=true"
PAGE = "<html>503 Service Unavailable</html>\n"


@pytest.fixture
def log(tmp_path):
    write_files(tmp_path / "log", [40])
    return tmp_path / "log"


@pytest.fixture
def job(log, tmp_path):
    """Runs one job, and gives how it ended and the rows that it trained on."""

    def run(*more, shuffle=1, run="run", signal_at=None):
        settings = [*settings_for(log)[:-1], f"data.shuffle_rows={shuffle}"]
        end, steps = stream(settings, tmp_path / run, *more, signal_at=signal_at)
        return end, flat(steps)

    return run


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def compress(path, more=""):
    path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes() + more.encode()))
    path.unlink()


def test_copies_and_archives_give_only_the_rows_that_they_have_gained(log, job):
    job()
    shutil.copy(log / "part-0.csv", log / "copy.csv")
    compress(log / "part-0.csv")
    summary, rows = job()
    assert (summary["files"], rows) == (1, [])
    compress((log / "copy.csv").rename(log / "old.csv"), lines(40, 3))
    (log / "part-0.csv").write_text(HEADER + lines(43, 2))
    summary, rows = job()
    assert (summary["files"], sorted(rows)) == (2, list(range(40, 45)))
    assert job()[1] == []


@pytest.mark.parametrize("then", ["in place", "with a backup", "compressed"])
def test_rows_put_into_a_file_stop_the_run_whose_advice_works(then, log, job):
    job()
    file, old = log / "part-0.csv", (log / "part-0.csv").read_text().splitlines(keepends=True)
    if then == "with a backup":
        shutil.copy(file, log / "part-0.bak")
    file.write_text("".join([*old[:30], lines(40, 2), *old[30:]]))
    if then == "compressed":
        compress(file)
    error, rows = job(SKIP)
    assert "part-0.csv" in str(error) and "Restore it or remove it" in str(error) and not rows
    next(log.glob("part-0.csv*")).unlink()
    write_files(log, [2], first_file=1, first_row=40)
    assert job()[1] == [40, 41]


def test_new_rows_under_an_old_name_are_taken_once_they_have_their_own(log, job):
    job()
    write_files(log, [50], first_row=40)
    assert "give it a name that no file has had" in str(job()[0])
    (log / "part-0.csv").rename(log / "part-1.csv")
    assert job()[1] == list(range(40, 90))


def test_a_parquet_file_that_is_written_again_with_more_rows_gives_those(log, job):
    for text, wanted in ((lines(40, 9), range(49)), (lines(40, 9) + lines(49, 3), range(49, 52))):
        _as_parquet(HEADER + text, log / "part-1.parquet")
        assert job()[1] == list(wanted)


def test_a_begun_file_may_move_and_grow_without_changing_the_model(log, job, tmp_path):
    write_files(log, [5], first_file=1, first_row=40)
    shutil.copytree(log, tmp_path / "first")
    first = job(shuffle=64, signal_at=2)[1]
    compress((log / "part-0.csv").rename(log / "z.csv"), lines(45, 3))
    second = job(shuffle=64, signal_at=3)[1]
    third = job(shuffle=64, signal_at=5)[1]
    calm = job(f"data.path={tmp_path}/first", shuffle=64, run="calm", signal_at=5)[1]
    assert first + second + third == calm != sorted(calm)
    assert sorted(job(shuffle=64)[1]) == list(range(40, 48))


@pytest.mark.parametrize("age", [0, 600])
@pytest.mark.parametrize(("cut", "rest"), [("1,40,u1,i", "7\n"), ("1,40,u1,i7", "\n")])
def test_a_line_that_a_job_meets_unfinished_is_trained_on_whole(age, cut, rest, log, job):
    append(file := log / "part-0.csv", cut)
    os.utime(file, (file.stat().st_mtime - age,) * 2)
    assert job()[1] == list(range(40 + bool(age)))
    append(file, rest + lines(41, 2))
    assert job()[1] == ([41, 42] if age and rest == "\n" else [40, 41, 42])


FAULTS = {
    "page": PAGE.encode(),
    "cut gzip": gzip.compress((HEADER + lines(900, 50)).encode())[:-20],
    "cut parquet": b"PAR1 and no more",
    "binary": b"\0\1\2\3" * 9,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_way_past_an_unreadable_file_works(fault, log, job, tmp_path):
    (log / "part-1.csv").write_bytes(FAULTS[fault])
    write_files(log, [9], first_file=2, first_row=40)
    error, rows = job()
    assert f"remove {log}/part-1.csv" in str(error) and SKIP in str(error) and len(rows) == 40
    shutil.copytree(tmp_path / "run", tmp_path / "other")
    summary, rows = job(SKIP)
    assert (summary["files"], summary["skipped_files"], rows) == (2, 1, list(range(40, 49)))
    (log / "part-1.csv").unlink()
    assert job(run="other")[1] == rows
    write_files(log, [3], first_file=1, first_row=49)
    summary, rows = job()
    assert "skipped_files" not in summary and rows == [49, 50, 51]


def test_ranks_set_aside_the_same_files_the_first_one_too(log, job, tmp_path):
    for name in ("a.csv", "z.csv"):
        (log / name).write_text(PAGE)
    summary, steps = run_ranks(2, stream, settings_for(log), tmp_path / "two", SKIP)[1]
    assert (summary["skipped_files"], flat(steps)) == (2, list(range(40)))
    error, _ = stream([*settings_for(log), SKIP], tmp_path / "typo", "data.group=usr")
    assert isinstance(error, UserError) and "no such column" in str(error)


@pytest.mark.parametrize("way", ["skip", "mend", "mend and insert"])
def test_a_run_goes_on_from_a_bad_row_in_the_middle_of_a_file(way, log, job, monkeypatch):
    monkeypatch.setattr(source, "CHUNK_ROWS", 10)
    (file := log / "part-1.csv").write_text(HEADER + lines(40, 45) + "maybe,85,u,i\n")
    error, first = job(shuffle=20)
    assert SKIP in str(error) and 40 < len(first) < 80
    if way != "skip":
        late = lines(86, 1) * (way != "mend")
        file.write_text(HEADER + late + lines(40, 45) + "1,85,u,i\n")
    end, rest = job(*[SKIP] * (way == "skip"), shuffle=20)
    if way == "mend and insert":
        assert "part-1.csv no longer begins with" in str(end) and not rest
    else:
        assert sorted(first + rest) == list(range(85 + (way == "mend")))


def test_runs_and_exports_among_the_files_are_no_data(log, job):
    inside = f"export.path={log}/live"
    assert job(inside, run="log/a")[1] == list(range(40))
    assert job(run="log/b")[1] == list(range(40))
    assert job(inside, run="log/a")[0]["files"] == 1


def _in_format_1(folder):
    """`FileSource.position` as it was, for files that stay as they are."""
    position = FileSource.position

    def old(self):
        matrix, values = position(self)
        files, rows = {key_of(it.name): it for it in folder.iterdir()}, []
        for stamp, taken in self._entries.items():
            head = xxh3_64_intdigest(files[stamp.name].read_bytes()[: 2**20]) >> 1
            rows.append([stamp.name, stamp.size, stamp.modified, head, 0, taken.rows, 0])
        del values["format"], values["skipped_files"]
        matrix = matrix[:, :7].copy()
        matrix[:] = rows
        return matrix, values

    return old


def test_a_position_of_format_1_goes_on_with_no_row_again(log, job, tmp_path, monkeypatch):
    wide = HEADER + lines(40, 12).replace("\n", "w" * 10**5 + "\n")
    (log / "part-1.csv").write_text(wide)
    write_files(log, [8, 8, 30], first_file=2, first_row=52)
    compress(log / "part-2.csv")
    job(shuffle=20, run="calm")
    with monkeypatch.context() as patch:
        patch.setattr(FileSource, "position", _in_format_1(log))
        first = job(shuffle=20, signal_at=10)[1]
    (log / "part-2.csv.gz").rename(log / "old.gz")
    compress(log / "part-3.csv")
    assert sorted(first + job(shuffle=20)[1]) == list(range(98))
    ours, calm = (job(shuffle=20, run=run)[0] for run in ("run", "calm"))
    assert (ours["progressive"], ours["files"]) == (calm["progressive"], 5)
    append(log / "part-1.csv", lines(98, 2))
    assert sorted(job(shuffle=20)[1]) == [98, 99]
    (log / "part-1.csv").write_text(wide + lines(100, 3))
    assert "part-1.csv no longer begins with" in str(job(shuffle=20)[0])


def test_a_run_with_files_set_aside_ends_as_an_unbroken_one(log, job, tmp_path):
    (log / "part-1.csv").write_text(PAGE)
    write_files(log, [30], first_file=2, first_row=40)
    job(SKIP, shuffle="null", run="calm")
    for step in (3, 5, 7, None):
        job(SKIP, shuffle="null", signal_at=step)
    assert_same_end(tmp_path / "run", tmp_path / "calm")


def _as_parquet(text, path):
    pyarrow.parquet.write_table(pyarrow.csv.read_csv(pyarrow.py_buffer(text.encode())), path)


def test_a_copy_in_another_form_gives_only_the_rows_that_it_has_gained(log, job):
    (log / "part-1.csv").write_text(text := HEADER + lines(40, 200))
    job(shuffle=64)
    (log / "windows.csv").write_text(text.replace("\n", "\r\n"))
    _as_parquet(text + lines(240, 3), log / "zipped.parquet")
    assert sorted(job(shuffle=64)[1]) == [240, 241, 242]
    assert job(shuffle=64)[1] == []


@pytest.mark.parametrize("gap", [1, 50])
def test_an_edited_copy_under_a_new_name_stops_the_run(gap, log, job):
    rows = lines(40, 200).splitlines(keepends=True)
    (log / "part-1.csv").write_text(HEADER + "".join(rows))
    job()
    (copy := log / "part-1 (2).csv").write_text(HEADER + "".join(rows[:150] + rows[150 + gap :]))
    error, trained = job()
    assert f"{copy} holds a changed or partial copy" in str(error) and not trained
    copy.write_text(HEADER + lines(240, 2))
    assert job()[1] == [240, 241]


def test_files_that_are_merged_into_one_are_not_trained_on_again(log, job):
    parts = [lines(first, 150) for first in (40, 190, 340)]
    for number, text in enumerate(parts, 1):
        (log / f"part-{number}.csv").write_text(HEADER + text)
    job("trainer.batch_size=32", shuffle=64)
    _as_parquet(HEADER + "".join(reversed(parts)) + lines(490, 70), log / "whole.parquet")
    first = job("trainer.batch_size=32", shuffle=64, signal_at=18)[1]
    rest = job("trainer.batch_size=32", shuffle=64)[1]
    assert first and rest and sorted(first + rest) == list(range(490, 560))


def test_a_file_that_is_mended_under_a_new_name_goes_on(log, job, monkeypatch):
    monkeypatch.setattr(source, "CHUNK_ROWS", 100)
    (log / "part-1.csv").write_text((text := HEADER + lines(40, 250)) + "maybe,290,u,i\n")
    first = job(shuffle=20)[1]
    (log / "part-1.csv").unlink()
    (log / "part-1-mended.csv").write_text(text + "1,290,u,i\n")
    assert len(first) > 40 and sorted(first + job(shuffle=20)[1]) == list(range(291))


def test_daily_files_of_the_same_ids_with_rare_positives_are_no_copies(log, job):
    for day in (1, 2):
        rows = (f"{int(x > 300 and x % (3 + day) == 0)},{x},u,i\n" for x in range(500))
        (log / f"part-{day}.csv").write_text(HEADER + "".join(rows))
    assert len(job("trainer.batch_size=256")[1]) == 1040
