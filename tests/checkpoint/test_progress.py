import math

import pytest

from recsys.checkpoint.progress import Progress, Validation
from recsys.errors import SettingError
from recsys.training.settings import CheckpointSettings, TrainerSettings

pytestmark = pytest.mark.quick


def progress_with(*scores, closing=None):
    validations = [Validation(10 * (i + 1), {}, "auc", score) for i, score in enumerate(scores)]
    if closing is not None:
        validations.append(Validation(99, {}, "auc", closing, scheduled=False))
    return Progress(validations=validations)


def test_patience_counts_validations_since_the_first_best():
    progress = progress_with(0.5, 0.7, 0.7, 0.6)
    assert progress.best().step == 20
    assert [progress.out_of_patience(n) for n in (1, 2, 3, None)] == [True, True, False, False]


def test_an_extension_forgets_the_validation_of_the_earlier_end():
    progress = progress_with(0.7, 0.6, closing=0.8)
    assert progress.best().step == 99 and progress.needed_steps() == {10, 99}
    progress.extend()
    assert progress == progress_with(0.7, 0.6)


@pytest.mark.parametrize(
    ("epochs", "max_steps", "total"), [(None, None, 50), (None, 70, 70), (2, 70, 10), (2, 7, 7)]
)
def test_total_steps(epochs, max_steps, total):
    assert TrainerSettings(epochs=epochs, max_steps=max_steps).total_steps(5) == total


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        *((TrainerSettings, key, 0) for key in ("batch_size", "epochs", "max_steps", "patience")),
        *((TrainerSettings, key, -1) for key in ("eval_every", "log_every", "clip_grad_norm")),
        (TrainerSettings, "clip_grad_norm", math.nan),
        (TrainerSettings, "precision", "fp16"),
        (CheckpointSettings, "every", 0),
        (CheckpointSettings, "keep", 0),
    ],
)
def test_a_value_out_of_range_is_refused_by_name(kind, key, value):
    with pytest.raises(SettingError, match=f"^{key}="):
        kind(**{key: value})


def test_small_gains_count_only_once_they_add_up_to_min_gain():
    scores = [0.5, 0.504, 0.508, 0.512, 0.49, 0.515]
    progress = Progress(validations=[Validation(i, {}, "auc", s) for i, s in enumerate(scores)])
    assert [score for _, score in progress.scores(0.01)] == [0.5, 0.5, 0.5, 0.512, 0.49, 0.512]
    assert progress.out_of_patience(2, 0.01) and not progress.out_of_patience(3, 0.01)
    assert not progress.out_of_patience(1) and progress.best().score == 0.515
