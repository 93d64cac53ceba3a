"""The update of one row as a list of primitive operations, for any width and any settings."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

Node = tuple[Any, ...]
"""An operation's name and the indices of its operands; or ("array", k), ("gradient",) or
("constant", slot). Every value is float32, and a truth is 1 or 0."""

LEAVES = ("array", "gradient", "constant")
REDUCTIONS = ("sum", "amax")

_MEANING: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "maximum", "minimum")},
    **{name: getattr(torch, name) for name in ("neg", "abs", "sqrt", "exp", "log", "floor")},
    **{name: getattr(torch, name) for name in ("lt", "le", "eq", "ne")},
    "where": lambda truth, a, b: torch.where(truth != 0, a, b),
    "sum": lambda x: x.sum(1, keepdim=True),
    "amax": lambda x: x.amax(1, keepdim=True),
}


class Untraceable(BaseException):
    """Its text completes a sentence about the rule, such as "branches on data".

    It is no `Exception`, since a rule that caught it would be recorded on the handler's path.
    """


@dataclass(frozen=True)
class Program:
    """Array 0 is the weights, and the states follow. Node `k` is array `k` before the update."""

    per_row: tuple[bool, ...]
    """For each array: whether it has one value a row."""
    nodes: tuple[Node, ...]
    results: tuple[int, ...]
    """For each array: the node that it holds afterwards."""

    @cached_property
    def written(self) -> list[int]:
        """The arrays that change."""
        return [k for k, result in enumerate(self.results) if result != k]

    @cached_property
    def wide(self) -> list[bool]:
        """For each node: whether it differs from column to column."""
        wide: list[bool] = []
        for index, (name, *_) in enumerate(self.nodes):
            if name in LEAVES:
                wide.append(not self.per_row[index] if name == "array" else name == "gradient")
            else:
                wide.append(name not in REDUCTIONS and any(wide[i] for i in self.operands(index)))
        return wide

    @cached_property
    def needed(self) -> list[int]:
        """The nodes on which the changed arrays depend, in order."""
        return self.behind(self.results[k] for k in self.written)

    @cached_property
    def digest(self) -> str:
        return hashlib.blake2b(repr(self).encode(), digest_size=8).hexdigest()

    def operands(self, index: int) -> tuple[int, ...]:
        return () if self.nodes[index][0] in LEAVES else self.nodes[index][1:]

    def behind(
        self, wanted: Iterable[int], is_known: Callable[[int], bool] = lambda _: False
    ) -> list[int]:
        """`wanted` and all that they are computed from, in order, down to the known nodes."""
        found = set(wanted)
        for index in reversed(range(len(self.nodes))):
            if index in found and not is_known(index):
                found.update(self.operands(index))
        return sorted(found)

    def run(self, arrays: Sequence[Tensor], g: Tensor, constants: Sequence[float]) -> list[Tensor]:
        """The arrays afterwards, by tensor operations. This defines what the kernels compute."""
        values = [*arrays, g]
        for name, *operands in self.nodes[len(values) :]:
            if name == "constant":
                values.append(g.new_tensor(constants[operands[0]]))
                continue
            given = [values[i].expand_as(g) if name in REDUCTIONS else values[i] for i in operands]
            values.append(_MEANING[name](*given).float())
        return [values[i].expand_as(a) for i, a in zip(self.results, arrays, strict=True)]
