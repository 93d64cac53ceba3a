"""Rules as users might write them: some that have a kernel, and some that must not get one."""

import itertools
import math
import random
from dataclasses import dataclass, field

import torch
from torch.nn import functional

from recsys.optim import Rule


def rule_of(expression, name="Expression"):
    """A rule that stores `expression(w, g)`."""

    def update(self, w, g, state, lr, step):
        w.copy_(expression(w, g))

    return dataclass(frozen=True)(type(name, (Rule,), {"update": update}))()


def _masked(w, g):
    g = g.clone()
    g[g > 0.5] = 3
    return g


def _through_a_view(w, g):
    norms = g.norm(dim=1)
    norms[:, None].mul_(2)
    return w * norms.unsqueeze(1)


EXPRESSIONS = {
    "arithmetic": lambda w, g: (2 - w) * g / 3 + 1 / (1 + w * w) - torch.add(w, g, alpha=0.3),
    "powers": lambda w, g: g**3 + (1 + w.abs()) ** -0.75 + 0.9**g + (1 + g.square()).rsqrt(),
    "exponentials": lambda w, g: g.tanh() + w.sigmoid() + g.expm1() + w.abs().log1p() + g.exp(),
    "rounding": lambda w, g: (3 * g).floor() + (2 * w).ceil() + g.sign(),
    "limits": lambda w, g: g.clamp(-0.5, 0.2) + torch.max(w, g) + functional.softshrink(g, 0.3),
    "truths": lambda w, g: torch.where((w > 0) & ~(g <= 0.1) | (g < -1), w, 2.0) + (w * g > 0) * g,
    "not finite": lambda w, g: g.log().nan_to_num(7.0) + g.sqrt().isnan() + (w / 0).isinf(),
    "nan wins": lambda w, g: torch.minimum(w, g.sqrt()).isnan() + g.log().amax(1, True).isnan() * w,
    "fused": lambda w, g: w.lerp(g, 0.1).addcmul(w, g, value=2).addcdiv(g, 2 + w.abs()),
    "mask": _masked,
    "view": _through_a_view,
    # Columns that only fill a vector up would spoil each of these.
    "sums": lambda w, g: w + (g.exp().mean(1, keepdim=True) + (1 / (g * g + 1)).sum(1)[:, None]),
    "extremes": lambda w, g: w * (-g.abs()).amax(1, True) + (g * g).min(1, keepdim=True).values,
    "norms": lambda w, g: functional.normalize(g) + w.norm(1, 1, True) + g.norm(math.inf, 1, True),
    "nested": lambda w, g: functional.normalize(w - g.mean(1, True) / g.var(1, False, True).add(1)),
}


@dataclass(frozen=True)
class ManyStates(Rule):
    """Six states of both kinds, one of them unused, with a factor that depends on the step."""

    decay: float = 0.9
    states = {"m": "full", "n": "row", "v": "full", "idle": "full", "top": "full", "old": "row"}  # noqa: RUF012

    def update(self, w, g, state, lr, step):
        state["old"] = state["n"].clone()
        state["n"] += 1
        state["m"].lerp_(g, 1 - self.decay)
        state["v"].mul_(self.decay).addcmul_(g, g)
        torch.maximum(state["top"], state["v"], out=state["top"])
        rate = lr * math.sqrt(1 - self.decay**step)
        w -= rate * state["m"] / (state["top"].sqrt() + 0.1) / (1 + state["old"])


@dataclass(frozen=True)
class LooksBack(Rule):
    """Takes a norm of new values, and then needs the old ones of `m` but not of `v`."""

    states = {"m": "full", "v": "full"}  # noqa: RUF012

    def update(self, w, g, state, lr, step):
        old = state["m"].clone()
        state["m"].lerp_(g, 0.5)
        state["v"] += g * g
        size = (state["m"] + state["v"]).norm(dim=1, keepdim=True)
        w -= lr * (old + state["v"]) / (1 + size)


@dataclass(frozen=True)
class WarmsUp(Rule):
    def update(self, w, g, state, lr, step):
        w -= lr * (g if step < 3 else g.sign())


@dataclass(frozen=True)
class EveryFourth(Rule):
    def update(self, w, g, state, lr, step):
        w -= lr * g
        if step % 4 == 0:
            w *= 0.5


@dataclass(frozen=True)
class ClipsIfLarge(Rule):
    def update(self, w, g, state, lr, step):
        w -= lr * (g.sign() if g.abs().amax(1).any() else g)


@dataclass(frozen=True)
class ReadsANumber(Rule):
    def update(self, w, g, state, lr, step):
        w -= lr * g / max(1.0, g[:, :].norm(dim=1).tolist()[0])


@dataclass(frozen=True)
class Centres(Rule):
    def update(self, w, g, state, lr, step):
        w -= lr * (g - g.mean(0))


@dataclass(frozen=True)
class SharesOut(Rule):
    def update(self, w, g, state, lr, step):
        w -= lr * g / g.shape[0]


@dataclass(frozen=True)
class Remembers(Rule):
    rates: list = field(default_factory=list)

    def update(self, w, g, state, lr, step):
        self.rates.append(lr)
        w -= sum(self.rates) * g


_CALLS = itertools.count(1)


@dataclass(frozen=True)
class CountsCalls(Rule):
    def update(self, w, g, state, lr, step):
        w -= lr * g / next(_CALLS)


@dataclass(frozen=True)
class Jitters(Rule):
    def update(self, w, g, state, lr, step):
        w -= lr * random.random() * g


@dataclass(frozen=True)
class Noisy(Rule):
    def update(self, w, g, state, lr, step):
        w -= lr * g + 0.01 * torch.randn_like(w)


@dataclass(frozen=True)
class ShrinksAtRandom(Rule):
    def update(self, w, g, state, lr, step):
        w -= lr * g
        if torch.rand(()) < 1e-3:
            w *= 0.5


@dataclass(frozen=True)
class KeepsTheLastRate(Rule):
    """Its list changes only once the schedule moves."""

    last: list = field(default_factory=lambda: [0.01])

    def update(self, w, g, state, lr, step):
        w -= (lr + self.last[0]) / 2 * g
        self.last[0] = lr


@dataclass(frozen=True)
class CatchesErrors(Rule):
    def update(self, w, g, state, lr, step):
        try:
            exploded = g.abs().max().item() > 100
        except Exception:
            exploded = False
        w -= lr * (g.sign() if exploded else g)


@dataclass(frozen=True)
class Signum(Rule):
    states = {"m": "full"}  # noqa: RUF012

    def update(self, w, g, state, lr, step):
        state["m"].lerp_(g, 0.1)
        w -= lr * state["m"].sign()


@dataclass(frozen=True)
class Rebinds(Rule):
    def update(self, w, g, state, lr, step):
        w = w - lr * g


@dataclass(frozen=True)
class TurnsLate(Rule):
    """No probe finds its branch, which hides behind a conversion."""

    def update(self, w, g, state, lr, step):
        w -= lr * (g.sign() if float(step) == 5 else g)


UNTRACEABLE = {
    WarmsUp: "branches on the step",
    EveryFourth: "branches on the step",
    ClipsIfLarge: "mixes rows",
    ReadsANumber: "branches on data",
    Centres: "mixes rows",
    SharesOut: "depends on how many rows",
    Remembers: "keeps Python state",
    CountsCalls: "Python state",
    Jitters: "Python state",
    Noisy: "randn_like",
    ShrinksAtRandom: "draws random numbers",
    KeepsTheLastRate: "keeps Python state",
    CatchesErrors: "mixes rows",
}
