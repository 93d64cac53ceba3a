import json
import subprocess
import sys
from html.parser import HTMLParser

import pytest

from recsys.errors import UserError
from recsys.runs.report import write_report

pytestmark = pytest.mark.quick
HOSTILE = "<img src=x onerror=\"alert('$a_{1$')\"> 商品"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, text):
        self.texts.append(text.strip())


def write_run(folder, name="user", lr=0.1, finished=True):
    folder.mkdir(parents=True)
    update = {name: {"touched_rows": 12.0, "update_norm": 0.25}}
    train = {"loss": 0.6, "lr_factor": 1.0, "rows_per_second": 5e4}
    lines = [{"step": step, "train": train, "tables": update} for step in range(1, 2001)]
    metrics = {"auc": 0.7 + lr, f"{name}/auc": 0.5, "rows": 100}
    lines.append({"step": 2000, "valid": metrics})
    (folder / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)) + '\n{"step": 20')
    (folder / "config.yaml").write_text(json.dumps({"optimizer": {"lr": lr}, "label": name}))
    shard = {"table": name, "row_start": 0, "rows": 1234, "col_start": 0, "cols": 8, "rank": 1}
    shard |= {"sharding": "table_wise", "backend": "cpu", "optimizer": "adam"}
    files = {"plan": {"world_size": 2, "shards": [shard | {"bytes": {"device": 9, "disk": 18}}]}}
    if finished:
        files["summary"] = {"best_step": 2000, "stopped_early": False, "seconds": 1.0}
        files["summary"] |= {"watched": "auc", "valid": metrics, "test": metrics}
        curves = {"roc": {"fpr": [0, 1], "tpr": [0, 1]}}
        curves["calibration"] = {"predicted": [0.2], "observed": [0.3]}
        files["curves"] = {"part": "test", "tasks": {name: curves}}
    for stem, content in files.items():
        (folder / f"{stem}.json").write_text(json.dumps({"format": 1, **content}))
    return folder


def test_one_self_contained_page_in_which_names_stay_text(tmp_path):
    page = Page(write_report([write_run(tmp_path / "<b>", HOSTILE)], tmp_path / "report.html"))
    assert not {"img", "script", "b", "link"} & set(page.tags)
    assert all(link.startswith("#") for link in page.links)
    charts = ["Training loss", "Validation auc", f"Validation {HOSTILE}/auc", "Rows a second"]
    charts += [f"ROC of {HOSTILE}, test split", f"Calibration of {HOSTILE}, test split"]
    charts += ["Update size (L2 norm)", "Rows touched in a step"]
    assert page.tags.count("svg") == len(charts)
    assert {*charts, HOSTILE, "<b>", "adam", "0.8000", "0.2500", "Rank 1", "disk"} <= set(
        page.texts
    )


def test_a_comparison_names_what_differs_and_takes_an_unfinished_run(tmp_path):
    runs = [write_run(tmp_path / "a/0"), write_run(tmp_path / "b/0", lr=0.2, finished=False)]
    page = Page(write_report(runs, tmp_path / "new" / "both.html"))
    assert {"a/0", "b/0", "optimizer.lr", "0.1", "0.2", "not finished"} <= set(page.texts)
    assert "label" not in page.texts


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("metrics.jsonl", None, "has no metrics.jsonl"),
        ("summary.json", "{", "summary.json is damaged"),
        ("plan.json", '{"format": 2}', "Upgrade recsys"),
        ("config.yaml", "a: !!python/name:os.getcwd ''", "is not plain YAML"),
    ],
)
def test_a_bad_folder_gets_one_message(tmp_path, file, text, message):
    run = write_run(tmp_path / "run")
    (run / file).write_text(text) if text else (run / file).unlink()
    with pytest.raises(UserError, match=message):
        write_report([run, run], tmp_path / "report.html")


def test_the_report_does_not_wait_for_torch():
    code = "import sys, recsys.runs.report; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
