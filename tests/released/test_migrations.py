"""What the stored fixtures happen not to hold."""

import json
from pathlib import Path

from recsys.data.column_format import ColumnFormat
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
