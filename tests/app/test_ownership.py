"""We write only over what we wrote: run folders, exports, outputs and the cache."""

import json
import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import yaml

import recsys
from recsys import cli
from recsys.app import scoring, sweep
from recsys.config import compose
from recsys.data.preparation.shards import ShardCache
from recsys.errors import UserError
from recsys.inference.load import from_export
from recsys.inference.publishing import Publisher
from recsys.runs.run_dir import RunFolder
from recsys.serving import export as exports
from recsys.serving.export import require_replaceable
from tests.support.runs import lines_of, run, write_log
from tests.support.stream_logs import settings_for, stream, write_files

RELEASED = Path(__file__).parents[1] / "released/shop"
NOT_OURS = "is not known to be recsys's own"


def contents(folder):
    return {it: it.read_bytes() for it in Path(folder).rglob("*") if it.is_file()}


def put(path, text="mine"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    return Path(path)


def owner_of(export):
    return Path(json.loads(Path(export, "model.json").read_text())["run"]["folder"]).name


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    """Monday's run and then Tuesday's have published to `live`."""
    folder = tmp_path_factory.mktemp("week")
    settings = [*write_log(folder / "log.csv"), "trainer.max_steps=2"]
    for seed, day in enumerate(("monday", "tuesday")):
        more = [f"export.path={folder}/live", f"seed={seed}", f"run_dir={folder / day}"]
        recsys.train([*settings, *more])
    return folder, settings


@pytest.mark.parametrize(
    "name",
    [
        *("data.json", "plan.json", "plan.txt", ".owner", "curves.json", "tracking.json"),
        *("slices.json", "report.html", "checkpoints/step-000000001/weights.pt"),
        *("tensorboard/events.out.tfevents.1", "profile/rank-0.json"),
    ],
)
def test_a_run_takes_no_folder_in_which_it_would_replace_a_file(name):
    mine = put(f"shop/{name}", '{"format": 1, "mine": true}')
    with pytest.raises(UserError, match=f"{NOT_OURS}. Move it"), RunFolder(Path("shop")):
        pass
    assert list(contents("shop")) == [mine]
    Path("shop", name.partition("/")[0]).rename("shop/moved")
    for _ in range(2):
        with RunFolder(Path("shop")):
            put("shop/data.json")
    assert Path("shop/moved").exists()


@pytest.mark.parametrize("name", ["sweep.json", "report.html"])
def test_nor_does_a_sweep(name, week):
    mine = put(f"shop/{name}")
    with pytest.raises(UserError, match=NOT_OURS):
        sweep([*week[1], "seed=1,2", "run_dir=shop"])
    assert contents("shop") == {mine: b"mine"}


def test_a_job_that_takes_no_step_leaves_another_runs_export(week, capsys):
    folder, _ = week
    before = contents(folder / "live")
    recsys.train([f"experiment={folder}/monday/config.yaml"])
    out, err = capsys.readouterr()
    assert contents(folder / "live") == before and "Published" not in out
    assert cli.main(shlex.split(err.rpartition("To replace it: recsys ")[2])) == 0
    assert owner_of(folder / "live") == "monday"

    (folder / "live/model.onnx").write_bytes(b"damaged")
    recsys.train([f"experiment={folder}/monday/config.yaml"])
    assert len(recsys.Scorer.load(folder / "live").score(folder / "log.csv")) == 90
    recsys.train([f"experiment={folder}/tuesday/config.yaml", "trainer.max_steps=3"])
    assert owner_of(folder / "live") == "tuesday"


def test_nor_does_a_stream_that_finds_no_new_row(week):
    write_files(Path("log"), [16])
    settings = [*settings_for("log"), "export.every=1", "export.path=live"]
    assert stream(settings, "run")[0]["steps"] == 2
    shutil.rmtree("live")
    before = contents(shutil.copytree(week[0] / "live", "live"))
    assert stream(settings, "run")[1] == [] and contents("live") == before


@pytest.mark.parametrize("more", ["run_dir=other", "run_dir=null", "~run_dir", "hydra.run.dir=a"])
def test_a_stored_export_path_is_for_the_stored_run_alone(more, week):
    stored, live = f"experiment={week[0]}/monday/config.yaml", week[0] / "live"
    assert compose([stored]).export.path == live
    assert compose([stored, more]).export.path is None
    assert compose([stored, more, f"export.path={live}"]).export.path == live
    shutil.copytree(week[0] / "monday", "copy")
    assert compose(["experiment=copy/config.yaml"]).export.path is None


def test_an_export_in_a_run_goes_with_each_run(week):
    recsys.train([*week[1], "run_dir=first", "export.path=first/model"])
    text = Path("first/config.yaml").read_text()
    assert yaml.safe_load(text)["export"]["path"] == "${run_dir}/model"
    before = contents("first/model")
    made = recsys.train(["experiment=first/config.yaml", "run_dir=null", "seed=1"])["run_dir"]
    assert contents("first/model") == before and owner_of(f"{made}/model") == Path(made).name
    assert compose([f"experiment={made}/config.yaml"]).export.path == Path(made, "model")
    # As the first releases stored it.
    put(shutil.copytree("first", "copy") + "/config.yaml", text.replace("${run_dir}", "first"))
    assert compose(["experiment=copy/config.yaml"]).export.path == Path("copy/model")


@pytest.mark.parametrize("name", ["notes.txt", "encoder/notes.txt", "deltas/a.npz", "current.json"])
def test_an_export_with_a_file_of_the_users_is_not_replaced(name, week):
    for source in (week[0] / "live", RELEASED / "ranking-fp32"):
        folder = shutil.copytree(source, Path(source.name))
        mine = put(folder / name)
        with pytest.raises(UserError, match=f"{mine}, which it would delete"):
            require_replaceable(folder, "it")
        shutil.rmtree(mine.parent) if name.startswith("deltas") else mine.unlink()
        require_replaceable(folder, "")


@pytest.mark.parametrize("name", ["model.safetensors", "model.json", "model.onnx", "encoder/a.npy"])
def test_other_weights_are_no_export(name, week):
    mine = put(f"models/{name}", '{"format": 1, "model": "mine"}')
    with pytest.raises(UserError, match=NOT_OURS):
        scoring.export(week[0] / "monday", "models", replace=True, device="cpu")
    assert NOT_OURS in str(run(week[1], "run", "export.path=models"))
    assert list(contents("models")) == [mine]


@pytest.mark.parametrize("every", [1, 3])
def test_with_a_validation_part_only_a_new_best_is_published(every, week, monkeypatch):
    published = []
    monkeypatch.setattr(Publisher, "publish", lambda _, step: published.append(step))
    more = ["trainer.max_steps=14", "trainer.epochs=3", "trainer.eval_every=1", "optimizer.lr=0.5"]
    summary = run(week[1], Path("run"), *more, f"export.every={every}", "trainer.watch=auc")
    aucs = [line["valid"]["auc"] for line in lines_of(Path("run")) if "valid" in line]
    bests = [n + 1 for n, auc in enumerate(aucs) if auc > max(aucs[:n], default=0)]
    assert 1 < len(bests) < len(aucs) and published[-1] == summary["best_step"]
    assert published == bests if every == 1 else set(published) < set(bests)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_an_output_replaces_only_an_earlier_output(suffix, week):
    def predict(output, file=week[0] / "log.csv", keep=("user",)):
        scoring.predict(week[0] / "live", file, output, keep=keep, device="cpu")

    mine = pd.DataFrame({"user": ["a"], "score": [4.5]})
    getattr(mine, f"to_{suffix}")(f"mine.{suffix}", index=False)
    predict(f"out.{suffix}", keep=())
    shutil.copyfile(f"out.{suffix}", f"unsigned.{suffix}")
    predict(f"unsigned.{suffix}", keep=())
    predict(f"out.{suffix}", keep=())
    Path(f"out.{suffix}").write_bytes(Path(f"mine.{suffix}").read_bytes())
    before = contents(".")
    for name in ("mine", "out"):
        with pytest.raises(UserError, match=NOT_OURS):
            predict(f"{name}.{suffix}")
    for source in (".", f"*.{suffix}"):
        with pytest.raises(UserError, match="is the input file"):
            predict(f"unsigned.{suffix}", source, ())
    assert contents(".") == before


def test_a_signed_output_may_get_other_columns(week):
    for keep in ((), ("user",)):
        scoring.predict(week[0] / "live", week[0] / "log.csv", "out.csv", keep=keep, device="cpu")
        if not os.listxattr("out.csv"):
            pytest.skip("needs a file system with extended attributes")
    assert list(pd.read_csv("out.csv")) == ["user", "score"]


def test_a_report_replaces_only_a_report(week, capsys):
    mine = put("notes.html")
    command = ["report", str(week[0] / "monday"), "--output"]
    assert [cli.main([*command, it]) for it in ("notes.html", "a.html", "a.html")] == [2, 0, 0]
    assert mine.read_text() == "mine" and NOT_OURS in capsys.readouterr().err


def test_the_cache_removes_only_its_own(monkeypatch, tmp_path):
    monkeypatch.setenv("RECSYS_CACHE_DIR", str(tmp_path / "data"))
    for kind in ("prepared", "frames", "pieces", "synthetic"):
        for name in ("2024/mine.csv", "2024/checksums.json", "2024010112000000/mine.csv"):
            put(f"data/{kind}/{name}")
    put("data/runs/notes.json", '{"mine": 1}')
    before = contents("data")
    with ShardCache.of_log("log.csv").held():
        assert len(contents("data")) > len(before)
    assert cli.main(["cache", "--prune"]) == 0 and contents("data") == before


def test_a_frame_outlives_the_cache_and_moves_with_its_run(week, monkeypatch, tmp_path):
    monkeypatch.setenv("RECSYS_CACHE_DIR", str(tmp_path / "cache"))
    settings = [it for it in week[1] if not it.startswith("data.path")]
    summary = recsys.train([*settings, "run_dir=run"], data=pd.read_csv(week[0] / "log.csv"))
    shutil.rmtree("cache")
    Path("run").rename("moved")
    assert scoring.evaluate("moved", device="cpu")["test"] == pytest.approx(summary["test"])
    recsys.train(["experiment=moved/config.yaml", "run_dir=like", "seed=1"])
    shutil.rmtree("cache"), shutil.rmtree("moved")
    assert recsys.train(["experiment=like/config.yaml", "trainer.max_steps=3"])["steps"] == 3


def test_small_files_of_the_encoder_that_are_written_over_change_no_score(week):
    scorer = recsys.Scorer.load(shutil.copytree(week[0] / "live", "live"))
    before = scorer.score(week[0] / "log.csv")
    for file in contents("live/encoder"):
        file.write_bytes(bytes(file.stat().st_size))
    np.testing.assert_array_equal(scorer.score(week[0] / "log.csv"), before)


def test_a_mapped_file_that_is_written_over_stops_the_model(week, monkeypatch):
    monkeypatch.setattr(exports, "_MOST_READ_BYTES", 0)
    trained = from_export(shutil.copytree(week[0] / "live", Path("live")), None, "cpu")
    batch = next(next(trained.encoder.read(week[0] / "log.csv")).batches(8, 0, 1))
    Path("live").rename("moved")
    Path("moved/encoder/vocabulary-0.arrow").unlink()
    assert trained.module(batch).isfinite().all()
    Path("moved/model.safetensors").write_bytes(b"")
    with pytest.raises(UserError, match=r"model\.safetensors was written over"):
        trained.module(batch)


def test_a_scorer_refuses_a_mapped_file_that_is_written_over_and_keeps_a_users_vectors(monkeypatch):
    monkeypatch.setattr(exports, "_MOST_READ_BYTES", 0)
    scorer = recsys.Scorer.load(shutil.copytree(RELEASED / "towers-fp32", "live"))
    item, mine = scorer.item_vectors()[0][0], put("mine.parquet")
    assert scorer.write_vectors("item", "a.parquet") and scorer.write_vectors("user", "a.parquet")
    assert scorer.write_vectors("item", shutil.copyfile("a.parquet", "unsigned.parquet"))
    pyarrow.parquet.write_table(pa.table({"id": ["a"], "vector": [[0.5]]}), "pretrained.parquet")
    for file in (mine, "pretrained.parquet"):
        with pytest.raises(UserError, match=NOT_OURS):
            scorer.write_vectors("item", file)
    Path("live/model.safetensors").write_bytes(b"")
    for call in (lambda: scorer.score(RELEASED / "log.csv"), lambda: scorer.similar_items(item)):
        with pytest.raises(UserError, match="was written over"):
            call()
