"""A program as a C function that updates one row.

The function sweeps the row once for each level of reductions, and once more to write. What a later
sweep needs again waits in spare rows behind the gradient. An array that no later sweep reads is
written as soon as its result is known.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import types

from recsys.kernels import memory, simd
from recsys.kernels.rules import lanes
from recsys.kernels.rules.program import LEAVES, REDUCTIONS, Program

SIGNATURE = types.void(*[types.int64] * 6)
"""`(arrays, row, ahead, gradient, width, constants)`.

`arrays` is the address of the addresses of float32 arrays, whose row `ahead` is prefetched. Rows
must be whole vectors wide, unless `row` is 0 and they have room for that. `gradient` is the address
of `1 + spares` such rows.
"""

_STEP = 4 * simd.LANES
_REDUCTIONS = {"sum": ("zero", "add", "total"), "amax": ("lowest", "maximum", "largest")}
"""The value that changes nothing, how two vectors are joined, and how the lanes are."""


@dataclass(frozen=True)
class RowKernel:
    address: int
    spares: int


@functools.cache
def row_kernel(program: Program) -> RowKernel:
    """Compiled once for each program, and cached on disk beside our other kernels."""
    writer = _Writer(program)
    names: dict[str, Any] = {"__name__": __name__, **lanes.PRIMITIVES}
    names |= {name: getattr(lanes, name) for name in ("first_lanes", "spread", "largest")}
    for name in ("floats", "int64s", "load", "store", "prefetch", "prefetch_row"):
        names[name] = getattr(memory, name)
    names |= {"total": simd.total, "zero": np.float32(0), "lowest": np.float32("-inf")}
    # Under this file's name, which Numba needs for its cache. The digest tells the entries apart.
    exec(compile(writer.source(), __file__, "exec"), names)
    function = simd.compiled(names[f"row_{program.digest}"], SIGNATURE)
    return RowKernel(function.address, len(writer.spares))


class _Writer:
    def __init__(self, program: Program) -> None:
        self.program = program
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
                self.spares.setdefault(index, 1 + len(self.spares))
            elif program.nodes[index][0] not in LEAVES:
                self.made_in[index] = sweep
        return used

    def _reduced_by(self, sweep: int) -> list[int]:
        return [index for index in self.reductions if self.stage[index] == sweep + 1]

    def _written_by(self, sweep: int) -> list[int]:
        return [k for k, when in self.written_in.items() if when == sweep]

    def source(self) -> str:
        program = self.program
        lines = [
            f"whole = width // {simd.LANES} * {_STEP}",
            f"padded = (width + {simd.LANES - 1}) // {simd.LANES} * {_STEP}",
            "like = spread(zero)",
        ]
        for k, per_row in enumerate(program.per_row):
            if k in program.needed or k in program.written:
                first, pitch = f"int64s(arrays)[{k}]", "4" if per_row else "4 * width"
                lines.append(f"a{k} = {first} + row * {pitch}")
                lines.append(
                    f"prefetch({first} + 4 * ahead)"
                    if per_row
                    else f"prefetch_row({first}, {pitch}, ahead)"
                )
        for sweep in range(self.last + 1):
            for index in program.needed:
                if self.stage[index] == sweep and not program.wide[index]:
                    lines.append(f"x{index} = {self._expression(index)}")
            lines += self._last_sweep() if sweep == self.last else self._reducing_sweep(sweep)
        narrow = [k for k in program.written if program.per_row[k]]
        lines += [f"floats(a{k})[0] = x{program.results[k]}" for k in narrow]
        head = f"def row_{program.digest}(arrays, row, ahead, gradient, width, constants):"
        return "\n".join([head, *_indented(lines), ""])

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
            spare = f"gradient + {self.spares.get(index)} * padded + at"
            if self.made_in.get(index, sweep) < sweep:
                lines.append(f"x{index} = load(like, {spare})")
                continue
            lines.append(f"x{index} = {self._expression(index)}")
            if index in self.spares:
                lines.append(f"store({spare}, x{index})")
        for k in self._written_by(sweep):
            lines.append(f"store(a{k} + at, spread(x{self.program.results[k]}))")
        return lines

    def _reducing_sweep(self, sweep: int) -> list[str]:
        starts, whole, rest = [], self._body(sweep), ["at = whole", *self._body(sweep)]
        for index in self._reduced_by(sweep):
            name, operand = self.program.nodes[index]
            neutral, join, _ = _REDUCTIONS[name]
            inside = f"where(first_lanes(width % {simd.LANES}), x{operand}, {neutral})"
            starts.append(f"r{index} = spread({neutral})")
            whole.append(f"r{index} = {join}(r{index}, x{operand})")
            rest.append(f"r{index} = {join}(r{index}, {inside})")
        return [*starts, *_loop("whole", whole), "if whole < padded:", *_indented(rest)]

    def _last_sweep(self) -> list[str]:
        return _loop("padded", self._body(self.last)) if self._written_by(self.last) else []


def _loop(end: str, body: list[str]) -> list[str]:
    return ["at = 0", f"while at < {end}:", *_indented([*body, f"at += {_STEP}"])]


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
