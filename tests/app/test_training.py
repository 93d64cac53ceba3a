import itertools
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from recsys.app.stored import dataset_of
from tests.support.jobs import last_tensors, train

ENSEMBLE = "optimizer=ensemble_rowwise_adagrad"


def write_log(path, users=range(30), rows=1500):
    random = np.random.default_rng(0)
    ids = {"user": random.choice(list(users), rows)}
    ids |= {name: random.integers(size, size=rows) for name, size in (("item", 25), ("shop", 7))}
    ids["tag"] = random.integers(11, size=rows)
    columns = {name: [f"{name[0]}{value}" for value in values] for name, values in ids.items()}
    clicked = random.random(rows) < 0.2 + 0.6 * (ids["user"] % 2)
    pq.write_table(pa.table({**columns, "clicked": clicked}), path)
    return ["data=file", f"data.path={path}", "data.label=clicked"]


def test_evaluating_in_between_leaves_the_final_weights_unchanged():
    job = [ENSEMBLE, "model.dropout=0.2", "model.norm=batch", "trainer.max_steps=25"]
    often, never = train(2, [*job, "trainer.eval_every=3"], [*job, "trainer.eval_every=1000"])
    torch.testing.assert_close(last_tensors(often), last_tensors(never), rtol=0, atol=0)


def test_with_the_defaults_the_three_step_modes_give_three_different_models():
    jobs = [[ENSEMBLE, f"optimizer.step_mode={mode}", "trainer.epochs=1"] for mode in range(3)]
    summaries = train(1, *jobs, ["trainer.epochs=1"])
    for one, other in itertools.combinations(summaries, 2):
        assert abs(one["test"]["logloss"] - other["test"]["logloss"]) > 1e-6


def test_four_tables_with_their_own_options_give_the_same_model_on_any_ranks():
    own = {
        "user": "optimizer=adam init=normal placement.state=disk sharding=row_wise dim=12",
        "item": "optimizer=adagrad init=xavier_uniform placement=host sharding=column_wise dim=64",
        "shop": "optimizer=ensemble_rowwise_adagrad optimizer.step_mode=nesterov "
        "init=kaiming_normal placement=managed_momentum sharding=data_parallel",
        "tag": "optimizer=lamb init=truncated_normal placement=disk sharding=table_wise dim=10",
    }
    job = [*write_log("log.parquet"), "trainer.max_steps=25"]
    job += [f"tables.{table}.{key}" for table, keys in own.items() for key in keys.split()]
    one, two, three = (train(ranks, job)[0] for ranks in (1, 2, 3))

    expected = last_tensors(one)
    assert expected["tables.user.m"].shape == (31, 12)
    assert expected["tables.item.v"].shape == (26, 64)
    assert {"tables.shop.ema", "tables.tag.m"} <= expected.keys()
    for summary in (two, three):
        torch.testing.assert_close(last_tensors(summary), expected, rtol=1e-3, atol=1e-4)
        assert summary["test"]["auc"] == pytest.approx(one["test"]["auc"], abs=1e-3)
    shards = json.loads(Path(three["run_dir"], "plan.json").read_text())["shards"]
    assert {shard["table"]: shard["sharding"] for shard in shards} == {
        table: keys.partition("sharding=")[2].split()[0] for table, keys in own.items()
    }
    assert sum(shard["table"] == "item" for shard in shards) >= 2
    assert {shard["table"] for shard in shards if shard["bytes"].get("disk")} == {"user", "tag"}


def test_a_stored_config_continues_its_run():
    job = ["tables.u*.optimizer=adam", "schedule=warmup", "trainer.eval_every=100"]
    straight, _ = train(
        1, [*job, "trainer.max_steps=12"], [*job, "trainer.max_steps=7", "run_dir=stopped"]
    )
    [continued] = train(1, ["experiment=stopped/config.yaml", "trainer.max_steps=12"])
    assert continued["run_dir"] == "stopped"
    torch.testing.assert_close(last_tensors(continued), last_tensors(straight), rtol=0, atol=0)


def test_known_ids_keep_their_vectors_in_a_warm_start_and_from_a_file():
    pq.write_table(pa.table({"id": ["u20"], "vector": [[0.5] * 8]}), "vectors.parquet")
    from_file = "init=pretrained init.path=vectors.parquet init.id_column=id frozen=true"
    monday = [*write_log("monday.parquet"), *(f"tables.user.{key}" for key in from_file.split())]
    tuesday = [*write_log("tuesday.parquet", users=range(15, 45)), "tables.user.frozen=true"]
    summaries = train(
        2,
        [*monday, "trainer.max_steps=2", "run_dir=monday"],
        [*tuesday, "trainer.max_steps=2", "init_from=monday"],
    )
    for summary, rows in zip(summaries, (31, 46), strict=True):
        weights = last_tensors(summary)["tables.user.weight"]
        vocabulary = dataset_of(Path(summary["run_dir"])).encoder.vocabulary("user")
        assert len(weights) == rows
        marked = (weights == 0.5).all(1).nonzero().flatten().tolist()
        assert marked == vocabulary.rows_of(pa.array(["u20"])).tolist()


def test_a_runs_data_is_prepared_again_from_anywhere_when_the_cache_is_gone(tmp_path, monkeypatch):
    monkeypatch.setenv("RECSYS_CACHE_DIR", str(tmp_path / "cache"))
    [summary] = train(1, [*write_log("log.parquet"), "trainer.max_steps=1", "run_dir=run"])
    (tmp_path / "cache").rename(tmp_path / "elsewhere")
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert dataset_of(tmp_path / "run").rows("test") == summary["test"]["rows"]

    (tmp_path / "cache").rename(tmp_path / "gone")
    write_log(tmp_path / "log.parquet", rows=1400)
    with pytest.raises(ValueError, match="has changed since"):
        dataset_of(tmp_path / "run")


def test_decay_rows_scales_each_tables_decay_by_the_size_of_the_training_part():
    job = [*write_log("log.parquet"), "trainer.max_steps=5", "tables.tag.optimizer=sgd"]
    job.append("data.split=random")
    scaled, plain, unscaled = train(
        1,
        [*job, "optimizer.weight_decay=0.25", "decay_rows=2400"],  # 1,200 rows train.
        [*job, "optimizer.weight_decay=0.5"],
        [*job, "optimizer.weight_decay=0.25"],
    )
    torch.testing.assert_close(last_tensors(scaled), last_tensors(plain), rtol=0, atol=0)
    assert scaled["test"]["logloss"] != unscaled["test"]["logloss"]
