"""/score and /recommend, their description and their errors."""

import json

import numpy as np
import pytest

from recsys import Scorer
from recsys.errors import UserError
from recsys.serving.served import Served
from tests.serving.shop import BODY, CONTEXT, RELEASED, ROWS, exported, scores_of
from tests.support.servers import error_of, options_of, serving_in_thread

TASK_ROW = {"user": 1, "item": "i2", "day": "20/01/2024", "price": 1, "tags": [], "strengths": []}


@pytest.fixture(scope="module")
def retriever(towers):
    with serving_in_thread(towers) as client:
        yield client


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    with serving_in_thread(exported(tmp_path_factory, "tasks")) as client:
        yield client


def test_scores_are_the_scorers_and_name_their_model(server, ranking):
    response = server.post("/score", json=BODY)
    assert response.json() == {"scores": scores_of(ranking), "unknown": {"item": 1, "brand": 1}}
    identity = Served.open(ranking).identity
    assert response.headers["Recsys-Model"] == identity
    assert server.get("/health").json() == {"status": "ok", "model": identity}


def test_the_context_is_optional_and_so_are_rows_of_it(server, ranking):
    whole = server.answer("/score", rows=[CONTEXT | row for row in ROWS])
    assert whole["scores"] == pytest.approx(scores_of(ranking), abs=1e-6)
    assert server.answer("/score", context=CONTEXT, rows=[]) == {"scores": [], "unknown": {}}


def test_a_fresh_history_beats_the_stored_one(server, ranking):
    context = CONTEXT | {"recent": ["i1", "i2"]}
    found = server.answer("/score", context=context, rows=ROWS)["scores"]
    assert found == Scorer.load(ranking).score(ROWS, context=context).tolist()
    assert found != scores_of(ranking)


def test_several_tasks_give_a_list_for_each_row(tasks, tmp_path_factory):
    wanted = Scorer.load(exported(tmp_path_factory, "tasks")).score([TASK_ROW] * 3)
    assert wanted.shape == (3, 2)
    assert tasks.answer("/score", rows=[TASK_ROW] * 3)["scores"] == wanted.tolist()


def test_a_released_export_is_served_with_a_note(capsys):
    with serving_in_thread(RELEASED / "ranking-fp32") as server:
        assert server.answer("/score", **BODY)["scores"] == scores_of(RELEASED / "ranking-fp32")
    assert f"{RELEASED / 'ranking-fp32'} scores through torch" in capsys.readouterr().out


@pytest.mark.parametrize("context", [{"user": "013"}, {"recent": ["i1", "i2"]}])
def test_recommendations_are_the_scorers(context, retriever, towers):
    wanted = Scorer.load(towers).recommend(context, top_k=4).to_pydict()
    found = retriever.answer("/recommend", context=context, top_k=4)
    assert (found["items"], found["scores"]) == (wanted["item"], wanted["score"])


def test_seen_items_come_back_when_asked_for(retriever):
    asked = {"context": {"user": "013"}, "top_k": 1000}
    fresh = retriever.answer("/recommend", **asked)["items"]
    assert set(fresh) < set(retriever.answer("/recommend", **asked, exclude_seen=False)["items"])


def test_a_ranker_orders_the_retrieved_candidates(both, server, towers, ranking):
    candidates = Scorer.load(towers).recommend({"user": "013"}, top_k=12)["item"].to_pylist()
    context = CONTEXT | {"price": 9.5, "tags": ["a"]}
    scores = Scorer.load(ranking).score({"item": candidates}, context=context)
    best = np.argsort(-scores)[:3]
    assert best.tolist() != [0, 1, 2]
    response = both.post("/recommend", json={"context": context, "top_k": 3})
    assert response.json()["items"] == [candidates[place] for place in best]
    assert response.json()["scores"] == pytest.approx(scores[best], abs=1e-6)
    assert response.headers["Recsys-Ranker"] == Served.open(ranking).identity
    assert len(both.answer("/recommend", context=context, top_k=15)["items"]) == 15
    assert both.answer("/score", **BODY) == server.answer("/score", **BODY)


def test_a_ranker_may_get_no_candidates(both, retriever):
    everything = retriever.answer("/recommend", context={"user": None}, top_k=1000)["items"]
    context = CONTEXT | {"price": 9.5, "tags": [], "recent": everything}
    assert both.answer("/recommend", context=context)["items"] == []


@pytest.mark.parametrize(
    ("which", "routes"), [("server", 3), ("retriever", 4), ("both", 4), ("tasks", 3)]
)
def test_the_openapi_examples_work(which, routes, request):
    client = request.getfixturevalue(which)
    assert "/openapi.json" in client.get("/docs").text
    paths = client.get("/openapi.json").json()["paths"]
    posts = {path: it["post"]["requestBody"] for path, it in paths.items() if "post" in it}
    assert len(posts) == routes
    for path, body in posts.items():
        answer = client.answer(path, **body["content"]["application/json"]["example"])
        assert answer.get("scores") or answer["outputs"][0]["data"]


def test_the_openapi_page_has_this_exports_columns(server):
    post = server.get("/openapi.json").json()["paths"]["/score"]["post"]
    fields = post["requestBody"]["content"]["application/json"]["schema"]["properties"]
    for columns in (fields["context"], fields["rows"]["items"]):
        assert columns["properties"].keys() == {*CONTEXT, *ROWS[0], "recent", "brand", "grams"}


def with_cell(name, text):
    body = {"context": CONTEXT, "rows": [ROWS[0], ROWS[0] | {name: "HERE"}]}
    return json.dumps(body).replace('"HERE"', text)


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("", "body"),
        ('{"rows": [', "body"),
        (b'{"rows": [{"item": "\xff"}]}', "body"),
        ("[]", "body"),
        ("[" * 50_000, "body"),
        ("{}", "rows"),
        ('{"rows": "log.csv"}', "rows"),
        ('{"rows": [{}, 3]}', "rows[1]"),
        ('{"rows": [], "context": 3}', "context"),
        ('{"rows": [], "contxt": {}}', "Did you mean 'context'"),
        ('{"rows": [{"\\ud800": 1}]}', "rows[0]"),
        (json.dumps({"rows": ROWS}), "'user'"),
        (json.dumps({"context": CONTEXT | {"usr": 1}, "rows": ROWS}), "'usr'"),
        (json.dumps({"context": CONTEXT, "rows": [ROWS[0], {"item": "i1", "tags": []}]}), "price"),
        (with_cell("prize", "1"), "'prize'"),
        (with_cell("x" * 5000, "1"), "no column"),
        (with_cell("user", '"013"'), "'user'"),
        (with_cell("price", '"dear"'), "price"),
        (with_cell("price", "[1]"), "price"),
        (with_cell("price", "1e999"), "price"),
        (with_cell("price", "9" * 400), "price"),
        (with_cell("price", "9" * 5000), "rows[1].price"),
        (with_cell("item", '{"a": 1}'), "rows[1].item"),
        (with_cell("item", '["i1"]'), "rows[1].item"),
        (json.dumps({"context": {"User": {"a": 1}}, "rows": ROWS}), "context.User"),
        (with_cell("item", '"\\ud800"'), "rows[1].item"),
        (with_cell("tags", '[{"a": 1}]'), "tags"),
        (with_cell("tags", "[" * 100 + "]" * 100), "tags"),
        (with_cell("tags", "[" * 300 + "]" * 300), "rows[1].tags"),
    ],
    ids=lambda value: repr(value[-24:]),
)
def test_a_bad_request_is_a_400_that_names_the_field(body, named, server):
    assert named in error_of(server.post("/score", content=body))


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({}, "user"),
        ({"context": CONTEXT, "top_k": 0}, "top_k"),
        ({"context": CONTEXT, "top_k": "3"}, "top_k"),
        ({"context": CONTEXT | {"colour": 1}}, "'colour'"),
        ({"context": CONTEXT | {"recent": ["i1", ["i2"]]}}, "context.recent"),
        ({"context": CONTEXT | {"item": "i1"}}, "'item'"),
    ],
)
def test_a_bad_recommendation_names_the_field(body, named, both):
    assert named in error_of(both.post("/recommend", json=body))


def test_other_mistakes_are_json_too(server):
    assert "retrieval model" in error_of(server.post("/recommend", json={"context": CONTEXT}))
    assert error_of(server.get("/score"), 405)
    assert error_of(server.get("/nothing"), 404)


def test_a_score_is_never_nan(server, monkeypatch):
    score = Served.score

    def diverged(*arguments, **options):
        scored = score(*arguments, **options)
        scored.scores[1] = np.nan
        return scored

    monkeypatch.setattr(Served, "score", diverged)
    assert "rows[1]" in error_of(server.post("/score", json=BODY), 422)


def test_a_fault_of_ours_is_a_500_and_one_log_line(ranking, monkeypatch, capsys):
    def fail(self, rows, *_, **__):
        raise RuntimeError(rows[0]["item"])

    monkeypatch.setattr(Served, "score", fail)
    with serving_in_thread(ranking) as server:
        response = server.post("/score", json={"rows": [{"item": "a\nINFO forged \x1b[2J"}]})
        assert "forged" not in error_of(response, 500)
        assert server.metric("recsys_requests_total", route="/score", status="500") == 1
    [line] = capsys.readouterr().err.splitlines()
    assert r"a\nINFO forged \x1b[2J" in line


def test_metrics_count_by_feature_and_hold_no_clients_text(ranking):
    with serving_in_thread(ranking) as server:
        assert server.metric("recsys_unknown_ids_total", feature="item") == 0
        for _ in range(2):
            server.answer("/score", **BODY)
        server.post("/score", json={"rows": [{"marker": 1}]})
        server.get("/marker")
        server.get("/v2/models/marker")
        assert server.metric("recsys_unknown_ids_total", feature="item") == 2
        assert server.metric("recsys_unknown_ids_total", feature="user") == 0
        assert server.metric("recsys_rows_total") == 6
        assert server.metric("recsys_requests_total", route="/score", status="200") == 2
        assert server.metric("recsys_requests_total", status="404") == 2
        assert server.metric("recsys_request_seconds_count", route="/score") == 3
        assert "marker" not in server.get("/metrics").text


def test_candidates_need_a_ranker():
    with pytest.raises(UserError, match="--candidates=50: needs --ranker"):
        options_of("exported", "--candidates", 50)
