"""A few cases that between them hold every pair of values of different axes."""

import random
from itertools import combinations, product


def pairs_in(case):
    return {frozenset(pair) for pair in combinations(case.items(), 2)}


def all_pairs(axes):
    """Each as a dictionary of two axes."""
    return [{a: x, b: y} for a, b in combinations(axes, 2) for x, y in product(axes[a], axes[b])]


def cover(axes, allowed, dear=(), seed=0, tries=8):
    """Greedily, the best of a few tries for each case. `allowed` judges a part of a case too.

    An (axis, value) in `dear` is taken only where it brings a new pair.
    """
    rng = random.Random(seed)
    # The pairs of the longest axes need the most cases, so they lead and the others ride along.
    pairs = [pair for pair in all_pairs(axes) if allowed(pair)]
    rng.shuffle(pairs)
    pairs.sort(key=lambda pair: -len(list(product(*(axes[axis] for axis in pair)))))
    left = {frozenset(pair.items()) for pair in pairs}
    cases = []
    for pair in pairs:
        if frozenset(pair.items()) in left:
            found = [_complete(pair, axes, allowed, dear, left, rng) for _ in range(tries)]
            assert any(found), f"no whole case holds {pair}"
            cases.append(max(filter(None, found), key=lambda case: len(pairs_in(case) & left)))
            left -= pairs_in(cases[-1])
    return cases


def _complete(start, axes, allowed, dear, left, rng):
    case = dict(start)
    for axis in rng.sample(list(axes), len(axes)):
        if axis not in case:
            choices = [(axis, value) for value in axes[axis] if allowed(case | {axis: value})]
            if not choices:
                return None
            rng.shuffle(choices)
            gains = {
                choice: sum(frozenset([choice, had]) in left for had in case.items())
                for choice in choices
            }
            case[axis] = max(choices, key=lambda choice: (gains[choice], choice not in dear))[1]
    return {axis: case[axis] for axis in axes}


def with_every_value(cases):
    """A few of the cases that between them hold every value that any of them has."""
    left, few = {item for case in cases for item in case.items()}, []
    while left:
        few.append(max(cases, key=lambda case: len(left & case.items())))
        left -= few[-1].items()
    return few
