import re
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import hydra
import pytest
import torch
from hydra.core.config_store import ConfigStore

import recsys
from recsys.config import build_option, compose, options
from recsys.config.library import GROUPS, Library
from recsys.embedding import Dtypes, Normal
from recsys.errors import UserError
from recsys.optim import SGD, Adam, RowwiseAdagrad, Rule

pytestmark = pytest.mark.quick
NEEDS = {
    ("data", "file"): ["data.path=clicks.csv", "data.label=clicked"],
    ("data", "described"): ["data.tables.user.rows=10"],
    ("init", "pretrained"): ["init.path=vectors.npy"],
    ("optimizer", "custom"): [f"optimizer._target_={__name__}.Signs"],
    ("model", "custom"): ["model._target_=recsys.models.FM"],
    ("dense_optimizer", "custom"): ["dense_optimizer._target_=torch.optim.RMSprop"],
}
EVERY_OPTION = [(group, name) for group in (*GROUPS, "experiment") for name in options(group)]


@dataclass(frozen=True)
class Signs(Rule):
    momentum: float = 0.9
    states: ClassVar = {"m": "full"}

    def update(self, w, g, state, lr, step):
        w -= lr * state["m"].mul_(self.momentum).add_(g).sign()


class Unannotated(torch.nn.Module):
    def __init__(self, inputs, depth, rate=0.5, activation=torch.relu):
        super().__init__()


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.mark.parametrize(("group", "name"), EVERY_OPTION)
def test_every_option_composes_and_its_stored_form_composes_to_the_same(group, name, tmp_path):
    config = compose([f"{group}={name}", *NEEDS.get((group, name), []), "run_dir=here"])
    stored = write(tmp_path / "config.yaml", config.to_yaml([], Path("here")))
    again = compose([f"experiment={stored}"])
    assert again.stored == config.stored
    assert (again.data, again.tables["any"]) == (config.data, config.tables["any"])


def test_an_option_and_its_keys_come_in_any_order_and_need_no_plus():
    arguments = ["optimizer=adam", "optimizer.lr=1e-3", "+optimizer.beta1=0.5"]
    assert compose(arguments).optimizer == Adam(lr=0.001, beta1=0.5)
    assert compose(arguments[::-1]).optimizer == Adam(lr=0.001, beta1=0.5)


@pytest.mark.parametrize(("typed", "mode"), [("0", "scaling"), ("1", "nesterov"), ("ema", "ema")])
def test_step_modes_by_name_or_number(typed, mode):
    config = compose(["optimizer=ensemble_rowwise_adagrad", f"optimizer.step_mode={typed}"])
    assert config.optimizer.step_mode == mode


@pytest.mark.parametrize(
    "text",
    ["007", "1e3", "true", "0.10", "my log (1).csv", "día/[0-9]*.csv", "a=b", "C:\\logs", ",", " "],
)
def test_text_arrives_as_typed(text):
    assert compose(["data=file", f"data.path={text}"]).data.path == text


def test_lists_take_accents_one_item_and_an_index():
    data = ["data=file", "data.path=x"]
    assert compose([*data, "data.ids=[usuário, item id]"]).data.ids == ("usuário", "item id")
    assert compose([*data, "data.ids=user"]).data.ids == ("user",)
    assert compose([*data, "data.ids.1=c", "data.ids=[a,b]"]).data.ids == ("a", "c")


def test_null_takes_a_named_entry_out():
    config = compose(["data=census_income", "data.labels.never_married=null"])
    assert list(config.data.labels) == ["income"]
    assert list(compose(["data.features.tags=null"]).data.features) == ["history", "hour"]


def test_interpolation_reads_other_keys_and_the_environment(monkeypatch):
    monkeypatch.setenv("STEPS", "7")
    config = compose(["seed=3", "run_dir=runs/s${seed}", "trainer.max_steps=${oc.env:STEPS}"])
    assert (config.run_dir, config.trainer.max_steps) == (Path("runs/s3"), 7)


def test_a_nested_policy_is_chosen_by_name():
    arguments = ["init=pretrained", "init.path=v.parquet", "init.id_column=id"]
    config = compose([*arguments, "init.fallback.std=0.5", "init.fallback=normal"])
    assert config.init.fallback == Normal(std=0.5)


def test_any_torch_optimizer_by_name_or_by_target():
    for choice in ("dense_optimizer=nadam", "dense_optimizer._target_=torch.optim.NAdam"):
        factory = compose([choice, "dense_optimizer.betas=[0.5,0.6]"]).dense_optimizer
        optimizer = factory([torch.nn.Parameter(torch.zeros(1))])
        assert type(optimizer) is torch.optim.NAdam
        assert optimizer.defaults["betas"] == (0.5, 0.6)


def test_a_users_classes_get_the_keys_of_their_signatures():
    rule = ["optimizer=custom", f"optimizer._target_={__name__}.Signs", "optimizer.momentum=0.5"]
    model = ["model=custom", f"model._target_={__name__}.Unannotated", "model.depth=3"]
    config = compose(rule + model)
    assert config.optimizer == Signs(momentum=0.5)
    assert config.model.arguments == {"depth": 3}
    with pytest.raises(UserError, match=r"model\.rat is not a setting .* mean 'rate'"):
        compose([*model, "model.rat=1"])


class TestRecipes:
    RECIPE = """# @package _global_
defaults:
  - override /optimizer: adam
  - _self_
optimizer: {lr: 0.5, beta1: 0.1}
dtype: bf16
trainer: {epochs: 2, batch_size: 64}
tables:
  user: {optimizer: {_name_: sgd, lr: 0.25}}
"""

    @pytest.fixture
    def folder(self, tmp_path):
        write(tmp_path / "experiment/mine.yaml", self.RECIPE)
        return tmp_path

    def test_arguments_go_on_top_of_the_recipe(self, folder):
        config = compose(["trainer.epochs=3", "optimizer.lr=0.2", "experiment=mine"], folder)
        assert config.optimizer == Adam(lr=0.2, beta1=0.1)
        assert (config.trainer.epochs, config.trainer.batch_size) == (3, 64)
        assert config.dtype == Dtypes("bf16", "bf16")
        assert config.tables["user"].optimizer == SGD(lr=0.25)

    @pytest.mark.parametrize("name", ["adam", "rowwise_adagrad"])
    def test_choosing_a_group_drops_the_recipes_values_for_it(self, folder, name):
        config = compose(["experiment=mine", f"optimizer={name}"], folder)
        assert config.optimizer == build_option("optimizer", name)
        assert config.trainer.epochs == 2

    def test_a_recipe_or_an_option_may_be_a_file(self, folder):
        data = write(folder / "clicks.yaml", "path: clicks.csv\nlabel: clicked\n")
        config = compose([f"experiment={folder}/experiment/mine.yaml", f"data={data}"])
        assert (config.optimizer.lr, config.data.label) == (0.5, "clicked")

    def test_a_users_option_beats_ours_and_may_extend_another(self, folder):
        write(folder / "optimizer/sgd.yaml", "defaults: [rowwise_adagrad, _self_]\nlr: 7\n")
        assert compose(["optimizer=sgd"], folder).optimizer == RowwiseAdagrad(lr=7)

    @pytest.mark.parametrize("pick", ["sgd", "{_name_: sgd}", "{_target_: recsys.optim.SGD}"])
    def test_a_recipe_that_extends_another_drops_its_keys_with_the_option(self, folder, pick):
        tables = "tables: {user: {optimizer: {reach: all}}}"
        text = f"defaults: [mine, _self_]\noptimizer: {pick}\n{tables}"
        write(folder / "experiment/child.yaml", text)
        config = compose(["experiment=child"], folder)
        assert (config.optimizer, config.trainer.epochs) == (SGD(), 2)
        assert config.tables["user"].optimizer == SGD(lr=0.25, reach="all")

    def test_so_it_does_below_the_top(self, folder):
        fallback = "{_target_: recsys.embedding.Constant, value: 1}"
        base = f"init: {{_name_: pretrained, path: v.parquet, id_column: id, fallback: {fallback}}}"
        write(folder / "experiment/mine.yaml", base)
        text = "defaults: [mine, _self_]\ninit: {fallback: {_name_: normal}}"
        write(folder / "experiment/child.yaml", text)
        config = compose(["experiment=child", "init.fallback.std=2"], folder)
        assert config.init.fallback == Normal(std=2)

    def test_a_recipe_may_name_an_option_that_extends_another(self, folder):
        write(folder / "experiment/2024.yaml", "data: movielens_interactions")
        expected = build_option("data", "movielens_interactions")
        assert compose(["experiment=2024"], folder).data == expected

    @pytest.mark.parametrize(
        ("text", "message"),
        [
            ("trainer: {stepz: 3}", r"trainer\.stepz is not a setting"),
            ("defaults:\n  - override /model: dlrn", "dlrn"),
            ("trainer: [", "mine.yaml"),
            ("- a\n- b", "key: value"),
            ("format: 3", "Upgrade"),
            ("hydra: {searchpath: [elsewhere]}", "--config-dir"),
        ],
    )
    def test_a_bad_recipe_is_a_users_mistake(self, folder, text, message):
        write(folder / "experiment/mine.yaml", text)
        with pytest.raises(UserError, match=message):
            compose(["experiment=mine"], folder)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trainer.epoch=3", r"trainer\.epoch is not a setting.*mean 'epochs'"),
        ("+trainer.stepz=3", r"trainer\.stepz is not a setting"),
        ("++trainr.epochs=3", r"trainr\.epochs is not a setting.*mean 'trainer'"),
        ("optimizer=adamm", "optimizer='adamm'.*mean 'adam'"),
        ("experiment=mlperf", "experiment='mlperf'.*mlperf_dlrm_v2"),
        ("experiment=nowhere.yaml", "nowhere.yaml.*cannot be read"),
        ("optimizer.lr=-1", r"optimizer\.lr=-1"),
        ("optimizer.lr=nan", r"optimizer\.lr=nan"),
        ("optimizer.lr=fast", r"optimizer\.lr='fast': must be a number"),
        ("optimizer.step_mode=1", r"optimizer\.step_mode is not a setting of RowwiseAdagrad"),
        ("optimizer=ensemble_rowwise_adagrad optimizer.step_mode=3", "step_mode=3.*nesterov"),
        ("optimizer=ensemble_rowwise_adagrad optimizer.step_mode=true", "step_mode=True"),
        ("optimizer=custom", r"optimizer\._target_=my_module"),
        ("optimizer=custom optimizer._target_=nowhere.Rule", "cannot be imported"),
        ("optimizer=custom optimizer._target_=pathlib.Path", "subclass of recsys.optim"),
        ("optimizer=null", "optimizer=None: must be one of adagrad"),
        ("data=described data.tables.a.rows=0", r"data\.tables\.a\.rows=0"),
        ("init.std=1", "init needs an option"),
        ("init=pretrained", r"init\.path has no default"),
        ("trainer.epochs=1.5", "must be a whole number"),
        ("trainer.batch_size=0", r"trainer\.batch_size=0"),
        ("trainer.batch_size=true", "must be a whole number"),
        ("trainer.profile=maybe", "true or false"),
        ("trainer=fast", "trainer='fast'"),
        ("placement.state=disc", r"placement\.state='disc'.*mean 'disk'"),
        ("sharding=rowwise", "sharding='rowwise'.*mean 'row_wise'"),
        ("sharding=column_wise", "reduces over a whole row"),
        ("dense_optimizer.learning_rate=1", r"dense_optimizer\.learning_rate is not a setting"),
        ("model.hidden=[8,x]", r"model\.hidden\.1='x'"),
        ("seed=1,2", "--multirun"),
        ("seed=${nothing}", "seed=.*nothing"),
        ("seed", "key=value"),
        ("run_dir=", "is empty"),
        ("epochs=3", r"mean trainer\.epochs"),
        ("embedding_dim=1e9", "from 1 to"),
        ("optimizer=custom optimizer._target_=recsys.optim.Rule", "must implement update"),
        ("~trainer.patiense", "no such key to delete"),
        ("~seed=1", "don't give seed that value"),
        ("~optimizer", "optimizer has no default"),
        ("hydra/launcher=jobib", "hydra/launcher/jobib.*basic"),
        ("hydra.run.dirr=a", r"hydra\.run\.dirr"),
        ("hydra.searchpath=[elsewhere]", "--config-dir"),
        ("drop_ids_after=2", "needs init_from"),
        ("cluster.world_size=0", r"cluster\.world_size=0"),
    ],
)
def test_a_mistake_names_the_key_and_what_would_be_right(arguments, message):
    with pytest.raises(UserError, match=message):
        compose(arguments.split())


class TestDeleting:
    def test_a_key_goes_back_to_its_default(self):
        assert compose(["experiment=adult", "~optimizer.lr"]).optimizer == RowwiseAdagrad()
        assert compose(["experiment=adult", "~optimizer.lr=0.02"]).optimizer == RowwiseAdagrad()
        assert compose(["experiment=small_log", "~schedule", "~init"]).schedule.kind == "constant"
        assert compose(["~trainer.patience", "~experiment"]).stored == compose().stored

    def test_a_named_entry_goes_whether_a_file_or_a_class_has_it(self):
        assert (
            "age_bucket" not in compose(["~data.features.age_bucket", "data=adult"]).data.features
        )
        assert list(compose(["~data.features.tags"]).data.features) == ["history", "hour"]

    def test_what_is_typed_below_it_stays(self):
        config = compose(["data=adult", "~data.features", "+data.features.age.kind=buckets"])
        assert list(config.data.features) == ["age"]

    def test_a_tables_key_falls_back_on_the_default_for_all(self, tmp_path):
        recipe = write(tmp_path / "a.yaml", "tables: {user: {optimizer: sgd, dim: 4}}")
        arguments = [f"experiment={recipe}", "optimizer=adam"]
        table = compose([*arguments, "~tables.user.optimizer"]).tables["user"]
        assert (table.optimizer, table.dim) == (Adam(), 4)
        assert compose([*arguments, "~tables.user"]).table_options(["item"])


def test_hydras_spelling_of_an_option_for_one_table():
    config = compose(["+optimizer@tables.user.optimizer=adam"])
    assert (config.tables["user"].optimizer, config.optimizer) == (Adam(), RowwiseAdagrad())


def test_a_key_of_ones_own_is_taken_if_something_refers_to_it():
    assert compose(["+tag=a", "run_dir=runs/${tag}"]).run_dir == Path("runs/a")
    with pytest.raises(UserError, match="tag is not a setting"):
        compose(["+tag=a", "+tags=b", "run_dir=runs/${tags}"])


def test_ones_own_groups_and_primary_config(tmp_path):
    write(tmp_path / "mine.yaml", "defaults: [{model: fm}, {trainer: slow}]\noptimizer: {lr: 3}")
    write(tmp_path / "trainer/slow.yaml", "epochs: 50")
    write(tmp_path / "trainer/fast.yaml", "epochs: 1")
    write(tmp_path / "debug/short.yaml", "# @package _global_\ntrainer: {max_steps: 2}")
    library = Library(config_path=tmp_path, config_name="mine.yaml")
    config = compose([], library)
    assert (config.model.target.__name__, config.trainer.epochs) == ("FM", 50)
    assert config.optimizer == RowwiseAdagrad(lr=3)
    config = compose(["trainer=fast", "+debug=short"], library)
    assert (config.trainer.epochs, config.trainer.max_steps) == (1, 2)
    assert compose(["debug=short", "trainer.max_steps=1"], library).trainer.max_steps == 1
    assert compose(["~trainer"], library).trainer.epochs is None
    with pytest.raises(UserError, match=r"debug='shrt'.*mean 'short'"):
        compose(["debug=shrt"], library)
    with pytest.raises(UserError, match=r"--config-name mien.*mean 'mine'"):
        Library(config_path=tmp_path, config_name="mien")


def test_a_callers_own_hydra_is_left_as_it_was(tmp_path):
    write(tmp_path / "config.yaml", "theirs: 1")
    write(tmp_path / "recipe.yaml", "seed: 5")
    with hydra.initialize_config_dir(str(tmp_path), "theirs", version_base="1.2"):
        assert compose([f"experiment={tmp_path}/recipe.yaml"]).seed == 5
        theirs = hydra.compose("config", return_hydra_config=True)
    assert (theirs.theirs, theirs.hydra.job.name) == (1, "theirs")
    assert theirs.hydra.runtime.version_base == "1.2"


def test_a_callers_own_schemas_do_not_reach_our_files(monkeypatch):
    expected, store = compose().stored, ConfigStore.instance()
    monkeypatch.setattr(store, "repo", dict(store.repo))
    store.store("config", {"theirs": 1})
    store.store("dcn_v2", {"theirs": 1}, "model")
    assert compose().stored == expected
    assert store.list("model") == ["dcn_v2.yaml"]


def test_no_later_file_gives_a_stored_runs_export_to_another_run(tmp_path):
    text = compose([f"export.path={tmp_path}/live"]).to_yaml([], tmp_path / "first")
    write(tmp_path / "debug/short.yaml", "# @package _global_\nrun_dir: second")
    stored = write(tmp_path / "first/config.yaml", text)
    config = compose([f"experiment={stored}", "debug=short"], tmp_path)
    assert (config.run_dir, config.export.path) == (tmp_path / "first", tmp_path / "live")


def test_a_tables_entry_reads_hydras_values():
    config = compose(["tables.user.placement.directory=big/${hydra:job.name}"])
    assert config.tables["user"].placement.directory == "big/train"


def test_nothing_is_taken_from_hydras_insides():
    for path in Path(recsys.__file__).parent.rglob("*.py"):
        assert not re.search(r"(hydra|omegaconf)(\.\w+)*\._", path.read_text("utf-8")), path
