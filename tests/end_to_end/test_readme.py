"""The commands that the README and the page on configuration show."""

import itertools
import json
import os
import random
import re
import shlex
import subprocess
from datetime import datetime, timedelta
from pathlib import Path

import pandas as pd
import pytest

from tests.support.jobs import commands
from tests.support.servers import serving_in_thread

ROOT = Path(__file__).parents[2]
SHORT = "trainer.max_steps=3"


def shown(page):
    blocks = re.findall(r"```(?:sh|bash)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    lines = "".join(blocks).replace("\\\n", " ").replace(" && ", "\n").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def as_job(words):
    """The number of ranks and the arguments of `recsys`. test_torchrun.py has the real launcher."""
    if words[0] == "recsys":
        ranks, arguments = 1, words[1:]
    else:
        launcher = (
            r"torchrun(?: --standalone)? --nproc-per-node[ =](\d) (train\.py|-m recsys) ?(.*)"
        )
        count, program, rest = re.fullmatch(launcher, shlex.join(words)).groups()
        ranks, arguments = int(count), ["train"] * (program == "train.py") + shlex.split(rest)
    return ranks, [*arguments, SHORT] if arguments[0] == "train" else arguments


def run_in_order(lines):
    jobs = [as_job(words) for words in lines if words[0] in ("recsys", "torchrun")]
    assert jobs
    for ranks, group in itertools.groupby(jobs, lambda job: job[0]):
        arguments = [job[1] for job in group]
        for line, (status, _, err) in zip(arguments, commands(ranks, *arguments)[0], strict=True):
            assert status == 0, f"{shlex.join(line)}\n{err}"


@pytest.fixture
def folder_with_clicks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pick = random.Random(0).randrange
    times = (datetime(2026, 2, 1) + timedelta(minutes=17 * n) for n in range(2000))
    rows = (f"{pick(40)},{pick(30)},{pick(9999) / 100},{time},{pick(2)}\n" for time in times)
    Path("clicks.csv").write_text("user_id,item_id,price,time,clicked\n" + "".join(rows))


def test_the_readmes_commands_work_in_order(folder_with_clicks):
    lines = shown("README.md")
    if not os.environ.get("RECSYS_DATA_DIR"):  # They would download.
        lines = [words for words in lines if not re.search("=(movie|adult)", " ".join(words))]
    Path("clicks.csv").rename("shown.csv")
    clicks = pd.read_csv("shown.csv").query("clicked == 1")
    clicks[["user_id", "item_id", "time"]][:400].to_csv("clicks.csv", index=False)
    serves = [words for words in lines if words[:2] == ["recsys", "serve"]]
    run_in_order([words for words in lines if words not in serves])
    answers = []
    for serve, curl in zip(serves, (words for words in lines if words[0] == "curl"), strict=True):
        with serving_in_thread(*serve[2:]) as client:
            answers.append(
                client.answer(curl[1].removeprefix("localhost:8000"), **json.loads(curl[-1]))
            )
    listed, scored = answers
    assert len(listed["items"]) == 3 and "12" not in listed["items"]
    assert 0 < scored["scores"][0] < 1 and scored["unknown"] == {}


def test_the_readmes_make_targets_exist():
    targets = [words for words in shown("README.md") if words[0] == "make"]
    assert ["make", "demo"] in targets
    for words in targets:
        subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True, capture_output=True)


def test_the_examples_of_the_configuration_page_work(folder_with_clicks):
    page = (ROOT / "docs/configuration.md").read_text()
    path, recipe = re.search(r"```yaml\n# (\S+)\n(.*?)```", page, re.DOTALL).groups()
    Path(path).parent.mkdir(parents=True)
    Path(path).write_text(recipe)
    first = ["recsys", "train", "--config-dir=conf", "experiment=shop", "run_dir=runs/first"]
    # The user's own classes exist only in prose, and nine runs of a sweep take too long.
    lines = shown("docs/configuration.md")
    run_in_order([first, *(w for w in lines if not re.search("=custom|--multirun", " ".join(w)))])
