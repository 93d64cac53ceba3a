"""What the stored fixtures happen not to hold."""

import json
from pathlib import Path

from recsys.data.column_format import ColumnFormat
from recsys.runs.report import write_report
from recsys.storage import migrations

HERE = Path(__file__).parent


def test_each_aspect_of_a_notation_becomes_a_field_of_the_format():
    stored = json.loads((HERE / "market/ranker-fp32/encoder/encoder.json").read_text())
    stored["spellings"] = {"decimal of a of b": "comma", "order of day": "day first"}
    stored["schema"]["notation"] = {
        "price": {"mark": "comma beside point", "words": "missing", "key": "optional"},
        "flag": {"ids": "booleans no yes"},
        "zip": {"ids": "digits 5"},
        "hour": {"ids": "times", "time": "seconds since 1970"},
        "tags": {"lists": "stored:| ", "padding": "0"},
    }
    formats = migrations.encoder(stored, HERE)["schema"]["formats"]
    assert {name: ColumnFormat(**it) for name, it in formats.items()} == {
        "a of b": ColumnFormat(decimal="comma"),
        "day": ColumnFormat(date_order="day first"),
        "price": ColumnFormat("comma", True, may_be_absent=True, words_are_missing=True),
        "flag": ColumnFormat(booleans=["no", "yes"]),
        "zip": ColumnFormat(digits=5),
        "hour": ColumnFormat(iso_times=True, time="seconds since 1970"),
        "tags": ColumnFormat(enclosed=True, separators="| ", padding="0"),
    }


def test_a_models_ascii_names_become_those_of_its_features(tmp_path):
    (folder := tmp_path / "checkpoints/7/encoder").mkdir(parents=True)
    names = {"features": {"former_names": {"marché": "march_"}}}
    (folder / "encoder.json").write_text(json.dumps(names))
    model = {"item_side": ["march_", "a_b"], "first_context": ["march_:x"], "hidden": [8]}
    now = {"item_side": ["marché", "a_b"], "first_context": ["marché:x"], "hidden": [8]}
    config = migrations.config({"model": model}, tmp_path)
    assert config == {"model": now, "trainer": {"refit": False}}
    stored = {"format": 2, "model": {f"model.{key}": it for key, it in model.items()}}
    found = migrations.export(stored, folder.parent)["model"]
    assert found == {f"model.{key}": it for key, it in now.items()}


def test_the_report_shows_a_stored_worth_as_importance(tmp_path):
    feature = {"name": "price", "worth": [0.1234, 0.01], "bytes": 0, "shared": []}
    stored = {"format": 1, "on": "the valid part", "metric": "auc", "features": [feature]}
    (tmp_path / "worth.json").write_text(json.dumps(stored))
    (tmp_path / "metrics.jsonl").touch()
    page = write_report([tmp_path], tmp_path / "report.html").read_text()
    assert "0.1234" in page and "on the valid split" in page
    feature = {"name": "price", "importance": [0.4321, 0.01], "bytes": 0, "shared": []}
    (tmp_path / "worth.json").write_text(json.dumps(stored | {"features": [feature]}))
    assert "0.4321" in write_report([tmp_path], tmp_path / "report.html").read_text()
