"""Every pair of options lives a whole life, or is refused before anything is trained."""

from contextlib import suppress

import pytest

from recsys.app.training import open_trainer
from recsys.errors import UserError
from tests.life_cycle.axes import AXES, PLAIN, allowed, life_of, settings_of
from tests.life_cycle.pairs import all_pairs, cover, pairs_in, with_every_value
from tests.life_cycle.stages import live
from tests.support.ranks import run_ranks
from tests.support.runs import config_of

CASES = cover(AXES, allowed, dear=[("ranks", 3), ("backend", "triton")])
INTERPRETED = [case for case in CASES if case["backend"] == "triton"]
COMPILED = [case for case in CASES if case not in INTERPRETED]
FEW = with_every_value(COMPILED)


def test_the_cases_hold_every_pair_that_is_allowed():
    held = set().union(*map(pairs_in, CASES))
    assert held == {frozenset(pair.items()) for pair in all_pairs(AXES) if allowed(pair)}


def test_the_few_hold_every_value_that_runs_on_a_cpu():
    held = {item for case in FEW for item in case.items()}
    every = {(axis, value) for axis, values in AXES.items() for value in values}
    assert every - held == {("backend", "triton")}


@pytest.mark.parametrize("ranks", AXES["ranks"])
def test_a_row_has_one_score_all_through_a_models_life(ranks, files, tmp_path):
    _live(FEW, ranks, slice(None), files, tmp_path)


@pytest.mark.pairs
@pytest.mark.parametrize("half", [0, 1])
@pytest.mark.parametrize("ranks", AXES["ranks"])
def test_so_it_has_with_every_pair_of_options(ranks, half, files, tmp_path):
    rest = [case for case in COMPILED if case not in FEW]
    _live(rest, ranks, slice(half, None, 2), files, tmp_path)


@pytest.mark.simulated
@pytest.mark.interpreted
@pytest.mark.parametrize("half", [0, 1])
@pytest.mark.parametrize("ranks", AXES["ranks"])
def test_so_it_has_in_tritons_interpreter(ranks, half, files, tmp_path):
    _live(INTERPRETED, ranks, slice(half, None, 2), files, tmp_path)


def _live(cases, ranks, part, files, folder):
    cases = [case for case in cases if case["ranks"] == ranks][part]
    live([life_of(case, files, folder / str(i)) for i, case in enumerate(cases)], ranks)


def _pairs_that_start(pairs, files, folder):
    started = []
    for number, pair in enumerate(pairs):
        settings = settings_of(PLAIN | pair, files)
        with suppress(UserError), open_trainer(config_of(settings, folder / str(number))):
            started.append(pair)
    return started


def test_each_pair_that_is_left_out_is_refused(files, tmp_path):
    left_out = [pair for pair in all_pairs(AXES) if not allowed(pair)]
    assert run_ranks(1, _pairs_that_start, [{}, *left_out], files, tmp_path) == [[{}]]
