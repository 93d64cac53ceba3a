"""Tiny runs on the pretend GPU, with each step's waits, beside the same runs on a CPU."""

import contextlib
import io
from collections import Counter
from itertools import pairwise

import pytest
import torch

from recsys.app.training import open_trainer
from tests.support.pretend_cuda.launching import run_on_pretend_gpus
from tests.support.pretend_cuda.waits import UNSTEADY_STEPS, counting_waits
from tests.support.ranks import run_ranks
from tests.support.runs import checkpoint_at, config_of, tensors_of

_SHORT = ("trainer.max_steps=6", "trainer.eval_every=6", "trainer.patience=null")


class _CountedStep:
    """Notes the waits so far whenever a step begins, so that the whole loop is counted."""

    def __init__(self, step, waits):
        self._step, self._waits, self.so_far = step, waits, []

    def __getattr__(self, name):
        return getattr(self._step, name)

    def take(self, *arguments, **options):
        self.so_far.append(self._waits.copy())
        return self._step.take(*arguments, **options)


def fit(settings, folder, *more):
    """The summary, and the waits of the worst steady step by source line."""
    config = config_of(settings, folder, *_SHORT, *more)
    quiet = contextlib.redirect_stdout(io.StringIO())
    with quiet, open_trainer(config) as trainer, counting_waits() as waits:
        trainer.step = step = _CountedStep(trainer.step, waits)
        summary = trainer.fit()
    steady = [after - before for before, after in pairwise(step.so_far[UNSTEADY_STEPS:])]
    return summary, max(steady, key=Counter.total)


def _fit_each(runs, folder, *more):
    results = []
    for number, settings in enumerate(runs):
        with _named(settings):
            results.append(fit(settings, folder / str(number), *more))
    return results


@contextlib.contextmanager
def _named(settings):
    try:
        yield
    except BaseException as error:
        error.add_note(f"with {' '.join(settings)}")
        raise


def waits_of(runs, folder, bare=False):
    """By world size, each run's waits on the rank that has the most.

    Each run must also give the model that it gives on one CPU.
    """
    plain = ("device=cpu", "backend=portable", "sharding=auto", "placement=device")
    (on_cpu,) = run_ranks(1, _fit_each, runs, folder / "cpu", *plain, deadline=500)
    found = {}
    for ranks in (1, 2):
        ours = folder / f"gpus-{ranks}"
        by_rank = run_on_pretend_gpus(
            ranks, _fit_each, runs, ours, "device=cuda", deadline=500, bare=bare
        )
        for number, settings in enumerate(runs):
            with _named([*settings, f"on {ranks} ranks"]):
                assert_same_model(settings, ours / str(number), folder / "cpu" / str(number))
                measured, wanted = by_rank[0][number][0], on_cpu[number][0]
                assert measured["test"] == pytest.approx(wanted["test"], rel=1e-3, abs=1e-5)
        found[ranks] = [
            max((waits for _, waits in results), key=Counter.total)
            for results in zip(*by_rank, strict=True)
        ]
    return found


def assert_same_model(settings, *folders):
    ours, theirs = (tensors_of(checkpoint_at(folder)) for folder in folders)
    # Another order of summing may tip a bf16 rounding.
    rtol = 2**-7 if "dtype=bf16" in settings else 1e-3
    torch.testing.assert_close(ours, theirs, rtol=rtol, atol=2e-5)
