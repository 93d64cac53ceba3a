"""Rules, several users and blends: in `Scorer`, the server and `recsys recommend`."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from recsys import Scorer
from recsys.cli import main
from recsys.errors import UserError
from recsys.serving.search import ItemVectors
from recsys.serving.served import Served
from tests.serving.shop import exported
from tests.serving.timeline import KNOWN, LOG, SMALL, START, trained, write
from tests.support.servers import error_of, options_of, serving_in_thread

USER, NEWEST = {"user": "u1"}, LOG[KNOWN - 1]["when"]
FIRST = {row["item"]: row["when"] for row in reversed(LOG[:KNOWN])}
ITEMS = pd.DataFrame(
    {
        "item": f"i{n}",
        "section": f"s{n % 3}" if n % 10 else None,
        "year": 2000 + n % 7,
        "tags": ["a", "b", "c"][n % 3 : n % 5],
        "title": ["World Cup final", "A cup of tea", "The wide world"][n % 4 % 3],
        "grams": n / 10,
        "published": f"2023-01-{n % 28 + 1:02d}",
    }
    for n in range(52)
).astype({"grams": "float32"})
CASES = [
    ({"exclude": ["i1", "i2", "stranger"]}, lambda n: n not in (1, 2)),
    ({"only": ["i1", "i2", "i3", "stranger"], "exclude": ["i3"]}, lambda n: n in (1, 2)),
    ({"only": []}, lambda n: False),
    ({"where": {"Section": "s1"}}, lambda n: n % 3 == 1 and n % 10),
    ({"where": {"section": ["s1", "s2", ""], "year": 2003}}, lambda n: n in (17, 31, 38)),
    ({"where": {"year": {"min": 2005}}}, lambda n: n % 7 >= 5),
    ({"where": {"tags": ["a", "c"]}}, lambda n: {"a", "c"} & set(ITEMS.tags[n])),
    ({"where": {"title": ["cup, WORLD", "tea"]}}, lambda n: n % 4 != 2),
    ({"where": {"grams": {"min": 0.7, "max": 1.1}}}, lambda n: 7 <= n <= 11),
    ({"where": {"grams": [0.1, "0.3"]}}, lambda n: n in (1, 3)),
    ({"where": {"price": {"max": 9.5}}}, lambda n: n <= 9),
    ({"where": {"published": {"min": "2023-01-27"}}}, lambda n: n % 28 >= 26),
    ({"max_age": "3h"}, lambda n: FIRST.get(f"i{n}", 0) >= NEWEST - 3 * 3600),
]


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rules")
    ITEMS.to_parquet(folder / "items.parquet")
    arguments = [
        *("data=file", f"data.path={write(folder / 'log.jsonl', LOG[:KNOWN])}", "data.infer=false"),
        *("data.user=user", "data.item=item", "data.time=when", "data.min_count=1"),
        *("data.ids=[user,item,section,year]", "data.numbers=[price,grams]"),
        *("data.features.tags.kind=list", "data.features.title.kind=text"),
        "data.features.day={kind:weekday,column:published}",
        f"data.joins=[{{path:{folder}/items.parquet,key:item}}]",
        *("data.valid_fraction=0", "data.test_fraction=0", "model=two_tower", *SMALL),
        *("trainer.max_steps=2", f"run_dir={folder}/run", f"export.path={folder}/export"),
    ]
    assert main(["train", *arguments]) == 0
    return folder / "export"


@pytest.fixture
def scorer(export):
    return Scorer.load(export)


@pytest.fixture(scope="module")
def retriever(export):
    with serving_in_thread(export, "--max-rows", 100) as client:
        yield client


def items(scorer, context=USER, top_k=999, **rules):
    return scorer.recommend(context, top_k, **rules)["item"].to_pylist()


def passing(scorer, context=USER, **rules):
    return set(items(scorer, context, exclude_seen=False, **rules))


@pytest.mark.parametrize(("rules", "passes"), CASES, ids=[json.dumps(it) for it, _ in CASES])
def test_a_rule_applies_before_the_cut(rules, passes, scorer, retriever, export, tmp_path):
    assert passing(scorer, **rules) == {f"i{n}" for n in range(52) if passes(n)}
    wanted = {
        user: [it for it in items(scorer, {"user": user}) if passes(int(it[1:]))][:3]
        for user in ("u5", "u1")
    }
    answer = retriever.answer(
        "/recommend", contexts=[{"user": it} for it in wanted], top_k=3, **rules
    )
    assert [it["items"] for it in answer["results"]] == list(wanted.values())
    flags = ["--user", "u5", "--user", "u1", "--user", "u5", "--top-k", "3", "--device", "cpu"]
    for name, rule in rules.items():
        if isinstance(rule, list):
            (tmp_path / name).write_text("".join(f"{it}\r\n" for it in rule))
            flags += [f"--{name}-file", str(tmp_path / name)]
        else:
            flags += [
                f"--{name.replace('_', '-')}",
                rule if name == "max_age" else json.dumps(rule),
            ]
    assert main(["recommend", str(export), "-o", str(tmp_path / "top.csv"), *flags]) == 0
    written = pd.read_csv(tmp_path / "top.csv")[["user", "item"]].to_numpy().tolist()
    assert written == [[user, it] for user, its in wanted.items() for it in its]


def test_rules_follow_events_and_added_items(scorer):
    sport, cheap = {"section": "sport"}, {"price": {"max": 1}}
    assert (passing(scorer, where=sport), passing(scorer, where=cheap)) == (set(), {"i0"})
    assert passing(scorer, where={"tags": "z"}) == set() == passing(scorer, max_age=0)
    new = {"item": "new", "section": "sport", "price": 0.5, "tags": ["z"], "title": "Tea for two"}
    scorer.add_items([new, {"item": "i1", "section": "sport"}])
    scorer.observe([USER | {"item": it, "when": NEWEST + 60, "price": 5} for it in ("i0", "met")])
    assert passing(scorer, where=sport) == {"new", "i1"}
    assert "i1" not in passing(scorer, where={"section": "s1"})
    for where in (cheap, {"tags": "z"}, {"title": "two"}):
        assert passing(scorer, where=where) == {"new"}
    assert passing(scorer, max_age=0) == {"met"}
    assert passing(scorer, max_age="1m") == {"met", "new"} == passing(scorer, only=["met", "new"])
    scorer.add_items([{"item": "dated", "when": NEWEST + 7200}])
    assert passing(scorer, USER | {"when": NEWEST + 7300}, max_age="1h") == {"dated"}
    early = {it for it, first in FIRST.items() if first >= START + 540}
    assert passing(scorer, USER | {"when": START + 600}, max_age="1m") & FIRST.keys() == early


def test_rules_hold_while_other_threads_add_items(scorer):
    def add_and_find(n):
        scorer.add_items([{"item": f"new{n}", "section": f"new{n % 2}"}])
        found = passing(scorer, where={"section": f"new{n % 2}"})
        assert f"new{n}" in found and {int(it[3:]) % 2 for it in found} == {n % 2}

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(add_and_find, range(40)))


def test_a_list_of_contexts_gives_one_table(scorer):
    contexts, rules = [USER, {"user": None}], {"only": np.array(["i50", "i51"])}
    table = scorer.recommend(contexts, **rules).to_pydict()
    assert (table["context"], table["rank"]) == ([0, 0, 1, 1], [1, 2, 1, 2])
    assert table["item"] == [it for context in contexts for it in items(scorer, context, **rules)]
    assert scorer.recommend([]).schema == scorer.recommend(contexts).schema
    with pytest.raises(UserError, match=r"contexts\[1\].*'usr'"):
        scorer.recommend([USER, {"usr": 1}])


@pytest.mark.parametrize(
    ("rules", "named"),
    [
        ({"where": {"sectoin": "s1"}}, "'sectoin' of an item. Did you mean 'section'"),
        ({"where": {"user": "u1"}}, "'user' of an item"),
        ({"where": {"section": "s1", "Section": "s2"}}, "twice"),
        ({"where": {"section": {"min": 1}}}, "where.section: it holds no numbers"),
        ({"where": {"tags": {"min": 1}}}, "where.tags: it holds no numbers"),
        ({"where": {"year": {"min": "old"}}}, "where.year.min"),
        ({"where": {"price": {"most": 1}}}, "where.price: a range"),
        ({"where": {"price": {"max": "dear"}}}, "where.price.max"),
        ({"where": {"price": {"max": None}}}, "where.price.max"),
        ({"where": {"published": {"min": "soon"}}}, "where.published.min"),
        ({"where": {"tags": [["a"]]}}, "where.tags"),
        ({"where": {"section": list(range(1001))}}, "limit of 1,000"),
        ({"where": ["section"]}, "where"),
        ({"exclude": "i1"}, "exclude"),
        ({"only": [{"item": "i1"}]}, "only"),
        ({"max_age": "-1h"}, "max_age"),
    ],
    ids=lambda it: str(it)[:40],
)
def test_a_bad_rule_is_named(rules, named, scorer, retriever):
    with pytest.raises(UserError, match=named):
        scorer.recommend(USER, **rules)
    assert named in error_of(retriever.post("/recommend", json={"context": USER, **rules}))


def test_bad_contexts_and_blends_are_refused(retriever):
    def refusal(status=400, **body):
        return error_of(retriever.post("/recommend", json=body), status)

    assert "--max-rows" in refusal(413, contexts=[USER] * 11)
    assert "one of them" in refusal(contexts=[USER], context=USER)
    assert "contexts[1]" in refusal(contexts=[USER, 1])
    assert "--ranker" in refusal(context=USER, blend={"a": 1})
    assert retriever.answer("/recommend", contexts=[]) == {"results": []}
    post = retriever.get("/openapi.json").json()["paths"]["/recommend"]["post"]
    fields = post["requestBody"]["content"]["application/json"]["schema"]["properties"]
    assert fields["where"]["properties"].keys() == {*ITEMS.columns, "price"}


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--user", "who"], "'who'"),
        (["--where", "a=1"], "--where"),
        (["--only-file", "no"], "read"),
    ],
)
def test_the_command_names_a_bad_flag(flags, named, export, tmp_path, capsys):
    assert main(["recommend", str(export), "-o", str(tmp_path / "top.csv"), *flags]) == 2
    assert named in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.parametrize("share", [0, 0.001, 0.05, 0.5, 0.999])
def test_an_index_finds_the_best_of_the_allowed_items(share, tmp_path):
    random, seen = np.random.default_rng(0), np.arange(100)
    vectors, users = (random.normal(size=(n, 8)).astype(np.float32) for n in (4000, 40))
    ItemVectors.save(tmp_path, 4000, np.array_split(vectors, 3))
    ItemVectors.of(vectors).save_index(tmp_path, users)
    indexed, allowed = ItemVectors.load(tmp_path, True), random.random(4000) < share
    hits = []
    for user in users:
        wanted = [it for it in np.argsort(-(vectors @ user)) if allowed[it] and it >= 100][:10]
        found = indexed.best(user, 10, seen, allowed)[0]
        assert len(found) == len(wanted) and allowed[found].all() and (found >= 100).all()
        hits += np.isin(found, wanted).tolist()
    assert sum(hits) >= 0.9 * len(hits)


def test_rules_choose_a_rankers_candidates_by_its_columns_too(towers, tmp_path_factory, tmp_path):
    ranker, context = trained(tmp_path_factory, "ranker"), {"user": "013"}
    unseen, where = items(Scorer.load(towers), context), {"section": "s1"}
    wanted = [it for it in unseen if int(it[1:]) % 3 == 1]
    flags = ["--ranker", ranker, "--candidates", 2, "--events", tmp_path]
    with serving_in_thread(towers, *flags) as server:

        def best(**rules):
            return set(server.answer("/recommend", context=context, top_k=2, **rules)["items"])

        assert best() == set(unseen[:2]) and best(only=unseen[-2:]) == set(unseen[-2:])
        assert best(where=where) == set(wanted[:2])
        server.answer("/items", rows=[{"item": wanted[0], "section": "s2"}])
        assert best(where=where) == set(wanted[1:3])


def test_a_blend_of_the_tasks_orders_the_list(towers, tmp_path_factory, tmp_path):
    ranker = exported(tmp_path_factory, "tasks")
    context = {"user": 1, "day": "20/01/2024", "price": 1, "tags": [], "strengths": []}
    asked = {"context": context, "only": [f"i{n}" for n in range(9)], "exclude_seen": False}

    def is_ordered(server, weights, **blend):
        scores = np.array(server.answer("/recommend", **asked, **blend)["scores"])
        return len(scores) > 5 and (np.diff(scores @ weights) <= 1e-12).all()

    usual = [1 / task.label_std for task in Served.open(ranker).encoder.features.tasks]
    with serving_in_thread(towers, "--ranker", ranker, "--served", tmp_path) as server:
        assert is_ordered(server, usual) and not is_ordered(server, [1, -3])
        assert is_ordered(server, [1, -3], blend={"clicked": 1, "minutes": -3})
        for blend in ({"click": 1}, {"clicked": 0}, {"clicked": "1"}):
            assert "blend: " in error_of(server.post("/recommend", json=asked | {"blend": blend}))
    kept = pd.read_json(min(tmp_path.glob("*.jsonl")), lines=True).iloc[0]
    blended = kept[["served_score_clicked", "served_score_minutes"]] @ usual
    assert kept["served_score"] == pytest.approx(blended)
    with serving_in_thread(towers, "--ranker", ranker, "--blend", "minutes=-1") as server:
        assert is_ordered(server, [0, -1]) and is_ordered(server, [1, 0], blend={"clicked": 1})
    with pytest.raises(UserError, match="--blend: the ranker has no task 'a'"):
        serving_in_thread(towers, "--ranker", ranker, "--blend", "a=1").__enter__()
    with pytest.raises(UserError, match="needs --ranker"):
        options_of(towers, "--blend", "a=1")
