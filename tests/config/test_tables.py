import itertools
from pathlib import Path

import pytest

from recsys.app.stored import StoredConfig
from recsys.config import build_option, compose, options
from recsys.embedding import Placement
from recsys.errors import UserError
from recsys.optim import Adam, RowwiseAdagrad

pytestmark = pytest.mark.quick
NAMES = ["user", "user_linear", "item", "7"]
PER_TABLE = [
    (group, name)
    for group in ("optimizer", "init", "placement", "dtype")
    for name in options(group)
    if name not in ("custom", "pretrained")
]


def tables(*arguments):
    return compose(arguments).table_options(NAMES)


@pytest.mark.parametrize(("group", "name"), PER_TABLE)
def test_every_option_reaches_all_tables_or_one(group, name):
    expected = build_option(group, name)
    assert all(getattr(table, group) == expected for table in tables(f"{group}={name}").values())
    found = tables(f"tables.item.{group}={name}")
    assert getattr(found["item"], group) == expected
    assert found["user"] == tables()["user"]


def test_an_option_replaces_the_default_whole_and_its_keys_apply_in_any_order():
    arguments = ["optimizer.eps=0.5", "tables.user.optimizer=adam", "tables.user.optimizer.lr=0.1"]
    for order in itertools.permutations(arguments):
        found = tables(*order)
        assert found["user"].optimizer == Adam(lr=0.1)
        assert found["item"].optimizer == RowwiseAdagrad(eps=0.5)


def test_keys_alone_go_on_top_of_the_default():
    found = tables(
        "optimizer=adam",
        "optimizer.eps=0.5",
        "placement=host_state",
        "tables.7.optimizer.lr=0.1",
        "tables.7.placement.states.v=disk",
    )
    assert found["7"].optimizer == Adam(lr=0.1, eps=0.5)
    assert found["7"].placement == Placement(state="host", states={"v": "disk"})


def test_exact_names_beat_globs_and_later_globs_beat_earlier_ones():
    config = compose(["tables.user.dim=1", "tables.*.dim=2", "tables.us?r*.dim=3"])
    assert [config.dim_of(name, 16) for name in NAMES] == [1, 3, 2, 2]
    config = compose(["tables.u*.dim=3", "tables.*.dim=2", "tables.u*.frozen=true"])
    assert [config.dim_of(name, 16) for name in NAMES] == [2, 2, 2, 2]
    assert [table.frozen for table in config.table_options(NAMES).values()] == [1, 1, 0, 0]


def test_a_glob_picks_the_option_and_a_name_tunes_it():
    found = tables("tables.user.optimizer.beta1=0.5", "tables.u*.optimizer=adam")
    assert (found["user"].optimizer, found["user_linear"].optimizer) == (Adam(beta1=0.5), Adam())


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("tables.usr.dim=4", r"tables\.usr matches no table.*mean 'user'"),
        ("tables.x*.frozen=true", r"tables\.x\* matches no table"),
        ("+tables.user.dims=4", r"tables\.user\.dims is not a setting.*mean 'dim'"),
        ("tables.user.dim=0", r"tables\.user\.dim=0"),
        ("tables.user=adam", "needs one of a table's keys"),
        ("tables=user", "needs a table and a key"),
        ("tables.user.optimizer=adma", r"tables\.user\.optimizer='adma'.*mean 'adam'"),
        ("tables.i*.optimizer.beta1=0.5", r"tables\.item\.optimizer\.beta1 is not a setting"),
        ("tables.item.optimizer.lr=-1", r"tables\.item\.optimizer\.lr=-1"),
        ("tables.item.sharding=column_wise", r"tables\.item\.sharding=.*whole row"),
    ],
)
def test_a_mistake_names_the_table(argument, message):
    with pytest.raises(UserError, match=message):
        tables(argument)


class TestStored:
    ARGUMENTS = ("tables.u*.optimizer=sgd", "tables.7.dtype=bf16", "tables.item.sharding=row_wise")

    @pytest.fixture
    def path(self, tmp_path):
        path = tmp_path / "config.yaml"
        path.write_text(compose(self.ARGUMENTS).to_yaml(NAMES, Path("run")))
        return path

    def test_it_gives_the_same_tables_again(self, path):
        assert tables(f"experiment={path}") == tables(*self.ARGUMENTS)

    def test_scoring_keeps_the_place_of_the_weights_alone(self, tmp_path):
        arguments = ["optimizer=adam", "placement.states.m=disk", "placement.directory=big"]
        config = compose([*arguments, "tables.item.placement.weights=disk"])
        (tmp_path / "config.yaml").write_text(config.to_yaml(NAMES, Path("run")))
        stored = StoredConfig(tmp_path / "config.yaml")
        assert stored.placement("user") == Placement()
        assert stored.placement("item") == Placement("disk", directory="big")

    def test_a_table_cannot_lie_in_a_store(self):
        with pytest.raises(UserError, match=r"placement\.directory=.*each machine's disk"):
            tables("placement.state=disk", "placement.directory=s3://shop/tables")

    def test_a_newer_format_is_refused(self, path):
        path.write_text(path.read_text().replace("format: 2", "format: 3"))
        with pytest.raises(UserError, match=r"format 3.*Upgrade"):
            StoredConfig(path)

    def test_no_outside_class_is_imported(self, path, tmp_path, monkeypatch):
        (tmp_path / "outsider.py").write_text("raise SystemExit('imported')")
        monkeypatch.syspath_prepend(tmp_path)
        text = path.read_text().replace("recsys.optim.SGD", "outsider.Rule")
        path.write_text(text.replace("recsys.data.Synthetic", "outsider.Data"))
        assert StoredConfig(path).placement("user") == Placement()
        with pytest.raises(UserError, match=r"outsider\.Data.*would run code"):
            StoredConfig(path).setting("data")
