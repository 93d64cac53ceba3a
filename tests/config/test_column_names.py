"""Names in any script, their other spellings, and names as text in the configs that we write."""

from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from recsys.app.stored import StoredConfig
from recsys.config import compose
from recsys.config.tree import escape
from recsys.data import DataSettings, Feature, Join, Label
from recsys.data.schema_inference.inspection import inspect_file
from tests.support.logs import encoded, prepared, write

pytestmark = pytest.mark.quick
AWKWARD = [
    *("${oc.env:HOME}", "${a b", "\\${x}", "a\\\\${x}\\", "???", "\\???", "a.b[0]", "城市"),
    *("007", "1e3", "1_000", "no", "null", "~", "2024-01-01", "a: #b", "x\x85y", "'", "_name_"),
]


def table_of(tmp_path, names):
    return write(tmp_path / "log.parquet", {name: ["p", "q"] for name in names} | {"y": [0, 1]})


def test_names_in_any_script_name_their_tables(tmp_path):
    names = ["城市", "性别", "marche\u0301", "नाम", "नीम", "a.b", "user", "user:token", "z:token"]
    data = prepared(table_of(tmp_path, names))
    tables = {"城市", "性别", "march\u00e9", "नाम", "नीम", "a_b", "user", "user_token", "z"}
    assert {table.name for table in data.features.tables} == tables
    later = {name: ["q"] for name in [*names[:2], "march\u00e9", *names[3:-1], "z"]}
    assert encoded(data.encoder, later) == {name: ["q"] for name in tables} | {"y": [0]}


def test_of_takes_a_headers_name_with_or_without_its_type(tmp_path):
    features = {"b": Feature("history", of="item"), "c": Feature("history", of="item:token")}
    data = prepared(table_of(tmp_path, ["item:token", *features]), features=features)
    assert {feature.table for feature in data.features.ids} == {"item"}


def test_lists_on_the_command_line_keep_their_words():
    arguments = ["data.ids=[城市,007,no,a@b]", "data.numbers=[007x, 1e3,true]"]
    joins = "data.joins=[{path:商品.csv,key:商品}]"
    data = compose(["data=file", "data.path=x", *arguments, joins]).data
    assert (data.ids, data.numbers) == (("城市", "007", "no", "a@b"), ("007x", "1e3", "true"))
    assert data.joins == (Join("商品.csv", "商品"),)


@pytest.mark.parametrize("name", AWKWARD)
def test_a_name_stays_text_in_what_inspect_writes(tmp_path, name):
    path = table_of(tmp_path, [name, "other"])
    settings = compose([f"data={inspected(tmp_path, DataSettings(path, label='y'))}"]).data
    columns = {spec.column or key for key, spec in settings.features.items()}
    assert columns == {name, "other"}
    tasks = {name: Label(name, positive=name)}
    assert (
        compose([f"data={inspected(tmp_path, DataSettings(path, labels=tasks))}"]).data.labels
        == tasks
    )


def inspected(tmp_path, settings):
    return write(tmp_path / "log.yaml", inspect_file(settings, progress=False).config)


@pytest.mark.parametrize("name", AWKWARD)
def test_a_name_stays_text_in_a_runs_config(tmp_path, name):
    data = {"path": name, "ids": [name], "labels": {name: {"column": name}}}
    init = {"_name_": "pretrained", "path": "v.parquet", "id_column": name}
    recipe = {"data": {"_name_": "file", **data}, "init": init, "tables": {"a": {"frozen": True}}}
    config = compose([f"experiment={write(tmp_path / 'a.yaml', quoted(escape(recipe)))}"])
    expected = replace(DataSettings(name), ids=(name,), labels={name: Label(name)})
    stored = write(tmp_path / "config.yaml", config.to_yaml(["a"], Path("run")))
    again = compose([f"experiment={stored}"])
    assert config.data == again.data == StoredConfig(Path(stored)).setting("data") == expected
    assert again.tables["a"].init.id_column == name
    assert yaml.safe_load(again.to_yaml(["a"], Path("run"))) == yaml.safe_load(
        Path(stored).read_text()
    )


def quoted(tree):
    return yaml.safe_dump(tree, default_style='"')
