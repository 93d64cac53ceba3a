"""Growing tables in real runs. `tests/life_cycle` pairs them with every other option."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch

import recsys
from recsys.app.scoring import export, predict
from recsys.app.training import open_trainer
from recsys.data.encoder.key_index import keys_of
from recsys.errors import UserError
from recsys.growing import starting
from recsys.runs.report import write_report
from tests.support.ranks import run_ranks
from tests.support.runs import (
    assert_same_end,
    checkpoint_at,
    config_of,
    lines_of,
    run,
    tensors_of,
    write_log,
)

SMALL = ["data.vocabulary=growing", "tables.*.capacity=8", "trainer.batch_size=4"]
SHORT = ["trainer.max_steps=12", "trainer.eval_every=4", "trainer.log_every=2"]


@pytest.fixture
def log(tmp_path):
    return write_log(tmp_path / "log.csv")


def rows_of(step, table, ids):
    return step.maps.find(keys_of(pa.array(ids)), [table], [len(ids)])


def _newcomers(settings, folder):
    """For each id that a step admitted, what its row held before the step's update."""
    found = {}
    with open_trainer(config_of(settings, folder)) as trainer:
        step, ids = trainer.step, [f"id{number}" for number in range(14)]
        names = ["weight", *step.tables.options["user"].optimizer.states]
        for number, batch, _ in step.batches(0, 12):
            before = rows_of(step, "user", ids)
            batch = step.growing.admit(batch)
            arrays = {name: step.tables.gather("user", name) for name in names}
            for id_, old, row in zip(ids, before, rows_of(step, "user", ids), strict=True):
                if row and row != old:
                    found.setdefault(id_, []).append({n: it[row] for n, it in arrays.items()})
            step.take(number, batch)
    return found


@pytest.mark.parametrize(
    "rule",
    [
        ["optimizer=adam", "sharding=column_wise", "placement=disk"],
        ["optimizer=ensemble_rowwise_adagrad", "optimizer.step_ema=1", "optimizer.step_swap=2"],
    ],
)
def test_an_id_starts_afresh_with_the_same_weights_in_any_row(rule, log, tmp_path, monkeypatch):
    settings = [*log, *SMALL, *rule, "init={_name_:uniform,min:-0.3,max:0.1}"]
    with monkeypatch.context() as patch:  # The two ways to start a row must agree.
        patch.setattr(starting, "_line_of", lambda shard: None)
        roomy = _newcomers([*settings, "tables.*.capacity=99"], tmp_path / "roomy")
    tight = run_ranks(2, _newcomers, settings, tmp_path / "tight")[0]
    assert max(map(len, tight.values())) > 1
    assert len({tuple(its[0]["weight"].tolist()) for its in roomy.values()}) == len(roomy) > 7
    for id_, admissions in tight.items():
        for arrays in admissions:
            for name, values in arrays.items():
                first = roomy[id_][0]["weight"] * (name in ("weight", "ema"))
                assert (values == first).all(), name


def test_a_stopped_run_ends_as_an_unbroken_one_and_other_ranks_decide_alike(log, tmp_path):
    settings = [*log, *SMALL, *SHORT, "tables.user.admit_after=2", "tables.item.evict=lfu"]
    summary = run(settings, tmp_path / "calm")
    assert all(table["evictions"] for table in summary["growing"].values())
    assert isinstance(run(settings, tmp_path / "stopped", signal_at=5), SystemExit)
    assert run([f"experiment={tmp_path}/stopped/config.yaml"], tmp_path / "stopped")["steps"] == 12
    assert_same_end(tmp_path / "stopped", tmp_path / "calm")
    assert lines_of(tmp_path / "stopped") == lines_of(tmp_path / "calm")

    run_ranks(3, run, settings, tmp_path / "three")
    ours, theirs = (tensors_of(checkpoint_at(tmp_path / name)) for name in ("calm", "three"))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)

    page = write_report([tmp_path / "calm"], tmp_path / "report.html").read_text()
    assert "Share of lookups on row 0" in page and "Occupancy" in page


def test_evaluation_admits_nothing(log, tmp_path):
    with open_trainer(config_of([*log, *SMALL], tmp_path / "run")) as trainer:
        trainer._evaluate("valid")
        assert not any(any(its.values()) for its in trainer.step.maps.statistics().values())


def test_a_sequence_model_shows_row_0_for_an_unknown_item(log, tmp_path):
    settings = [it for it in log if not it.startswith("model.")]
    settings += ["model=sasrec", "data.user=user", "data.item=item", "data.vocabulary=growing"]
    settings += ["data.time=x", "data.unknown_rate=0.5"]
    with open_trainer(config_of(settings, tmp_path / "run")) as trainer:
        rows = trainer.step.growing.admit(trainer.step.loader.batch(0)).ids["item"].values()
        assert rows[:-1].all() and not rows[-1] and not rows_of(trainer.step, "item", [""])


def test_predict_knows_a_sequence_models_users_by_their_events(log, tmp_path, capsys):
    settings = [it for it in log if not it.startswith("model.")]
    settings += ["model=sasrec", "data.user=user", "data.item=item", "data.vocabulary=growing"]
    run([*settings, "data.time=x", "trainer.max_steps=2"], tmp_path / "run")
    (file := tmp_path / "new.csv").write_text("user,item,x\nid1,id1,9\nid2,id1,9\nnobody,id1,9\n")
    _scores(tmp_path / "run", file, tmp_path)
    assert "scored as unknown: user 1." in capsys.readouterr().out


def _scores(source, file, folder):
    predict(source, file, folder / "scores.parquet", device="cpu")
    return pyarrow.parquet.read_table(folder / "scores.parquet")["score"].to_numpy()


@pytest.mark.parametrize("old", ["fixed", "growing"])
@pytest.mark.parametrize("new", [["data.vocabulary=fixed"], ["tables.*.capacity=200000"]])
def test_a_warm_start_carries_ids_between_any_kinds_of_table(old, new, log, tmp_path):
    settings = [*log, "model=deepfm", "data.vocabulary=growing", "trainer.epochs=1"]
    settings.remove("model.cross_layers=1")
    run(settings, tmp_path / "old", f"data.vocabulary={old}")
    still = ["optimizer.lr=0", "dense_optimizer.lr=0", f"init_from={tmp_path}/old", *new]
    assert run(settings, tmp_path / "new", *still)["steps"] == 5
    before, after = (
        _scores(tmp_path / it, tmp_path / "log.csv", tmp_path) for it in ("old", "new")
    )
    np.testing.assert_allclose(after, before, atol=1e-6)


def test_a_pretrained_vector_goes_to_its_id_and_strangers_are_counted(log, tmp_path):
    table = pa.table({"id": ["id3", "other"], "vector": [[0.5] * 8, [0.25] * 8]})
    pyarrow.parquet.write_table(table, tmp_path / "vectors.parquet")
    init = f"tables.item.init={{_name_:pretrained,path:{tmp_path}/vectors.parquet,id_column:id}}"
    settings = [
        *log,
        "data.vocabulary=growing",
        init,
        "tables.item.frozen=true",
        "trainer.epochs=1",
    ]
    with open_trainer(config_of(settings, tmp_path / "run")) as trainer:
        trainer.fit()
        (row,) = rows_of(trainer.step, "item", ["id3"])
        assert trainer.step.tables.gather("item")[row].tolist() == [0.5] * 8
    export(tmp_path / "run", tmp_path / "export", int8=True, device="cpu")
    scorer = recsys.Scorer.load(tmp_path / "export")
    scorer.score({"user": ["id1", "id2"], "item": ["id3", "other"], "x": [0, 0]})
    assert scorer.unknown == {"item": 1}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("tables.user.capacity=5 data.vocabulary=fixed", "tables.user.capacity=5: is for"),
        ("tables.user.capacity=1", "tables.user.capacity=1: must be from 2"),
        ("tables.user.admit_after=0", "admit_after=0: must be from 1"),
        ("tables.user.evict=fifo", "evict"),
        ("data.min_count=5000", "admit_after=5000: must be from 1 to 4095"),
        ("tables.user_linear.capacity=5", "tables.user_linear matches no table"),
        ("tables.user.init={_name_:pretrained,path:v.npy}", "tables.user.init.id_column"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, words, log, tmp_path):
    error = run([*log, "data.vocabulary=growing"], tmp_path / "run", *settings.split())
    assert isinstance(error, UserError) and words in str(error)
    assert "tables.user.tables" not in str(error) and str(error).count(" item") <= 1


def test_a_run_cannot_continue_with_another_way_of_growing(log, tmp_path):
    run([*log, *SMALL, "trainer.max_steps=1"], tmp_path / "run")
    error = run([*log, *SMALL, "tables.user.evict=lfu"], tmp_path / "run")
    assert "tables.user.evict: was lru, now lfu" in str(error)
