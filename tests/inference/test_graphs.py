"""Users' own models as ONNX: what the tracer follows, and what still scores through torch."""

import contextlib
import io
import json

import numpy as np
import pandas as pd
import pytest
import torch
from torchrec import EmbeddingCollection, EmbeddingConfig

from recsys import Scorer, models
from recsys.app.scoring import compare, evaluate, explain, export, predict, recommend
from recsys.data.encoder import rows as encoded_rows
from recsys.errors import UserError
from recsys.models import layers
from tests.end_to_end.test_scoring import outcomes
from tests.life_cycle.axes import PLAIN, settings_of, write_files
from tests.support.ranks import run_ranks
from tests.support.runs import run


class Plain(models.Model):
    def __init__(self, inputs):
        super().__init__(inputs)
        self.embeddings = layers.Embeddings(inputs)
        self.head = layers.Head(self.embeddings.width, inputs.features.tasks)

    def forward(self, batch):
        return self.head(self.change(self.embeddings(batch), batch))


class AsksForLengths(Plain):
    def change(self, x, batch):
        return x.reshape(len(x), -1) * (1 + batch.ids["extra"].lengths()[:, None])

    def scores_from_outputs(self, outputs):
        return 100 * outputs.double().sigmoid()


class OwnCollection(models.Model):
    def __init__(self, inputs):
        super().__init__(inputs)
        rows = next(table.rows for table in inputs.features.tables if table.name == "extra")
        config = EmbeddingConfig(rows, inputs.width("extra"), "extra", feature_names=["extra"])
        self.tags = EmbeddingCollection([config], torch.device("meta"))
        self.head = layers.Head(config.embedding_dim, inputs.features.tasks)

    def forward(self, batch):
        tags, weights = self.tags(batch.ids)["extra"], batch.ids["extra"].weights()
        sums = torch.nn.functional.pad((tags.values() * weights[:, None]).cumsum(0), (0, 0, 1, 0))
        return self.head(sums[tags.offsets()[1:].long()] - sums[tags.offsets()[:-1].long()])


class Branches(Plain):
    def change(self, x, batch):
        return x if x.is_meta or x.abs().max() < 1e6 else -x


class DiffersWhenTraced(Plain):
    def change(self, x, batch):
        return x + 1 if torch.compiler.is_exporting() else x


class OwnTowers(models.TwoTower):
    def __init__(self, inputs):
        super().__init__(inputs, top_k=[3])

    def ranking_warning(self, latest_values=True):
        return "A warning of its own."


TRACED, UNTRACED = [AsksForLengths, OwnCollection], [Branches, DiffersWhenTraced]


def _export_each(folder):
    printed = {}
    for cls in TRACED + UNTRACED:
        name, own = f"{__name__}.{cls.__name__}", folder / cls.__name__
        settings = settings_of(PLAIN | {"model": "custom", "feature": "list"}, folder)
        assert run(settings, own / "run", f"model._target_={name}", "trainer.max_steps=3")["steps"]
        predict(own / "run", folder / "test.csv", own / "scores.csv", model_class=name)
        with contextlib.redirect_stdout(io.StringIO()) as said:
            export(own / "run", own / "export", model_class=name)
        printed[cls] = said.getvalue()
    return printed


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    write_files(folder := tmp_path_factory.mktemp("own"))
    return folder, run_ranks(1, _export_each, folder)[0]


def assert_scores_as_the_run(scorer, folder, cls):
    wanted = pd.read_csv(folder / cls.__name__ / "scores.csv").score
    rows = pd.read_csv(folder / "test.csv", dtype={"tag_weights": str})
    assert wanted.std() > 0
    np.testing.assert_allclose(scorer.score(rows), wanted, rtol=1e-5)
    np.testing.assert_allclose(scorer.score(rows[:1]), wanted[:1], rtol=1e-5)


@pytest.mark.parametrize("cls", TRACED)
def test_a_traced_model_needs_no_class(made, cls):
    folder, printed = made
    assert "torch" not in printed[cls].partition("weights.")[2], printed[cls]
    exported = folder / cls.__name__ / "export"
    assert_scores_as_the_run(Scorer.load(exported), folder, cls)
    assert b"test_graphs.py" not in (exported / "model.onnx").read_bytes()
    with pytest.raises(UserError, match="'Branches' was given"):
        Scorer.load(exported, Branches)


@pytest.mark.parametrize(
    ("cls", "cause"), [(Branches, "data-dependent"), (DiffersWhenTraced, "from torch's")]
)
def test_what_onnx_cannot_express_scores_through_torch(made, cls, cause, capsys):
    folder, printed = made
    exported = folder / cls.__name__ / "export"
    assert "will score through torch" in printed[cls] and cause in printed[cls]
    assert "graph" not in json.loads((exported / "model.json").read_text())
    with pytest.raises(UserError, match="model_class="):
        Scorer.load(exported)
    assert_scores_as_the_run(Scorer.load(exported, cls), folder, cls)
    assert cause in capsys.readouterr().err


def _use_without_the_class(own, file, name):
    predict(own / "export", file, own / "served.parquet")
    sources = {"run": {"model_class": name}, "export": {}}
    metrics = [evaluate(own / it, file, **how) for it, how in sources.items()]
    importances = [explain(own / it, file, **how)["features"] for it, how in sources.items()]
    gains = compare(own / "export", own / "run", file, other_class=name)[str(file)]
    return metrics, importances, gains


def assert_measures_as_the_run(own, file, name, ranks):
    metrics, importances, gains = run_ranks(ranks, _use_without_the_class, own, file, name)[0]
    assert metrics[0].keys() >= metrics[1].keys() and len(metrics[1]) > 3
    assert metrics[1] == pytest.approx({it: metrics[0][it] for it in metrics[1]}, abs=1e-5)
    of_run, of_export = ({it["name"]: (it["bytes"], it["shared"]) for it in w} for w in importances)
    assert of_run == of_export and any(size for size, _ in of_run.values())
    assert gains and all(abs(gain.value) < 1e-5 for gain in gains.values())
    found, wanted = pd.read_parquet(own / "served.parquet").score, Scorer.load(own / "export")
    np.testing.assert_allclose(found, wanted.score(file), rtol=0 if ranks == 1 else 1e-5)
    return metrics[1]


@pytest.mark.parametrize(("cls", "ranks"), [(AsksForLengths, 1), (OwnCollection, 2)])
def test_the_commands_run_the_graph_and_need_no_class(made, cls, ranks):
    folder, name = made[0], f"{__name__}.{cls.__name__}"
    assert_measures_as_the_run(folder / cls.__name__, folder / "test.csv", name, ranks)


def _export_towers(folder, own, name):
    settings = settings_of(PLAIN | {"model": "custom"}, folder)
    run(settings, own / "run", f"model._target_={name}", "trainer.max_steps=3")
    export(own / "run", own / "export", model_class=name)
    recommend(own / "run", own / "run.csv", model_class=name)
    with contextlib.redirect_stderr(io.StringIO()) as said:
        recommend(own / "export", own / "export.csv")
    return said.getvalue()


def test_a_retrieval_models_graph_keeps_its_top_k_and_its_warning(made, tmp_path):
    folder, name = made[0], f"{__name__}.OwnTowers"
    assert "A warning of its own." in run_ranks(1, _export_towers, folder, tmp_path, name)[0]
    lists = [pd.read_csv(tmp_path / f"{it}.csv") for it in ("run", "export")]
    np.testing.assert_allclose(lists[0].score, lists[1].score, atol=1e-5)
    assert "recall@3" in assert_measures_as_the_run(tmp_path, folder / "test.csv", name, 1)


def test_an_export_with_no_graph_needs_its_class(made, tmp_path):
    own = made[0] / "Branches"
    paths = own / "export", made[0] / "test.csv", tmp_path / "scores.csv"
    calls = [(predict, paths, {}), (predict, paths, {"model_class": f"{__name__}.Branches"})]
    assert "--model-class" in run_ranks(1, outcomes, calls)[0][0]
    found, wanted = (pd.read_csv(it / "scores.csv").score for it in (tmp_path, own))
    np.testing.assert_allclose(found, wanted, rtol=1e-5)


def _score_sequences(folder, own):
    settings = settings_of(PLAIN | {"model": "sasrec", "feature": "history"}, folder)
    assert run(settings, own / "run", "trainer.max_steps=3")["steps"]
    export(own / "run", own / "export")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoded_rows, "_EVENTS_AT_ONCE", 40)
        for source in ("run", "export"):
            predict(own / source, folder / "test.csv", own / f"{source}.parquet")
        return Scorer.load(own / "export").score(folder / "test.csv")


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_sequence_models_graph_predicts_the_scorers_scores(made, tmp_path, ranks):
    wanted = run_ranks(ranks, _score_sequences, made[0], tmp_path)[0]
    of_run, found = (pd.read_parquet(tmp_path / f"{it}.parquet").score for it in ("run", "export"))
    assert wanted.std() > 0
    np.testing.assert_allclose(found, wanted, rtol=0, atol=0 if ranks == 1 else 1e-5)
    np.testing.assert_allclose(found, of_run, atol=1e-5)
