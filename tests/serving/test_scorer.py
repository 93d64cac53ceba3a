"""`Scorer` on a two-tower model whose users each like one category, and on exports of others."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from recsys import Scorer
from recsys.app.scoring import export, recommend
from recsys.cli import main
from recsys.errors import UserError
from recsys.serving import requests, served
from recsys.serving.search import ItemVectors
from tests.serving.shop import CONTEXT, RELEASED, ROWS, exported
from tests.support.ranks import run_ranks
from tests.support.runs import run

USERS, ITEMS, CATEGORIES = 60, 400, 4


def _make(folder):
    random, rows = np.random.default_rng(0), 3000
    user = random.integers(USERS, size=rows)
    item = random.integers(ITEMS // CATEGORIES, size=rows) * CATEGORIES + user % CATEGORIES
    log = {"user": [f"u{n}" for n in user], "item": [f"i{n}" for n in item]}
    log |= {"time": np.arange(rows), "category": [f"c{n % CATEGORIES}" for n in item]}
    log["position"] = np.arange(rows) % 9
    log["clicked"] = random.random(rows) < 0.8
    pd.DataFrame(log).to_csv(folder / "log.csv", index=False)
    data = [
        *("data=file", f"data.path={folder}/log.csv", "data.user=user", "data.item=item"),
        *("data.time=time", "data.ids=[category]", "data.label=clicked", "data.infer=false"),
        *("data.features.before={kind:history,max_length:5}", "data.split=random", "device=cpu"),
    ]
    towers = ["model=two_tower", "model.item_side=[category]", "trainer.batch_size=100"]
    towers += ["data.features.hour={kind:hour,column:time}", "data.numbers=[position]"]
    run(data, folder / "run", *towers, "trainer.epochs=2", "dense_optimizer.lr=0.01")
    run(data, folder / "ranker-run", "trainer.max_steps=2")
    export(folder / "run", folder / "towers")
    export(folder / "run", folder / "indexed", faiss=True, int8=True)
    export(folder / "ranker-run", folder / "ranker")
    recommend(folder / "run", folder / "top.parquet", top_k=7)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    run_ranks(1, _make, folder := tmp_path_factory.mktemp("towers"))
    return folder


@pytest.fixture
def towers(folder):
    return Scorer.load(folder / "towers")


def categories(items):
    return [f"c{int(item[1:]) % CATEGORIES}" for item in items]


def test_one_user_gets_the_list_of_the_command_with_the_models_own_scores(folder, towers):
    everyone = parquet.read_table(folder / "top.parquet").to_pandas()
    for user, wanted in everyone.groupby("user"):
        found = towers.recommend({"user": user}, top_k=7).to_pydict()
        assert list(found) == ["rank", "item", "score"] and found["rank"] == [*range(1, 8)]
        np.testing.assert_allclose(found["score"], wanted.score, atol=1e-5)
        rows = {"item": found["item"], "category": categories(found["item"])}
        np.testing.assert_allclose(towers.score(rows, {"user": user}), found["score"], atol=1e-5)


def test_a_request_may_omit_what_the_towers_leave_out(towers):
    row = {"user": "u1", "item": "i1", "category": "c1"}
    assert towers.score([row]) == towers.score([row | {"position": 3, "time": 10**6}])
    with pytest.raises(UserError, match="no column 'category'"):
        towers.score([{"user": "u1", "item": "i1"}])


def test_seen_items_are_left_out_unless_asked_for(folder, towers):
    log = pd.read_csv(folder / "log.csv")
    everything, seen = set(log.item), set(log.item[log.user == "u1"])

    def offered(context, **options):
        return set(towers.recommend(context, top_k=10**6, **options)["item"].to_pylist())

    assert offered({"user": "u1"}) == everything - seen
    assert offered({"user": "u1", "before": ["i2", "new"]}) == everything - seen - {"i2"}
    assert offered({"user": "u1"}, exclude_seen=False) == everything


@pytest.mark.parametrize("category", range(CATEGORIES))
def test_a_history_alone_describes_a_user(towers, category, capsys):
    history = [f"i{category + CATEGORIES * n}" for n in range(5)]
    items = towers.recommend({"before": history})["item"].to_pylist()
    assert categories(items).count(f"c{category}") >= 7 and not set(items) & set(history)
    assert capsys.readouterr().err == ""


def test_vectors_give_the_scores_and_the_similar_items(towers):
    ids, items = towers.item_vectors()
    users = towers.user_vectors({"user": ["u1", "u2"], "before": [None, ["i1"]]})
    rows = {"item": ids, "category": categories(ids)}
    np.testing.assert_allclose(items @ users[0], towers.score(rows, {"user": "u1"}), atol=1e-5)
    wanted = towers.score(rows, {"user": "u2", "before": ["i1"]})
    np.testing.assert_allclose(items @ users[1], wanted, atol=1e-5)
    units = items / np.linalg.norm(items, axis=1, keepdims=True)
    cosines = units @ units[ids.index("i5")]
    similar = towers.similar_items("i5", top_k=4).to_pydict()
    np.testing.assert_allclose(similar["score"], np.sort(cosines)[::-1][1:5], atol=1e-6)
    np.testing.assert_allclose(similar["score"], cosines[[*map(ids.index, similar["item"])]], 1e-5)


def test_vectors_go_to_parquet(folder, towers, tmp_path):
    for role in ("item", "user"):
        command = ["vectors", str(folder / "towers"), role, "-o", f"{tmp_path}/{role}.parquet"]
        assert main(command) == 0
    items, users = (pd.read_parquet(tmp_path / f"{role}.parquet") for role in ("item", "user"))
    assert list(items.id) == towers.item_vectors()[0] and len(users) == USERS
    np.testing.assert_array_equal(np.stack(items.vector), towers.item_vectors()[1])
    wanted = towers.user_vectors({"user": users.id})
    np.testing.assert_allclose(np.stack(users.vector), wanted, atol=1e-6)


def test_equal_items_come_in_the_catalogs_order_for_every_k():
    random = np.random.default_rng(0)
    vectors = random.normal(size=(5, 67)).astype(np.float32)[random.integers(5, size=200)]
    query, left_out = vectors[0], np.array([3, 50])
    scores = np.array([sum(map(float, row.astype(float) * query)) for row in vectors], np.float32)
    wanted = [i for i in np.argsort(-scores, kind="stable") if i not in left_out]
    for k in (1, 7, 60, 198, 999):
        assert ItemVectors.of(vectors).best(query, k, left_out)[0].tolist() == wanted[:k]


def test_an_index_finds_about_what_it_says(folder, capsys, monkeypatch):
    indexed, exact = (Scorer.load(folder / "indexed", exact=it) for it in (False, True))
    facts = json.loads((folder / "indexed/model.json").read_text())["faiss"]
    assert capsys.readouterr().err.count(f"finds {facts['recall']:.1%} of the exact top 10") == 1
    assert facts["probes"] < facts["lists"]
    hits = []
    for user in ({"user": f"u{n}"} for n in range(USERS)):
        found, best = (it.recommend(user, exclude_seen=False)["score"] for it in (indexed, exact))
        hits.append(found.to_numpy() >= best[-1].as_py())
        assert len(indexed.recommend(user, top_k=300)) == 300
    assert np.mean(hits) == pytest.approx(facts["recall"], abs=0.04) and np.mean(hits) > 0.9
    monkeypatch.setitem(sys.modules, "faiss", None)
    with pytest.raises(UserError, match="pip install faiss-cpu"):
        Scorer.load(folder / "indexed")


def test_a_ranker_takes_what_follows_the_item_from_its_latest_row(folder):
    items, context = ["i1", "i2", "i3"], {"user": "u1"}
    ranker = served.Served.open(folder / "ranker")
    wanted = ranker.score({"item": items, "category": categories(items)}, context).scores
    np.testing.assert_array_equal(ranker.rank(items, context).scores, wanted)
    with pytest.raises(UserError, match="no column 'category'"):
        ranker.score({"item": items}, context)


def test_a_recommendation_takes_no_column_of_the_item():
    scorer = Scorer.load(RELEASED / "towers-fp32")
    with pytest.raises(UserError, match="'brand', which describes the item"):
        scorer.recommend({"user": "013", "brand": "b1"})


def test_unknown_ids_are_said_once_and_counted(towers, capsys):
    for _ in range(2):
        towers.score({"item": ["i1", "new"], "category": ["c1", "c1"]}, {"user": "u1"})
    assert capsys.readouterr().err.count("scored as unknown: item 1.") == 1
    assert towers.unknown == {"item": 2}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.recommend({"user": "u1", "befor": []}), "'befor'.*Did you mean 'before'"),
        (lambda s: s.recommend({"user": "u1", "User": "u2"}), "'User' beside 'user'"),
        (lambda s: s.score({"itm": ["i1"]}), "no column 'user', 'item', 'category'"),
        (lambda s: s.recommend({}), "needs 'user', or a history"),
        (lambda s: s.recommend("u1"), "must map names to values"),
        (lambda s: s.recommend({"user": ["u1"]}), "context.user: it is not a single value"),
        (lambda s: s.recommend({"user": "u1", "item": "i1"}), "has 'item'"),
        (lambda s: s.recommend({"user": "u1"}, top_k=0), "top_k=0"),
        (lambda s: s.similar_items("new"), "item='new'"),
        (lambda s: s.user_vectors({"usr": ["u1"]}), "no column 'user'"),
        (lambda s: s.score({"item": "i1"}), "'item'.*one value, not a column"),
        (lambda s: s.score({"item": ["i1"], "user": []}), "'user' has 0 values"),
        (lambda s: s.score("log.csv", {"user": "u1"}), "not with a file"),
        (lambda s: s.write_vectors("item", "items.csv"), r"\.parquet"),
    ],
)
def test_a_mistake_is_named(towers, call, message):
    with pytest.raises(UserError, match=message):
        call(towers)


def test_a_ranking_model_has_no_vectors(folder):
    with pytest.raises(UserError, match="model=two_tower"):
        Scorer.load(folder / "ranker").recommend({"user": "u1"})


def test_every_kind_of_frame_and_size_gives_the_same_scores(folder, towers, monkeypatch):
    frame = pd.read_csv(folder / "log.csv").sample(50, random_state=0).assign(user="u1")
    frame.loc[frame.index[0], "item"] = None
    wanted, rest = towers.score(frame), frame.drop(columns="user")
    for most in (4096, 7):
        monkeypatch.setattr(requests, "ROWS_AT_ONCE", most)
        monkeypatch.setattr(served, "ROWS_AT_ONCE", most)
        for convert in (
            *(pd.DataFrame, pa.table, lambda it: it.to_dict("records")),
            lambda it: pa.table(it).to_reader(),
            lambda it: {name: iter(it[name]) for name in it},
        ):
            np.testing.assert_allclose(towers.score(convert(frame)), wanted, atol=1e-5)
            np.testing.assert_allclose(
                towers.score(convert(rest), {"user": "u1"}), wanted, atol=1e-5
            )


@pytest.mark.parametrize("released", [False, True])
def test_many_threads_get_what_one_gets(tmp_path_factory, released):
    folder = RELEASED / "ranking-fp32" if released else exported(tmp_path_factory, "ranking")
    contexts = [CONTEXT | {"user": f"{n:03d}"} for n in range(20)] * 5
    shared, alone = Scorer.load(folder), Scorer.load(folder)
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda context: shared.score(ROWS, context), contexts))
    np.testing.assert_array_equal(found, [alone.score(ROWS, context) for context in contexts])
    assert shared.unknown == alone.unknown != {}


def test_a_released_export_recommends_through_torch_and_says_so(capsys):
    scorer = Scorer.load(RELEASED / "towers-fp32")
    assert "scores through torch" in capsys.readouterr().err
    for user, wanted in pd.read_csv(RELEASED / "recommended.csv", dtype=str).groupby("user"):
        found = scorer.recommend({"user": user}, top_k=len(wanted))["score"]
        np.testing.assert_allclose(found, wanted.score.astype(float), atol=1e-5)


_LIGHT = """
import sys, shutil
from recsys import Scorer
ranker, towers = Scorer.load("ranker"), Scorer.load("towers")
shutil.rmtree("ranker"), shutil.rmtree("towers")
assert len(ranker.score({"item": ["i1", "i2"], "category": ["c1", "c2"]}, {"user": "u1"})) == 2
assert not {"pandas", "duckdb"} & set(sys.modules)
assert len(ranker.score(sys.argv[1])) == 3000 and len(towers.recommend({"user": "u1"})) == 10
print(*{"torch", "torchrec", "fbgemm_gpu", "numba", "hydra", "omegaconf"} & set(sys.modules))
"""


def test_serving_imports_nothing_heavy_and_needs_its_folder_no_more(folder, tmp_path):
    for name in ("ranker", "towers"):
        shutil.copytree(folder / name, tmp_path / name)
    command = [sys.executable, "-c", _LIGHT, folder / "log.csv"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "\n"), done.stderr


def _replace(run_folder, target):
    export(run_folder, target, replace=True)
    (target / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match=r"notes\.txt, which --replace would delete"):
        export(run_folder, target, replace=True)
    with pytest.raises(UserError, match="add --replace"):
        export(run_folder, target)


def test_an_export_is_replaced_under_a_scorer_that_goes_on(folder, tmp_path):
    target = shutil.copytree(folder / "towers", tmp_path / "live")
    old = Scorer.load(target)
    before = old.recommend({"user": "u1"})
    run_ranks(2, _replace, folder / "ranker-run", target)
    assert old.recommend({"user": "u1"}) == before
    assert [path.name for path in tmp_path.iterdir()] == ["live"]
    assert served.Served.open(target).retrieves is False
