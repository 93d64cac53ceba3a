"""Whether kernels can stand in for a rule's `update`, and their numbers for each step.

A rule is recorded again at every step, with that step's `lr`. So the kernels get their numbers from
the rule's own Python, and a step that does something new is noticed.
"""

import copy
import operator
from collections.abc import Callable
from typing import Any

import torch

from recsys.errors import SettingError
from recsys.kernels.rules.program import Program, Untraceable
from recsys.kernels.rules.python_state import reachable_state
from recsys.kernels.rules.stand_in import record
from recsys.optim.lazy import RATES, STEPS, Lazy
from recsys.optim.rule import Rule

_OTHER_STEPS = (2, 3, 10, 1000, 10**6)
_OTHER_FACTORS = (0.0, 1e-6, 0.1)

_traced: dict[tuple[Any, ...], Program | str] = {}
_idling: dict[tuple[Any, ...], tuple[tuple[str, ...], bool]] = {}


def identity(rule: Rule) -> tuple[type, str]:
    """Equal for traceable rules that do the same. It can be hashed even if a setting is a list."""
    return type(rule), repr(vars(rule))


def trace(rule: Rule, width: int) -> Program | str:
    """The rule's program, or why no program would be faithful to it."""
    key = *identity(rule), width
    if key not in _traced:
        try:
            with torch.random.fork_rng([]), torch.device("cpu"):
                _traced[key] = _checked_program(rule, width)
        except Untraceable as reason:
            _traced[key] = f"{rule.name} {reason}"
        except Exception as error:  # The user's code. A real fault shows again at the first step.
            _traced[key] = f"{rule.name} fails when it is recorded ({error!r})"
    return _traced[key]


def with_idle_rows(rule: Rule, average: float | None = None) -> Rule:
    """The rule as a table runs it: wrapped in `Lazy` if steps change rows that they don't touch."""
    reads: tuple[str, ...] = ()
    moves_weights = False
    if type(rule).idle is not Rule.idle and rule.reach == "touched":
        if (key := identity(rule)) not in _idling:
            try:
                with torch.random.fork_rng([]), torch.device("cpu"):
                    _idling[key] = _checked_idle(rule)
            except Untraceable as reason:
                problem = f"its idle() {reason}. Mend that, or set reach=all, which needs none."
                raise SettingError("optimizer", rule.name, problem) from None
        reads, moves_weights = _idling[key]
    if not (reads or average):
        return rule
    facts: Any = {"reads": reads, "moves_weights": moves_weights, "average": average}
    return Lazy(rule.lr, reach=rule.reach, rule=rule, **facts)


def _checked_idle(rule: Rule) -> tuple[tuple[str, ...], bool]:
    """The clocks that `idle` reads, and whether it changes the weights."""
    if name := reachable_state(rule, "idle", constants=("states",)):
        raise Untraceable(f"may keep Python state (it uses {name})")
    lazy = Lazy(rule=rule, reads=(STEPS, RATES), moves_weights=False, average=None)
    reader, width = lazy.reader(4, training=True), 4
    arrays = {
        name: torch.rand(5, 1 if narrow else width) * (name not in lazy.clocks)
        for name, narrow in zip(reader.names, reader.program.per_row, strict=True)
    }
    for name in ("weight", *rule.states):
        if not torch.allclose(reader.result(name, arrays, width), arrays[name]):
            raise Untraceable("changes a row that has been idle for 0 steps")
    needed = [reader.names[k] for k in reader.program.needed if k < len(reader.names)]
    return tuple(it for it in lazy.clocks if it in needed), 0 in reader.program.written


def leaves_weights(rule: Rule, width: int) -> bool:
    """Whether the trace shows that `update` never changes `w`, as with `w = w - lr * g`."""
    program = trace(rule, width)
    return isinstance(program, Program) and 0 not in program.written


def recording(rule: Rule, width: int, lr: Any, step: Any) -> tuple[Program, list[float]]:
    """Trace a rule's `update` into a program, and the numbers that it was traced with."""
    return record(rule.update, rule.states, width, lr, step)


def _checked_program(original: Rule, width: int) -> Program:
    own = original.rule if isinstance(original, Lazy) else original
    if name := reachable_state(own, "update", constants=("states",)):
        raise Untraceable(f"may keep Python state (it uses {name})")
    rule, lr = copy.deepcopy(original), original.lr or 1.0
    before, generator = identity(rule), torch.get_rng_state()
    program, constants = recording(rule, width, lr, 1)
    again = recording(rule, width, lr, 1)
    by_step = [_probe(rule, width, lr, step) for step in (_Step(1), *_OTHER_STEPS)]
    by_rate = [_probe(rule, width, lr * factor, 1) for factor in _OTHER_FACTORS]
    # After the probes, since some state changes only with the step or the rate.
    if (
        identity(rule) != before
        or not torch.equal(torch.get_rng_state(), generator)
        or repr(again) != repr((program, constants))
    ):
        raise Untraceable("keeps Python state, or draws random numbers")
    if by_step[0] is _BranchesOnStep or any(each not in (program, None) for each in by_step[1:]):
        raise Untraceable("branches on the step")
    # A step that changes nothing needs no kernel.
    if any(each not in (program, None) and each.written for each in by_rate):
        raise Untraceable("branches on the learning rate")
    _compare(rule, width, lr)
    return program


def _probe(rule: Rule, width: int, lr: float, step: Any) -> Any:
    """None if the rule fails on values that its run may never reach."""
    try:
        return recording(rule, width, lr, step)[0]
    except _BranchesOnStep:
        return _BranchesOnStep
    except (ArithmeticError, LookupError, ValueError, RuntimeError, Untraceable):
        return None


def _compare(rule: Rule, width: int, lr: float) -> None:
    """A stand-in is no tensor, so check that the rule treats the two alike."""
    generator = torch.Generator().manual_seed(0)
    w, *gradients = torch.randn(4, 5, width, generator=generator, dtype=torch.float32)
    state = {n: w.new_zeros(5, 1 if kind == "row" else width) for n, kind in rule.states.items()}
    for step, g in enumerate(gradients, 1):
        program, constants = recording(rule, width, lr, step)
        ours = [x.clone() for x in program.run([w, *state.values()], g, constants)]
        rule.update(w, g, state, lr, step)
        state = {name: state[name].reshape(5, -1).float() for name in rule.states}
        for mine, theirs in zip(ours, [w, *state.values()], strict=True):
            scale = float(theirs.nan_to_num(0, 0, 0).abs().max())
            if not torch.allclose(mine, theirs, rtol=1e-4, atol=1e-5 * scale, equal_nan=True):
                raise Untraceable("gives other results on tensors than when it is recorded")


class _BranchesOnStep(Exception):
    pass


def _carrying(operation: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    def plain(x: Any) -> Any:
        return x.number if isinstance(x, _Step) else x

    def result(x: Any, y: Any) -> Any:
        value = operation(plain(x), plain(y))
        return _Step(value) if isinstance(value, int | float) else value

    return result, lambda y, x: result(x, y)


class _Step:
    """The step or a number computed from it, which objects to being decided on."""

    def __init__(self, number: float) -> None:
        self.number = number

    __add__, __radd__ = _carrying(operator.add)
    __sub__, __rsub__ = _carrying(operator.sub)
    __mul__, __rmul__ = _carrying(operator.mul)
    __truediv__, __rtruediv__ = _carrying(operator.truediv)
    __floordiv__, __rfloordiv__ = _carrying(operator.floordiv)
    __mod__, __rmod__ = _carrying(operator.mod)
    __pow__, __rpow__ = _carrying(operator.pow)
    __and__, __rand__ = _carrying(operator.and_)

    def __neg__(self) -> Any:
        return self * -1

    def __float__(self) -> float:
        return float(self.number)

    def __int__(self) -> int:
        return int(self.number)

    def _decide(self, other: Any = 0) -> Any:
        if not isinstance(other, int | float | _Step):
            return NotImplemented
        raise _BranchesOnStep

    __bool__ = __index__ = __hash__ = _decide
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _decide
