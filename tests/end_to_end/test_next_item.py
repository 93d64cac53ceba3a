"""Under leave-one-out, recall is the hit rate of the next-item papers."""

import numpy as np
import pytest

import recsys
from recsys.app.scoring import export
from recsys.app.training import open_trainer
from recsys.inference.evaluation import figures
from tests.support.ranks import run_ranks
from tests.support.runs import config_of


def _train_and_export(settings, folder):
    with open_trainer(config_of(settings, folder / "run")) as trainer:
        summary = trainer.fit()
    export(folder / "run", folder / "export", device="cpu")
    return summary


def test_a_printed_figure_has_its_baseline_beside_it():
    metrics = {"recall@5": 0.5, "users": 1200, "popularity_recall@5": 0.25}
    assert figures(metrics, digits=2) == "recall@5 0.50 (popularity 0.25)  users 1,200"


def test_recall_and_ndcg_equal_the_papers_figures_from_the_raw_lines(tmp_path):
    rng = np.random.default_rng(0)
    lines = [rng.permutation(30)[: rng.integers(3, 9)].astype(str).tolist() for _ in range(80)]
    lines[0].append("new")
    text = "".join(f"u{user} {' '.join(items)}\n" for user, items in enumerate(lines))
    (tmp_path / "log.txt").write_text(text)
    settings = ["data=amazon_toys", f"data.path={tmp_path}/log.txt", "device=cpu"]
    settings += ["model=two_tower", "model.top_k=[10]", "data.features.before={kind:history}"]
    (summary,) = run_ranks(1, _train_and_export, [*settings, "trainer.max_steps=3"], tmp_path)
    scorer = recsys.Scorer.load(tmp_path / "export")
    ids, vectors = scorer.item_vectors()
    for part, place in (("valid", -2), ("test", -1)):
        ranks = []
        for user, items in enumerate(lines):
            (vector,) = scorer.user_vectors({"user": [f"u{user}"], "before": [items[:place]]})
            ranked = [ids[i] for i in np.argsort(-vectors @ vector, kind="stable")]
            ranks.append([it for it in ranked if it not in items[:place]].index(items[place]) + 1)
        hits = np.array(ranks) <= 10
        assert summary[part]["users"] == len(lines)
        assert summary[part]["recall@10"] == pytest.approx(hits.mean())
        assert summary[part]["ndcg@10"] == pytest.approx((hits / np.log2(np.add(ranks, 1))).mean())
