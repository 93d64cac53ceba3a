"""Values that note on a tape what is computed from them."""

import math
from typing import Any, Literal

from recsys.kernels.rules.program import Node, Untraceable

Form = Literal["full", "row", "flat"]
"""The shape that a value has in the rule: [rows, width], [rows, 1] or [rows]."""

MIXES_ROWS = "mixes rows"
BRANCHES_ON_DATA = "branches on data, or takes values out of its tensors"


class Tape:
    """Each Python number gets a slot of its own, so that the nodes don't depend on its value."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.nodes: list[Node] = []
        self.constants: list[float] = []

    def note(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def constant(self, number: Any) -> int:
        self.constants.append(as_number(number))
        return self.note(("constant", len(self.constants) - 1))


def as_number(number: Any) -> float:
    """A Python number or a scalar as a float. Any other tensor can't be traced."""
    if getattr(number, "ndim", 0):
        raise Untraceable("uses a tensor that is neither the weights, the gradient nor a state")
    return float(number)


class Value:
    """Views of one tensor share their `cell`, which holds the node of its present contents."""

    __slots__ = ("cell", "form", "is_truth", "tape")

    def __init__(self, tape: Tape, cell: list[int], form: Form, is_truth: bool = False) -> None:
        self.tape, self.cell, self.form, self.is_truth = tape, cell, form, is_truth

    def holding(self, node: int, form: Form | None = None, is_truth: bool = False) -> Any:
        """A new tensor."""
        return type(self)(self.tape, [node], form or self.form, is_truth)

    def viewed(self, form: Form) -> Any:
        return type(self)(self.tape, self.cell, form, self.is_truth)

    def assign(self, other: Any) -> Any:
        """Change the contents, for all views."""
        if not isinstance(other, Value):
            other = self.holding(self.tape.constant(other))
        if other.form != self.form and (self.form, other.form) != ("full", "row"):
            raise Untraceable("writes a result into a tensor of another shape")
        self.cell[0] = other.cell[0]
        return self

    def __bool__(self) -> bool:
        raise Untraceable(BRANCHES_ON_DATA)

    def __float__(self) -> float:
        raise Untraceable(BRANCHES_ON_DATA)


def apply(name: str, *operands: Any, is_truth: bool = False) -> Any:
    """A primitive on each element, broadcast as by torch. At least one operand is a `Value`."""
    first = next(x for x in operands if isinstance(x, Value))
    tape, form, node = first.tape, first.form, [name]
    for x in operands:
        if isinstance(x, Value):
            if x.form != form:
                if "flat" in (x.form, form):
                    raise Untraceable(MIXES_ROWS)
                form = "full"
            node.append(x.cell[0])  # type: ignore[arg-type]
        else:
            node.append(tape.constant(x))  # type: ignore[arg-type]
    return first.holding(tape.note(tuple(node)), form, is_truth)


def divide(x: Any, y: Any) -> Any:
    """Where one divisor serves a whole row, and can't be denormal, its inverse is the faster."""
    if not isinstance(y, Value):
        number = as_number(y)
        return apply("mul", x, 1 / number if number else math.copysign(math.inf, number))
    if isinstance(x, Value) and (x.form, y.form) == ("full", "row"):
        nodes = y.tape.nodes
        node = nodes[y.cell[0]]
        if node[0] == "add" and nodes[node[2]][0] == "constant":
            node = nodes[node[1]]
        if node[0] == "sqrt":
            return apply("mul", x, apply("div", 1, y))
    return apply("div", x, y)
