"""Users' own classes live a whole life, where they differ most from ours."""

from tests.life_cycle import own
from tests.life_cycle.axes import PLAIN, life_of
from tests.life_cycle.stages import live


def test_an_ensemble_with_its_own_events_and_a_retrieval_model(files, tmp_path):
    events = PLAIN | {"optimizer": "custom"}
    shrinking = ["optimizer._target_=tests.life_cycle.own.Shrinking"]
    shrinking += ["optimizer.step_ema=1", "optimizer.step_swap=2"]
    retrieval = PLAIN | {"model": "custom", "label": "none"}
    factorization = "model._target_=tests.life_cycle.own.Factorization"
    lives = [
        life_of(events, files, tmp_path / "events", *shrinking),
        life_of(retrieval, files, tmp_path / "mf", factorization, own_class=own.Factorization),
    ]
    live(lives, ranks=2)
