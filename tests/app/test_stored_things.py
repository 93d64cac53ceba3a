"""Runs that are copied, moved or orphaned; damaged exports and encoders; the cache command."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet
from safetensors.numpy import load_file

import recsys
from recsys import cli
from recsys.app.scoring import evaluate, export
from recsys.data import Dataset
from recsys.data.cache import holding
from recsys.errors import UserError
from recsys.runs.data_note import DataNote
from recsys.serving import export as exports
from tests.support.jobs import commands
from tests.support.ranks import run_ranks
from tests.support.runs import assert_same_end, checkpoint_at, flip_a_bit, run, write_log


@pytest.fixture
def settings(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path / "home")
    monkeypatch.setenv("RECSYS_CACHE_DIR", str(tmp_path / "cache"))
    return [*write_log(Path("log.csv")), "trainer.max_steps=7"]


def steps_of(folder):
    return json.loads(Path(folder, "summary.json").read_text())["steps"]


def _copy_and_move(settings):
    summary = run(settings, Path("run"))
    shutil.copytree("run", "copy")
    recsys.train(["experiment=copy/config.yaml", "trainer.max_steps=9"])
    assert (steps_of("run"), steps_of("copy")) == (7, 9)
    shutil.rmtree("../cache")
    Path.cwd().rename("../moved")
    Path("run").rename("renamed")
    assert evaluate("renamed")["test"] == pytest.approx(summary["test"])
    recsys.train(["experiment=renamed/config.yaml", "trainer.max_steps=9"])
    assert_same_end(Path("renamed"), Path("copy"))
    assert not Path("run").exists()
    shutil.rmtree("../cache")
    write_log(Path("log.csv"), seed=1)
    with pytest.raises(UserError, match="has changed since"):
        evaluate("renamed")


def test_a_copied_or_moved_run_is_a_run_of_its_own(settings):
    run_ranks(1, _copy_and_move, settings)


def _outlive_the_parent(settings):
    run(settings, Path("monday"))
    write_log(Path("log.csv"), first_id=5, seed=1)
    run(settings, Path("other"))
    warm = [*settings, "init_from=monday", "drop_ids_after=1"]
    run(warm, Path("straight"), "trainer.max_steps=9")
    summary = run(warm, Path("tuesday"))
    shutil.copytree("tuesday", "plain")
    shutil.rmtree("monday")
    shutil.rmtree("../cache")
    assert evaluate("tuesday")["test"] == pytest.approx(summary["test"])
    for change in ("init_from=other", "drop_ids_after=2"):
        assert "init_from: was data" in str(run(warm, Path("tuesday"), change))
    assert "init_from: was unset" in str(run(warm, Path("other")))
    for folder, its in ((Path("tuesday"), warm), (Path("plain"), settings)):
        run(its, folder, "trainer.max_steps=9")
        assert_same_end(folder, Path("straight"))


def test_a_warm_started_run_outlives_its_parent_and_its_cache(settings):
    run_ranks(1, _outlive_the_parent, settings)


def _damage_the_shared_encoder(settings):
    run(settings, Path("straight"), "trainer.max_steps=9")
    run(settings, Path("run"))
    files = sorted(Path("run").glob("checkpoints/*/encoder/vocabulary-0.arrow"))
    assert len(files) == 2 and files[0].samefile(files[1])
    flip_a_bit(files[0])
    with pytest.raises(UserError, match=r"vocabulary-0\.arrow fails its checksum"):
        evaluate("run")
    run(settings, Path("run"), "trainer.max_steps=9")
    assert_same_end(Path("run"), Path("straight"))
    checkpoint_at(Path("run")).folder.rename("alone")
    shutil.rmtree("run")
    assert evaluate("alone", "log.csv")["rows"] == 90


def test_checkpoints_share_their_encoder_and_it_is_restored_when_damaged(settings):
    run_ranks(1, _damage_the_shared_encoder, settings)


def _export(settings, int8):
    run(settings, Path("run"), "data.features.wide={kind:id,column:user,hash_rows:100000}")
    export("run", "exported", int8=int8)


@pytest.mark.parametrize("int8", [False, True])
def test_no_damaged_byte_of_an_export_gives_a_score(settings, monkeypatch, int8):
    run_ranks(1, _export, settings, int8)
    rows = {"user": ["id1"], "item": ["id2"], "x": [0.5]}
    score = recsys.Scorer.load("exported").score(rows)
    for file in (path for path in Path("exported").rglob("*") if path.is_file()):
        content = file.read_bytes()
        half = content[: len(content) // 2]
        for damaged in (half, half.ljust(len(content), b"\0"), None):
            file.write_bytes(damaged) if damaged else file.unlink()
            with pytest.raises(UserError, match=file.name):
                recsys.Scorer.load("exported")
            file.write_bytes(content)

    monkeypatch.setattr(exports, "_MOST_BYTES_AT_ONCE", 0)
    weights, outcomes = Path("exported/model.safetensors"), set()
    content = weights.read_bytes()
    for start in range(0, len(content), 2**16):
        block = content[start : start + 2**16]
        weights.write_bytes(content[:start] + bytes(len(block)) + content[start + len(block) :])
        with pytest.raises(UserError, match=rf"model\.safetensors.*from byte {start:,} on"):
            recsys.Scorer.load("exported", verify_all=True)
        try:
            outcome = "refused when opened"
            scorer = recsys.Scorer.load("exported")
            outcome = "refused when needed"
            assert scorer.score(rows) == score
            outcome = "not needed"
        except UserError as error:
            assert "model.safetensors" in str(error)
        outcomes.add(outcome)
    assert outcomes == {"refused when opened", "refused when needed", "not needed"}


def _train_with_vectors(settings, *more):
    pretrained = "tables.item.init={_name_:pretrained,path:v.parquet,id_column:id}"
    folder = Path(f"run{len(more)}")
    end = run(settings, folder, pretrained, "tables.item.frozen=true", "data.min_count=99", *more)
    if isinstance(end, UserError):
        return str(end)
    export(folder, folder / "export")
    ids = Dataset(DataNote.read(folder).folder).encoder.vocabulary("item").ids.to_pylist()
    weights = load_file(folder / "export/model.safetensors")["tables.item.weight"]
    return dict(zip(ids, weights[1:, 0].tolist(), strict=True))


def test_an_id_keeps_its_pretrained_vector_however_rare(settings):
    def save(vectors):
        columns = {"id": list(vectors), "vector": [[value] * 8 for value in vectors.values()]}
        parquet.write_table(pa.table(columns), "v.parquet")
        return vectors

    wanted = save({"id3": 0.5, "id4": 0.25, "never seen": 2.0})
    assert run_ranks(1, _train_with_vectors, settings) == [wanted]
    wanted = save(wanted | {"new": 4.0})
    assert run_ranks(1, _train_with_vectors, settings, "init_from=run0", "drop_ids_after=1") == [
        wanted
    ]
    save({"of another table": 1.0})
    assert "is an id of table item" in run_ranks(1, _train_with_vectors, settings, "seed=1")[0]


def test_the_cache_lists_its_entries_and_removes_those_of_no_run(settings, capsys):
    jobs = [[*settings, f"data.split_seed={n}", f"run_dir=run{n}"] for n in (0, 1)]
    assert [status for status, *_ in commands(1, *(["train", *job] for job in jobs))[0]] == [0, 0]
    kept, gone = (DataNote.read(Path(f"run{n}")).folder for n in (0, 1))
    (download := kept.parents[1] / "downloads" / "set").mkdir(parents=True)
    (half_made := kept.with_name(f".partial-{kept.name}-0")).mkdir()
    shutil.rmtree("run1")
    assert cli.main(["cache"]) == 0
    lines = {line.split()[0]: line.split()[-1] for line in capsys.readouterr().out.splitlines()}
    assert lines[f"prepared/{kept.name}"] == str(Path("run0").resolve())
    assert lines[f"prepared/{gone.name}"] == "unused" and gone.exists()
    with holding(gone):
        assert cli.main(["cache", "--prune"]) == 0 and gone.exists()
    assert cli.main(["cache", "--prune"]) == 0
    assert [it.exists() for it in (kept, download, gone, half_made)] == [True, True, False, False]


def test_an_address_is_refused_without_its_password(settings):
    address = "nosuch://me:hunter2@bucket/x"
    train = ["train", *settings]
    lines = [
        [*train, f"run_dir={address}"],
        [*train, f"init_from={address}"],
        [*train, "run_dir=run"],
    ]
    lines += [["export", "run", address], ["report", "run", "-o", f"{address}.html"]]
    lines += [["predict", "run", "log.csv", "-o", f"{address}.csv"]]
    results = commands(1, *lines)[0]
    assert results.pop(2)[0] == 0
    for status, _, error in results:
        assert status == 2 and "starts with nosuch://" in error and "hunter2" not in error
    assert sorted(path.name for path in Path().iterdir()) == ["log.csv", "run"]


def test_a_model_that_gives_one_score_is_noticed(settings):
    flat = [*(it for it in settings if "numbers" not in it), "data.ignore=[x]", "optimizer.lr=0"]
    lines = [["train", *flat, "init=constant", "run_dir=flat"], ["evaluate", "flat", "log.csv"]]
    results = commands(2, *lines, ["train", *flat, "run_dir=varied"])[0]
    assert [error.count("the same score for y") for *_, error in results] == [1, 1, 0]
