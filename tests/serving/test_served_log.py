"""`recsys serve --served`, and the manual's way from its files to a training run."""

import errno
import json
import os
import re
import shlex
import time
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

from recsys import Scorer
from recsys.cli import main
from recsys.errors import UserError
from recsys.serving.server import served_log
from tests.serving.shop import BODY, CONTEXT, ROWS
from tests.serving.test_event_folder import sealed
from tests.serving.timeline import LATER, SMALL, trained
from tests.support.servers import ROOT, error_of, options_of, serving_in_thread, until


def test_each_item_of_an_answer_is_a_row(towers, ranking, tmp_path):
    context = CONTEXT | {"price": 9.5, "tags": ["a"]}
    other = {"User" if name == "user" else name: it for name, it in context.items()} | {"User": 7}
    with serving_in_thread(towers, "--ranker", ranking, "--served", tmp_path) as server:
        lists = server.answer("/recommend", contexts=[context, other], top_k=2)["results"]
        scored, health = server.answer("/score", **BODY), server.get("/health").json()
        assert error_of(server.post("/recommend", json={"contexts": [context, {"usr": 1}]}))
        assert server.answer("/score", rows=[])["request_id"]
    answers = [
        ("recommend", context, [{"item": it} for it in lists[0]["items"]], lists[0]),
        (
            "recommend",
            context | {"user": "7"},
            [{"item": it} for it in lists[1]["items"]],
            lists[1],
        ),
        ("score", CONTEXT, ROWS, scored),
    ]
    assert len({it["request_id"] for *_, it in answers}) == 3
    both = {"served_model": health["model"], "served_ranker": health["ranker"]}
    both["served_at"] = pytest.approx(time.time(), abs=600)
    assert sealed(tmp_path) == [
        {"request_id": answer["request_id"], "served_route": route, **both, **shared, **row}
        | {"served_place": place + 1, "served_score": answer["scores"][place]}
        for route, shared, rows, answer in answers
        for place, row in enumerate(rows)
    ]


def test_a_full_disk_stops_no_answer_and_its_losses_are_counted(ranking, tmp_path, monkeypatch):
    def full(_):
        tries.append(1)
        raise OSError(errno.ENOSPC, "No space left on device")

    tries = []
    monkeypatch.setattr(served_log, "_MOST_WAITING_BYTES", 1)
    with serving_in_thread(ranking, "--served", tmp_path) as server:
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", full)
            first = server.answer("/score", **BODY)["request_id"]
            until(lambda: tries)
            server.answer("/score", **BODY)
        until(lambda: server.metric("recsys_served_total", outcome="kept") == 3)
        assert server.metric("recsys_served_total", outcome="lost") == 3
    assert [row["request_id"] for row in sealed(tmp_path)] == [first] * 3


@pytest.mark.parametrize("served", ["events", "events/served", "."])
def test_the_folder_lies_apart_from_the_events(served):
    with pytest.raises(UserError, match="apart from --events"):
        options_of("exported", "--events", "events", "--served", served)


def test_the_manual_leads_from_answers_to_a_ranker(tmp_path_factory, tmp_path, monkeypatch, capsys):
    towers, clicks = trained(tmp_path_factory, "towers"), []
    monkeypatch.chdir(tmp_path)
    with serving_in_thread(towers, "--served", "served", "--events", "events") as server:
        with monkeypatch.context() as patch:
            for n, row in enumerate(LATER):
                patch.setattr(
                    served_log, "time", SimpleNamespace(time=lambda it=row: it["when"] + 0.5)
                )
                answer = server.answer("/recommend", context={"user": row["user"]}, top_k=4)
                clicks.append(
                    row | {"item": answer["items"][n % 4], "request_id": answer["request_id"]}
                )
        server.answer("/recommend", context={"user": "too recent"})
        server.answer("/events", rows=[LATER[0]])
        server.answer("/events", rows=[*clicks, clicks[0]])
        odd = {"rows": [clicks[0] | {"request_id": [1]}]}
        assert "'request_id'" in error_of(server.post("/events", json=odd))
    assert Scorer.load(towers).observe(clicks) == len(clicks)
    assert "request_id" not in capsys.readouterr().err
    roles = ["data=file", "data.user=user", "data.item=item", "data.time=served_at", *SMALL]
    roles += ["data.path=served", "data.repeats=true"]
    assert main(["train", *roles, "model=two_tower", "trainer.max_steps=1"]) == 0

    page = (ROOT / "docs/rules.md").read_text().partition("### From answers")[2]
    snippet, command = re.findall(r"```(?:python|sh)\n(.*?)```", page, re.DOTALL)
    exec(snippet, {})
    impressions = pd.read_parquet("impressions.parquet")
    positives = impressions[impressions.clicked == 1][["request_id", "item"]].to_numpy().tolist()
    assert sorted(positives) == sorted([it["request_id"], it["item"]] for it in clicks)
    assert len(impressions) == 4 * len(clicks)
    words = shlex.split(command.replace("\\\n", " "))[1:]
    assert main([*words, *SMALL, "trainer.max_steps=2", "export.path=ranker"]) == 0
    assert "auc" in json.loads(Path("runs/ranker/summary.json").read_text())["test"]
    with serving_in_thread(towers, "--ranker", "ranker") as server:
        context = {"user": "u1", "time": LATER[-1]["when"]}
        assert len(server.answer("/recommend", context=context)["items"]) == 10
