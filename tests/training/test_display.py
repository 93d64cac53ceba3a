import numba
import pytest
from numba.core import event

from recsys.training.display import Compilations, Display, Forecast


def test_compiling_is_announced_once(capsys, monkeypatch):
    monkeypatch.setattr(Compilations, "count", 0)
    kernel = numba.njit(lambda x: x + 1)
    with event.install_listener("numba:compile", Compilations()):
        assert not capsys.readouterr().out
        kernel(1), kernel(1.0)
    assert capsys.readouterr().out.count("Compiling kernels") == 1


def test_the_time_left_leaves_out_compiling_and_counts_the_validations_to_come(monkeypatch):
    forecast, now = Forecast(total=100, pause_every=4), 0.0
    waits = {5: 9.0, 9: 2.0}  # The first validation loads what it needs.
    for step, seconds in enumerate([30, 0.1, 8, *[0.1] * 7], start=1):
        monkeypatch.setattr(Compilations, "count", Compilations.count + (seconds > 1))
        now += waits.get(step, 0) + seconds
        forecast.note(seconds, step % 4 == 0, now)
        assert (forecast.seconds_left(step) is None) == (step < 5)
    assert forecast.seconds_left(10) == pytest.approx(90 * 0.1 + 23 * 2.0)


def test_a_slow_first_step_foretells_nothing(capsys):
    display = Display(0, 1000, pause_every=1000, may_stop=True)
    for step, seconds in enumerate([18, 0.06, 0.06, 0.06], start=1):
        display.advance(step, 0.5, 600, seconds, pause=step in (1, 4))
    first, later = capsys.readouterr().out.splitlines()
    assert first == "step 1/1,000  loss 0.5000"
    assert later == "step 4/1,000  loss 0.5000  10,000 rows/s  at most 0:01:00 left"
