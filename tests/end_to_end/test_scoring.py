"""evaluate, predict, recommend, export and the Python scorer, on one run of each kind."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.numpy import load_file, save_file

from recsys.app import train
from recsys.app.scoring import evaluate, export, predict, recommend
from recsys.errors import UserError
from recsys.inference.load import from_export
from recsys.serving import Scorer
from recsys.serving.export import FORMAT
from recsys.storage import ChecksumManifest
from tests.support.planted import TASTES, planted_rows, write_data_config, write_log
from tests.support.ranks import run_ranks

QUICK = ["trainer.batch_size=256", "optimizer.lr=0.2", "dense_optimizer.lr=0.01"]
NOTES = ['say "hi", twice', "two\nlines", "007", "=1+1"]


def make_everything(folder):
    ranking = [f"data={folder}/ranking.yaml", f"run_dir={folder}/run", "trainer.epochs=3"]
    # Lazily caught-up rows, and shards of every shape, must all reach the export.
    ranking += ["optimizer=ensemble_rowwise_adagrad", "optimizer.step_mode=scaling"]
    ranking += ["tables.user.sharding=row_wise", "tables.item.placement.weights=disk"]
    ranking += ["tables.a.optimizer=adagrad", "tables.a.sharding=column_wise"]
    train([*ranking, "tables.b.sharding=data_parallel", "model.norm=batch", *QUICK])
    export(folder / "run", folder / "export")
    export(folder / "run", folder / "int8", int8=True)
    retrieval = [f"data={folder}/retrieval.yaml", f"run_dir={folder}/towers", "model=two_tower"]
    train([*retrieval, "embedding_dim=4", "trainer.max_steps=40", "trainer.eval_every=40", *QUICK])
    export(folder / "towers", folder / "towers-export")


def use_everything(folder, name):
    for source in ("run", "export"):
        output = folder / f"{name}-{source}.parquet"
        predict(folder / source, folder / "test.parquet", output, keep=["additive", "user"])
    for source in ("towers", "towers-export"):
        recommend(folder / source, folder / f"{name}-{source}.parquet", top_k=45)
    on_file = [evaluate(folder / s, folder / "test.parquet") for s in ("run", "export", "int8")]
    return evaluate(folder / "run"), *on_file, evaluate(folder / "towers")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scoring")
    for seed, (part, rows) in enumerate({"train": 2000, "valid": 60, "test": 203}.items()):
        write_log(folder, part, rows, seed)
    write_data_config(folder, "ranking", label="additive")
    towers = {"item": "liked", "ids": ["user", "liked"], "numbers": [], "features": {}}
    write_data_config(folder, "retrieval", **towers, path=str(write_log(folder, "few", 700, 3)))
    run_ranks(2, make_everything, folder)
    return folder


@pytest.fixture(scope="module", params=[1, 3])
def used(request, folder):
    return request.param, run_ranks(request.param, use_everything, folder, request.param)[-1]


def summary(run):
    return json.loads((run / "summary.json").read_text())


def test_all_ways_to_score_agree_and_give_the_summarys_auc(folder, used):
    from sklearn.metrics import log_loss, roc_auc_score

    rows, wanted = pq.read_table(folder / "test.parquet"), summary(folder / "run")["test"]
    scores = Scorer.load(folder / "export").score(rows.to_pandas().drop(columns="additive"))
    for source in ("run", "export"):
        found = pq.read_table(folder / f"{used[0]}-{source}.parquet").to_pydict()
        assert list(found) == ["additive", "user", "score"]
        assert found["user"] == rows["user"].to_pylist()
        np.testing.assert_allclose(found["score"], scores, atol=1e-5)
        if (used[0], source) == (1, "export"):
            np.testing.assert_array_equal(found["score"], scores)
        labels = np.array(found["additive"], int)
        assert roc_auc_score(labels, found["score"]) == pytest.approx(wanted["auc"], abs=1e-9)
        assert log_loss(labels, found["score"]) == pytest.approx(wanted["logloss"], abs=1e-5)


def test_evaluate_repeats_the_summary(folder, used):
    parts, run, exported, int8, towers = used[1]
    for found, name in ((parts, "run"), (towers, "towers")):
        for part in ("valid", "test"):
            assert found[part] == pytest.approx(summary(folder / name)[part], abs=1e-5)
    assert run == pytest.approx(parts["test"], abs=1e-5)
    assert exported == pytest.approx(parts["test"], abs=1e-5)
    assert 0 < abs(int8["logloss"] - run["logloss"]) < 0.005


def test_recommendations_are_raw_unseen_and_in_order(folder, used):
    found = pq.read_table(folder / f"{used[0]}-towers.parquet").to_pandas()
    log = pa.concat_tables(pq.read_table(folder / f"{p}.parquet") for p in ("few", "valid", "test"))
    seen = log.to_pandas().groupby("user")["liked"].agg(set)
    assert set(found["user"]) == set(seen.index)
    tasteful = []
    for user, rows in found.groupby("user"):
        assert not seen[user] & set(rows["item"]) and rows["item"].is_unique
        assert list(rows["rank"]) == list(range(1, min(45, 48 - len(seen[user])) + 1))
        assert rows["score"].is_monotonic_decreasing
        if len(seen[user]) < 8:
            tasteful.append(int(rows["item"].iloc[0][1:]) % TASTES == int(user) % TASTES)
    assert np.mean(tasteful) > 0.85
    again = pq.read_table(folder / f"{used[0]}-towers-export.parquet")["score"]
    scores = Scorer.load(folder / "towers-export").score(found.rename(columns={"item": "liked"}))
    np.testing.assert_allclose([again, scores], [found["score"]] * 2, atol=1e-4)


def test_the_export_is_self_contained_and_int8_is_smaller(folder, tmp_path):
    full, small = (load_file(folder / name / "model.safetensors") for name in ("export", "int8"))
    assert full["tables.user.weight"].shape == small["tables.user.weight"].shape == (121, 16)
    assert small["tables.user.weight"].dtype == np.int8
    scale, offset = (small[f"tables.user.{part}"][:, None] for part in ("scale", "offset"))
    assert (
        abs(small["tables.user.weight"] * scale + offset - full["tables.user.weight"]) <= scale
    ).all()
    assert not any(path.is_symlink() for path in (folder / "export").rglob("*"))
    moved = Scorer.load(shutil.copytree(folder / "export", tmp_path / "moved"))
    rows = planted_rows(5, seed=9)
    np.testing.assert_array_equal(moved.score(rows), Scorer.load(folder / "export").score(rows))
    assert moved.score(pa.table(rows).slice(0, 0)).shape == (0,)


def outcomes(calls):
    """What each call printed, or its one message."""
    import contextlib
    import io

    found = []
    for work, args, options in calls:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                work(*args, **options)
            except UserError as error:
                print(error)
        found.append(printed.getvalue())
    return found


def test_csv_keeps_text_and_the_commands_say_what_they_found(folder, tmp_path):
    rows = {"note": NOTES, "user": ["0001", "new", "newer", "0002"], "past": ["i1|i2"] * 4}
    rows |= {"item": ["i1"] * 4, "a": ["a1"] * 4, "b": ["b1"] * 4, "x": [0.5] * 4}
    pyarrow.csv.write_csv(pa.table(rows), tmp_path / "in.csv")
    paths = (folder / "export", tmp_path / "in.csv", tmp_path / "new" / "out.csv")
    calls = [(predict, paths, {"keep": ["note"]})]
    calls += [(export, (folder / "run", tmp_path / "small"), {"int8": True})]
    predicted, exported = run_ranks(1, outcomes, calls)[0]
    assert "Wrote 4 scored rows" in predicted and "user 2" in predicted
    assert re.search(r"test auc: 0\.\d+ in fp32, 0\.\d+ in int8, a loss of", exported)
    found = pyarrow.csv.read_csv(paths[2]).to_pydict()
    assert found["note"] == NOTES and found["score"][1] == found["score"][2] != found["score"][0]


def test_mistakes_get_one_message_on_every_rank_and_lose_nothing(folder, tmp_path):
    run, file, out = folder / "run", folder / "test.parquet", tmp_path / "out.csv"
    out.write_text("earlier")
    pq.write_table(pq.read_table(file).drop_columns("x"), tmp_path / "short.parquet")
    cases = {
        r"\.csv or \.parquet": (predict, (run, file, tmp_path / "out.txt"), {}),
        "is the input file": (predict, (run, file, file), {}),
        "'usr'": (predict, (run, file, out), {"keep": ["usr"]}),
        "scores' own column": (predict, (run, file, out), {"keep": ["score"]}),
        "'x'": (predict, (run, tmp_path / "short.parquet", out), {}),
        "Could not write": (predict, (folder / "export", file, out / "under.csv"), {}),
        "absent": (evaluate, (tmp_path / "absent",), {}),
        "Name a file": (evaluate, (folder / "export",), {}),
        "model=two_tower": (recommend, (folder / "export", out), {}),
        "--top-k": (recommend, (folder / "towers", out), {"top_k": 0}),
        "exists already": (export, (run, tmp_path), {}),
        "an export already": (export, (folder / "export", tmp_path / "again"), {}),
        "can't be imported": (evaluate, (run,), {"model_class": "absent.Model"}),
    }
    for messages in run_ranks(2, outcomes, list(cases.values())):
        for pattern, message in zip(cases, messages, strict=True):
            assert re.search(pattern, message), message
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.csv", "short.parquet"]
    assert out.read_text() == "earlier"


def seal_again(folder):
    """As whoever hands over a foreign export can."""
    (folder / "checksums.json").unlink()
    ChecksumManifest.put_on(folder, ["model.safetensors"])


def edit_manifest(change):
    def edit(folder):
        manifest = json.loads((folder / "model.json").read_text())
        change(manifest)
        (folder / "model.json").write_text(json.dumps(manifest))
        seal_again(folder)

    return edit


def drop_a_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["dense.head.linear.bias"]
    save_file(tensors, folder / "model.safetensors")
    seal_again(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit_manifest(lambda m: m.update(format=FORMAT.version + 1)), "Upgrade recsys"),
        (
            edit_manifest(lambda m: m["model"].update({"model._target_": "planted_code.X"})),
            "never imports",
        ),
        (edit_manifest(lambda m: m["model"].update({"model.extra": 1})), "don't fit"),
        (edit_manifest(lambda m: m["model"].update({"tables.user.dim": 8})), "tables.user.weight"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "damaged"),
        (lambda folder: (folder / "model.json").write_text("[]"), "damaged"),
        (lambda folder: (folder / "model.json").unlink(), "model.json is damaged or missing"),
        (shutil.rmtree, "not an export"),
        (drop_a_tensor, "dense.head.linear.bias"),
    ],
)
def test_a_damaged_or_foreign_export_is_refused(folder, tmp_path, monkeypatch, damage, message):
    (tmp_path / "planted_code.py").write_text("X = None")
    monkeypatch.syspath_prepend(tmp_path)
    damage(shutil.copytree(folder / "export", tmp_path / "copy"))
    with pytest.raises(UserError, match=message):
        from_export(tmp_path / "copy", None, torch.device("cpu"), in_torch=True)
    assert "planted_code" not in sys.modules


def train_the_documented_model(folder, home):
    sys.path.append(str(home))
    chosen = ["model=custom", "model._target_=my_models.Nfm", "model.hidden=[32]"]
    # At a higher rate the tables learn these few rows by heart before the number is used.
    chosen += ["trainer.batch_size=256", "optimizer.lr=0.05", "dense_optimizer.lr=0.03"]
    found = train([f"data={folder}/ranking.yaml", f"run_dir={home}/run", *chosen])
    refusal = outcomes([(export, (home / "run", home / "export"), {})])[0]
    export(home / "run", home / "export", model_class="my_models.Nfm")
    return found["test"], refusal


def test_the_documented_model_of_ones_own_trains_and_exports(folder, tmp_path):
    from sklearn.metrics import log_loss

    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    code = re.search(r"```python\n(# my_models\.py.*?)```", page, re.DOTALL)[1]
    (tmp_path / "my_models.py").write_text(code)
    test, refusal = run_ranks(2, train_the_documented_model, folder, tmp_path)[0]
    scores = Scorer.load(tmp_path / "export").score(folder / "test.parquet")
    assert "my_models" not in sys.modules
    assert test["auc"] > 0.9 and "--model-class" in refusal
    labels = pq.read_table(folder / "test.parquet")["additive"]
    assert log_loss(labels, scores) == pytest.approx(test["logloss"], abs=1e-5)
