"""A program as a C function that updates a list of rows.

The function sweeps a row once for each level of reductions, and once more to write. What a later
sweep needs again waits in spare rows. An array that no later sweep reads is
written as soon as its result is known.

What is one number a row is computed between the sweeps, for a group of rows in one vector: a
square root, a division or an exponential would otherwise hold each row up.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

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
GROUP = 16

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
    function = simd.compiled(_defined(writer.name, writer.source()), SIGNATURE)
    return RowKernel(function.address, len(writer.spares) * GROUP)


def reads_by_block(program: Program) -> bool:
    """Whether `block_reader` can take it: no column of its weights depends on another."""
    return all(program.nodes[i][0] not in REDUCTIONS for i in program.behind(program.results[:1]))


class BlockReader(NamedTuple):
    """Inline functions that give rows' weights as a program leaves them."""

    prepare: Any
    """`(room, arrays, constants, ids, first, last)`: what is one number a row, for the `GROUP`
    of ids from place `first` on. `last` is the last place that there is."""
    read: Any
    """`(like, room, j, arrays, constants, at, next_at)`: a block of the group's row `j`. `at`
    counts values in a full-width array, and the next of all but the weights are prefetched."""
    room: int
    """Bytes."""


def block_reader(program: Program, sizes: tuple[int, ...]) -> BlockReader:
    """`sizes` are the bytes in each array's values."""
    nodes, name = program.behind(program.results[:1]), "".join(map(str, sizes))
    shared, gathering, block = _same_for_all_rows(program, nodes), [], []
    start = [f"x{index} = {_operation(program, index)}" for index in shared]
    narrow = [index for index in nodes if not (program.wide[index] or index in shared)]
    for index in nodes:
        if program.nodes[index][0] == "array":
            first, size = f"int64s(arrays)[{index}]", sizes[index]
            loading = "load" if size == 4 else "load_bf16"
        if program.nodes[index][0] == "array" and program.wide[index]:
            block += [f"prefetch_vector(like, {first} + {size} * next_at)"] * (index > 0)
            block.append(f"x{index} = {loading}(like, {first} + {size} * at)")
        elif program.nodes[index][0] == "array":
            gathering.append(f"prefetch({first} + {size} * ahead)")
            value = f"total({loading}(zeros(1), {first} + {size} * row))"
            gathering.append(f"{_slot(index)} = {value}")
        elif program.wide[index]:
            block.append(f"x{index} = {_operation(program, index)}")
    rows = f"row, ahead = ids[min(first + j, last)], ids[min(first + j + {4 * GROUP}, last)]"
    prepare = [f"for j in range({GROUP}):", *_indented([rows, *gathering])]
    prepare += [*start, *_in_lanes(program, narrow, shared)]
    read = [*start, *(f"x{index} = {_slot(index)}" for index in narrow), *block]
    read.append(f"return spread(like, x{program.results[0]})")

    def defined(verb: str, arguments: str, body: list[str]) -> Any:
        own = f"{verb}_{program.digest}_{name}"
        return simd.inline(_defined(own, "\n".join([f"def {own}({arguments}):", *_indented(body)])))

    return BlockReader(
        defined("prepare", "room, arrays, constants, ids, first, last", prepare),
        defined("read", "like, room, j, arrays, constants, at, next_at", read),
        4 * GROUP * len(program.nodes),
    )


def _slot(index: int) -> str:
    """Where a node's number for the group's row `j` is kept."""
    return f"floats(room)[{GROUP * index} + j]"


def _in_lanes(program: Program, nodes: list[int], shared: list[int]) -> list[str]:
    """Fill these nodes' slots. Those of arrays, of reductions and of other operands are filled."""
    computed = [it for it in nodes if program.nodes[it][0] not in (*LEAVES, *REDUCTIONS)]
    given = {it for index in computed for it in program.operands(index)} - {*computed, *shared}
    lines = [f"v{it} = load(zeros({GROUP}), room + {4 * GROUP * it})" for it in sorted(given)]
    for index in computed:
        name, *operands = program.nodes[index]
        arguments = ", ".join(f"{'x' if it in shared else 'v'}{it}" for it in operands)
        lines += [f"v{index} = {name}({arguments})", f"store(room + {4 * GROUP * index}, v{index})"]
    return lines


def _same_for_all_rows(program: Program, nodes: list[int]) -> list[int]:
    found: list[int] = []
    for index in nodes:
        of_a_row = program.nodes[index][0] in ("array", "gradient", *REDUCTIONS)
        if not of_a_row and all(it in found for it in program.operands(index)):
            found.append(index)
    return found


def _defined(name: str, source: str) -> Any:
    names: dict[str, Any] = {"__name__": __name__, **lanes.PRIMITIVES}
    names |= {it: getattr(lanes, it) for it in ("first_lanes", "spread", "largest")}
    names |= {it: getattr(memory, it) for it in ("floats", "int64s", "load", "load_bf16", "store")}
    names |= {it: getattr(memory, it) for it in ("prefetch", "prefetch_row", "prefetch_vector")}
    names["stack_bytes"] = memory.stack_bytes
    names |= {"total": simd.total, "zeros": simd.zeros}
    names |= {"zero": np.float32(0), "lowest": np.float32("-inf")}
    # Under this file's name, which Numba needs for its cache. The digest tells the entries apart.
    exec(compile(source, __file__, "exec"), names)
    return names[name]


def _operation(program: Program, index: int) -> str:
    name, *operands = program.nodes[index]
    if name == "constant":
        return f"floats(constants)[{operands[0]}]"
    return f"{name}({', '.join(f'x{i}' for i in operands)})"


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
        start.append(f"room = stack_bytes({4 * GROUP * len(program.nodes)})")
        shared = _same_for_all_rows(program, program.needed)
        start += [f"x{index} = {_operation(program, index)}" for index in shared]
        narrow = [it for it in program.needed if not (program.wide[it] or it in shared)]
        places = ["row, gradient = int64s(rows)[i + j] >> 32, gradients + (i + j) * padded"]
        soon = [f"ahead = int64s(rows)[i + j + {ahead}] >> 32"]
        for k, per_row in enumerate(program.per_row):
            if k in program.needed or k in program.written:
                start.append(f"first{k} = int64s(arrays)[{k}]")
                places.append(f"a{k} = first{k} + row * {4 if per_row else 'padded'}")
                one, whole = (
                    f"prefetch(first{k} + 4 * ahead)",
                    f"prefetch_row(first{k}, padded, ahead)",
                )
                soon.append(one if per_row else whole)

        def for_each_row(body: list[str]) -> list[str]:
            return [f"for j in range(min({GROUP}, count - i)):", *_indented([*places, *body])]

        arrays = [it for it in narrow if program.nodes[it][0] == "array"]
        lines = for_each_row([f"{_slot(k)} = floats(a{k})[0]" for k in arrays])
        for sweep in range(self.last + 1):
            lines += _in_lanes(program, [it for it in narrow if self.stage[it] == sweep], shared)
            body = [f"x{it} = {_slot(it)}" for it in narrow if self.stage[it] <= sweep]
            if sweep < self.last:
                body += self._reducing_sweep(sweep)
            else:
                body += [*soon, *self._last_sweep()]
                written = (k for k in program.written if program.per_row[k])
                body += [f"floats(a{k})[0] = x{program.results[k]}" for k in written]
            lines += for_each_row(body)
        # Lanes past a short group's end are computed too, and stray denormals would slow them.
        start += [f"store(room + {4 * GROUP * it}, zeros({GROUP}))" for it in narrow]
        head = f"def {self.name}(arrays, rows, count, gradients, spares, width, constants):"
        loop = [f"for i in range(0, count, {GROUP}):", *_indented(lines)]
        return "\n".join([head, *_indented([*start, *loop]), ""])

    def _expression(self, index: int) -> str:
        """Of a wide node."""
        name = self.program.nodes[index][0]
        if name in LEAVES:
            return f"load(like, {'gradient' if name == 'gradient' else f'a{index}'} + at)"
        return _operation(self.program, index)

    def _body(self, sweep: int) -> list[str]:
        lines = []
        for index in self.sweeps[sweep]:
            spare = f"spares + ({self.spares.get(index)} * {GROUP} + j) * padded + at"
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
        starts, ends = [], []
        whole, rest = self._body(sweep), ["at = whole", *self._body(sweep)]
        for index in self._reduced_by(sweep):
            name, operand = self.program.nodes[index]
            neutral, join, finish = _REDUCTIONS[name]
            inside = f"where(first_lanes(like, width % {self.lanes}), x{operand}, {neutral})"
            starts.append(f"r{index} = spread(like, {neutral})")
            whole.append(f"r{index} = {join}(r{index}, x{operand})")
            rest.append(f"r{index} = {join}(r{index}, {inside})")
            ends.append(f"{_slot(index)} = {finish}(r{index})")
        tail = ["if whole < padded:", *_indented(rest)]
        return [*starts, *_loop("whole", whole, self.lanes), *tail, *ends]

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
