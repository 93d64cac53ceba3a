"""Requests that a model could answer wrongly without any sign of it."""

import numpy as np
import pandas as pd
import pytest

from recsys import Scorer
from recsys.app.scoring import export
from recsys.errors import UserError
from recsys.serving.served import Served
from tests.support.ranks import run_ranks
from tests.support.runs import run
from tests.support.servers import serving_in_thread

ONCE = [f"once{n}" for n in range(12)]
ROW = {"user": "u1", "item": "i1", "genre": "g1", "device": "d1"}


def _make(folder):
    random, rows = np.random.default_rng(0), 600
    number = np.append(random.integers(20, size=rows - len(ONCE)), range(len(ONCE)))
    log = {"user": [f"u{n}" for n in random.integers(30, size=rows)]}
    log["item"] = [f"i{n}" for n in number[: -len(ONCE)]] + ONCE
    log["time"] = np.arange(rows)[::-1]
    log["genre"] = [f"g{n % 3}" for n in number]
    log["device"] = [f"d{n}" for n in random.integers(3, size=rows)]
    log["tags"] = ["|".join(random.choice(["red", "big", "new"], 2, False)) for _ in range(rows)]
    log["clicked"] = random.random(rows) < 0.8
    pd.DataFrame(log).to_csv(folder / "log.csv", index=False)
    data = [
        *("data=file", f"data.path={folder}/log.csv", "data.user=user", "data.item=item"),
        *("data.time=time", "data.label=clicked", "data.infer=false", "device=cpu"),
        *("data.split=time", "backend=portable", "trainer.max_steps=4", "trainer.batch_size=128"),
    ]
    models = {
        "ranker": ["data.ids=[genre,device]", "data.features.tags.kind=list"],
        "bare": ["model=two_tower", "data.min_count=2"],
        "all": ["model=two_tower", "data.min_count=1"],
        "genres": ["model=two_tower", "data.ids=[genre,device]", "model.item_side=[genre]"],
        "asked": ["model=two_tower", "data.ids=[genre]", "model.user_side=[genre]"],
        "sasrec": ["model=sasrec", "data.vocabulary=growing", "data.split=leave_one_out"],
    }
    for name, settings in models.items():
        run(data, folder / f"{name}-run", *settings)
        export(folder / f"{name}-run", folder / name)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    run_ranks(1, _make, folder := tmp_path_factory.mktemp("answers"))
    return folder


def test_a_column_that_follows_the_item_is_refused_in_a_recommendation(folder):
    context = {"user": "u1", "device": "d1", "tags": ["red"]}
    with pytest.raises(UserError, match="'genre', which describes the item"):
        Scorer.load(folder / "genres").recommend({"user": "u1", "genre": "g1"})
    assert Scorer.load(folder / "asked").recommend({"user": "u1", "genre": "g1"}, 1)
    for retriever in ("bare", "genres", "asked"):
        with serving_in_thread(folder / retriever, "--ranker", folder / "ranker") as server:
            assert server.answer("/recommend", context=context)["items"]
            for name in ("genre", "Genre"):
                refused = server.post("/recommend", json={"context": context | {name: "g1"}})
                assert "'genre', which describes the item" in refused.json()["error"]
            form = server.get("/openapi.json").json()["paths"]["/recommend"]["post"]["requestBody"]
            (content,) = form["content"].values()
            assert "genre" in str(content["schema"]["properties"].pop("where"))
            assert "device" in str(form) and "genre" not in str(form)


def test_a_model_with_no_user_table_knows_the_users_who_have_events(folder):
    served = Served.open(folder / "sasrec")
    assert served.recommend({"user": "u1"}, 3).unknown == {}
    assert served.recommend({"user": "stranger"}, 3).unknown == {"user": 1}
    rows = pd.DataFrame({"user": ["u1", "u2", "stranger"], "item": "i1", "time": 10**4})
    rows.to_csv(folder / "rows.csv", index=False)
    for given in (rows, folder / "rows.csv"):
        assert served.score(given).unknown.get("user") == 1


def test_an_id_that_the_model_does_not_read_is_not_unknown(folder):
    assert Served.open(folder / "genres").score([ROW | {"device": "new"}]).unknown == {}


@pytest.mark.parametrize("cell", ["red,big", "red; big", "red^big^unheard"])
def test_a_list_with_another_separator_is_refused(cell, folder, tmp_path):
    scorer = Scorer.load(folder / "ranker")
    rows = pd.DataFrame([ROW | {"tags": it} for it in ("red|big", cell)])
    rows.to_csv(tmp_path / "rows.csv", index=False)
    for given in (rows, rows.astype("category"), rows.to_dict("records"), tmp_path / "rows.csv"):
        with pytest.raises(UserError, match=r"(Row 1|line 3).*'tags'.*separator is '\|'"):
            scorer.score(given)


def test_other_marks_may_stand_in_a_list_and_in_an_id(folder):
    def score(cell):
        return Served.open(folder / "ranker").score([ROW | {"tags": cell}])

    assert score("[red,big]").scores == score("red|big").scores
    for one_id in (["red,big"], "red big", "red, white"):
        assert score(one_id).unknown == {"tags": 1}


def test_an_item_with_no_vector_of_its_own_has_no_neighbours_and_is_none(folder):
    scorer = Scorer.load(folder / "bare")
    with pytest.raises(UserError, match=r"item='once3'.*data\.min_count=1"):
        scorer.similar_items("once3")
    others = scorer.similar_items("i1", 100)["item"].to_pylist()
    assert set(others) == {f"i{n}" for n in range(20)} - {"i1"}
    assert len(Scorer.load(folder / "all").similar_items("once3", 100)) == 19 + len(ONCE)


def test_a_rare_item_that_columns_describe_has_neighbours_but_no_twins(folder):
    found = Scorer.load(folder / "genres").similar_items("once3", 100).to_pydict()
    assert set(ONCE) - set(found["item"]) == set(ONCE[::3])
    assert max(found["score"]) < 0.9999
