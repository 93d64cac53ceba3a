"""The update of one row as a list of primitive operations, for any width and any settings."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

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
        results = self.values(self.results, dict(enumerate([*arrays, g])), constants, g.shape[1])
        return [result.expand_as(array) for result, array in zip(results, arrays, strict=True)]

    def values(
        self,
        wanted: Sequence[int],
        given: Mapping[int, Tensor],
        constants: Sequence[float],
        width: int,
    ) -> list[Tensor]:
        """Compute the `wanted` nodes from the leaves that they need."""
        values, like = dict(given), next(iter(given.values()))
        for index in self.behind(wanted):
            name, *operands = self.nodes[index]
            if name == "constant":
                values[index] = like.new_full((), 0).add_(constants[operands[0]])
            elif name in REDUCTIONS:
                values[index] = _MEANING[name](values[operands[0]].expand(len(like), width))
            elif name not in LEAVES:
                values[index] = _MEANING[name](*(values[i] for i in operands)).float()
        return [values[index] for index in wanted]


class Bound(NamedTuple):
    """A program that takes no gradient, with the names of its arrays and its numbers."""

    names: tuple[str, ...]
    program: Program
    constants: list[float]

    def inputs(self, name: str) -> list[str]:
        """The arrays from which this one is computed."""
        behind = self.program.behind([self.program.results[self.names.index(name)]])
        return [self.names[k] for k in behind if k < len(self.names)] or [name]

    def result(self, name: str, arrays: Mapping[str, Tensor], width: int) -> Tensor:
        """This array afterwards, from its `inputs` as float32 [rows, width] or [rows, 1]."""
        k, like = self.names.index(name), next(iter(arrays.values()))
        values = {self.names.index(it): array for it, array in arrays.items()}
        result = self.program.values([self.program.results[k]], values, self.constants, width)[0]
        return result.expand(len(like), 1 if self.program.per_row[k] else width).contiguous()

    def to_json(self) -> str:
        program = self.program
        fields = program.per_row, program.nodes, program.results
        return json.dumps([self.names, fields, self.constants])

    @classmethod
    def from_json(cls, text: bytes) -> "Bound":
        names, (per_row, nodes, results), constants = json.loads(text)
        program = Program(tuple(per_row), tuple(map(tuple, nodes)), tuple(results))
        return cls(tuple(names), program, constants)
