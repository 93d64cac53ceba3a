"""A program as a C function that updates a list of rows.

The function sweeps a row once for each level of reductions, and once more to write. What a later
sweep needs again waits in spare rows. An array that no later sweep reads is
written as soon as its result is known.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from recsys.kernels import memory, simd
from recsys.kernels.rules import lanes
from recsys.kernels.rules.program import LEAVES, REDUCTIONS, Program

SIGNATURE = memory.of_int64s(7)
"""`(arrays, rows, count, gradients, spares, width, constants)`.

`arrays` is the address of the addresses of float32 arrays. `rows` lists row numbers in the high
halves of int64s, and goes on for 2 * ROWS_AHEAD more, which are prefetched. All rows are padded
to whole vectors, those of `gradients` and `spares` too.
"""
ROWS_AHEAD = 32

_REDUCTIONS = {"sum": ("zero", "add", "total"), "amax": ("lowest", "maximum", "largest")}
"""The value that changes nothing, how two vectors are joined, and how the lanes are."""


@dataclass(frozen=True)
class RowKernel:
    """A rule's compiled update of rows, by its address."""

    address: int
    spares: int


@functools.cache
def row_kernel(program: Program, vector: int = simd.LANES, only_width: int = 0) -> RowKernel:
    """Compiled once, and cached on disk. Without `only_width`, it takes rows of any width."""
    writer = _Writer(program, vector, only_width)
    names: dict[str, Any] = {"__name__": __name__, **lanes.PRIMITIVES}
    names |= {name: getattr(lanes, name) for name in ("first_lanes", "spread", "largest")}
    for name in ("floats", "int64s", "load", "store", "prefetch", "prefetch_row"):
        names[name] = getattr(memory, name)
    names |= {
        "total": simd.total,
        "zeros": simd.zeros,
        "zero": np.float32(0),
        "lowest": np.float32("-inf"),
    }
    # Under this file's name, which Numba needs for its cache. The digest tells the entries apart.
    exec(compile(writer.source(), __file__, "exec"), names)
    function = simd.compiled(names[writer.name], SIGNATURE)
    return RowKernel(function.address, len(writer.spares))


class _Writer:
    def __init__(self, program: Program, lanes: int, only_width: int) -> None:
        self.program, self.lanes, self.only_width = program, lanes, only_width
        self.name = f"rows_{program.digest}_{lanes}_{only_width}"
        self.stage: dict[int, int] = {}
        """For each node: how many sweeps must come before it."""
        for index in program.needed:
            latest = max((self.stage[i] for i in program.operands(index)), default=0)
            self.stage[index] = latest + (program.nodes[index][0] in REDUCTIONS)
        self.reductions = [i for i in program.needed if program.nodes[i][0] in REDUCTIONS]
        self.last = max(self.stage.values())
        self.written_in = {k: self.last for k in program.written if not program.per_row[k]}
        self._plan_all()
        for k in self.written_in:
            made = self.made_in.get(program.results[k], self.last)
            if not any(k in later for later in self.sweeps[made + 1 :]):
                self.written_in[k] = made
        self._plan_all()

    def _plan_all(self) -> None:
        self.made_in: dict[int, int] = {}
        self.spares: dict[int, int] = {}
        self.sweeps = [self._plan(sweep) for sweep in range(self.last + 1)]

    def _plan(self, sweep: int) -> list[int]:
        """The wide nodes that this sweep computes or reads."""
        program = self.program
        wanted = [program.nodes[i][1] for i in self._reduced_by(sweep)]
        wanted += [program.results[k] for k in self._written_by(sweep)]
        behind = program.behind(wanted, lambda i: i in self.made_in or not program.wide[i])
        used = [index for index in behind if program.wide[index]]
        for index in used:
            if index in self.made_in:
                self.spares.setdefault(index, len(self.spares))
            elif program.nodes[index][0] not in LEAVES:
                self.made_in[index] = sweep
        return used

    def _reduced_by(self, sweep: int) -> list[int]:
        return [index for index in self.reductions if self.stage[index] == sweep + 1]

    def _written_by(self, sweep: int) -> list[int]:
        return [k for k, when in self.written_in.items() if when == sweep]

    def source(self) -> str:
        program = self.program
        ahead = ROWS_AHEAD * (2 if 0 < self.only_width <= 32 else 1)  # Narrow rows pass sooner.
        start = [
            f"width = {self.only_width or 'width'}",
            f"whole = width // {self.lanes} * {4 * self.lanes}",
            f"padded = (width + {self.lanes - 1}) // {self.lanes} * {4 * self.lanes}",
            f"like = zeros({self.lanes})",
        ]
        lines = [
            "row, gradient = int64s(rows)[i] >> 32, gradients + i * padded",
            f"ahead = int64s(rows)[i + {ahead}] >> 32",
        ]
        for k, per_row in enumerate(program.per_row):
            if k in program.needed or k in program.written:
                start.append(f"first{k} = int64s(arrays)[{k}]")
                lines.append(f"a{k} = first{k} + row * {4 if per_row else 'padded'}")
                lines.append(
                    f"prefetch(first{k} + 4 * ahead)"
                    if per_row
                    else f"prefetch_row(first{k}, padded, ahead)"
                )
        same_for_all = self._same_for_all_rows()
        for sweep in range(self.last + 1):
            for index in program.needed:
                if self.stage[index] == sweep and not program.wide[index]:
                    place = start if index in same_for_all else lines
                    place.append(f"x{index} = {self._expression(index)}")
            lines += self._last_sweep() if sweep == self.last else self._reducing_sweep(sweep)
        narrow = [k for k in program.written if program.per_row[k]]
        lines += [f"floats(a{k})[0] = x{program.results[k]}" for k in narrow]
        head = f"def {self.name}(arrays, rows, count, gradients, spares, width, constants):"
        return "\n".join(
            [head, *_indented([*start, "for i in range(count):", *_indented(lines)]), ""]
        )

    def _same_for_all_rows(self) -> set[int]:
        found: set[int] = set()
        for index in self.program.needed:
            of_a_row = self.program.nodes[index][0] in ("array", "gradient", *REDUCTIONS)
            if not of_a_row and found.issuperset(self.program.operands(index)):
                found.add(index)
        return found

    def _expression(self, index: int) -> str:
        name, *operands = self.program.nodes[index]
        if name == "constant":
            return f"floats(constants)[{operands[0]}]"
        if name == "gradient":
            return "load(like, gradient + at)"
        if name == "array":
            wide = self.program.wide[index]
            return f"load(like, a{index} + at)" if wide else f"floats(a{index})[0]"
        if name in REDUCTIONS:
            return f"{_REDUCTIONS[name][2]}(r{index})"
        return f"{name}({', '.join(f'x{i}' for i in operands)})"

    def _body(self, sweep: int) -> list[str]:
        lines = []
        for index in self.sweeps[sweep]:
            spare = f"spares + {self.spares.get(index)} * padded + at"
            if self.made_in.get(index, sweep) < sweep:
                lines.append(f"x{index} = load(like, {spare})")
                continue
            lines.append(f"x{index} = {self._expression(index)}")
            if index in self.spares:
                lines.append(f"store({spare}, x{index})")
        for k in self._written_by(sweep):
            lines.append(f"store(a{k} + at, spread(like, x{self.program.results[k]}))")
        return lines

    def _reducing_sweep(self, sweep: int) -> list[str]:
        starts, whole, rest = [], self._body(sweep), ["at = whole", *self._body(sweep)]
        for index in self._reduced_by(sweep):
            name, operand = self.program.nodes[index]
            neutral, join, _ = _REDUCTIONS[name]
            inside = f"where(first_lanes(like, width % {self.lanes}), x{operand}, {neutral})"
            starts.append(f"r{index} = spread(like, {neutral})")
            whole.append(f"r{index} = {join}(r{index}, x{operand})")
            rest.append(f"r{index} = {join}(r{index}, {inside})")
        return [*starts, *_loop("whole", whole, self.lanes), "if whole < padded:", *_indented(rest)]

    def _last_sweep(self) -> list[str]:
        return (
            _loop("padded", self._body(self.last), self.lanes)
            if self._written_by(self.last)
            else []
        )


def _loop(end: str, body: list[str], lanes: int) -> list[str]:
    return ["at = 0", f"while at < {end}:", *_indented([*body, f"at += {4 * lanes}"])]


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
