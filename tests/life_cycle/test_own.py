"""Users' own classes live a whole life, where they differ most from ours."""

import json
from dataclasses import replace

import pytest

from recsys.app.scoring import evaluate
from recsys.checkpoint.store import best_checkpoint
from recsys.errors import UserError
from tests.life_cycle import own
from tests.life_cycle.axes import PLAIN, life_of
from tests.life_cycle.stages import live
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.quick


def test_an_ensembles_own_events_a_retrieval_model_a_loss_and_a_metric(files, tmp_path):
    events = PLAIN | {"optimizer": "custom"}
    shrinking = ["optimizer._target_=tests.life_cycle.own.Shrinking"]
    shrinking += ["optimizer.step_ema=1", "optimizer.step_swap=2"]
    retrieval = PLAIN | {"model": "custom", "label": "none"}
    factorization = "model._target_=tests.life_cycle.own.Factorization"
    objectives = ["loss.stayed={_target_:tests.life_cycle.own.Pinball,quantile:0.8}"]
    objectives += ["metrics.stayed/r2._target_=torchmetrics.R2Score", "trainer.watch=stayed/r2"]
    lives = [
        life_of(events, files, tmp_path / "events", *shrinking),
        life_of(retrieval, files, tmp_path / "mf", factorization, own_class=own.Factorization),
        life_of(PLAIN | {"label": "some missing"}, files, tmp_path / "objectives", *objectives),
    ]
    live(lives, ranks=2)


def _with_a_new_kind(work, *arguments):
    # Only in the ranks: here it would join the axes of whatever is collected later.
    import tests.life_cycle.own_kind  # noqa: F401

    return work(*arguments)


def test_a_new_feature_kind_is_one_module(files, tmp_path):
    life = life_of(PLAIN, files, tmp_path, "data.features.dear={kind:side,column:price}")
    live([life], 1, lambda size, *work, **more: run_ranks(size, _with_a_new_kind, *work, **more))
    described = next(tmp_path.rglob("encoder.json")).read_text()
    assert json.loads(described)["schema"]["tables"]["dear"]["kind"] == "side"


def _train_and_lose_the_matrices(life):
    with life.open("run") as trainer:
        trainer.fit()
    checkpoint = best_checkpoint(life.folder / "run")
    kept = {key: t for key, t in checkpoint.tensors.items() if not key.startswith("backlogs.")}
    replace(checkpoint, tensors=kept).write_manifest()
    with pytest.raises(UserError) as refusal:
        evaluate(life.folder / "run")
    return str(refusal.value)


def test_events_that_a_checkpoint_does_not_hold_are_not_guessed(files, tmp_path):
    shrinking = "optimizer._target_=tests.life_cycle.own.Shrinking"
    life = life_of(PLAIN | {"optimizer": "custom"}, files, tmp_path, shrinking)
    assert "its own optimizer, Shrinking" in run_ranks(1, _train_and_lose_the_matrices, life)[0]
