"""A program as a Triton function that updates a tile of rows in registers."""

import functools
import linecache
from typing import Any

import triton
import triton.language as tl

from recsys.kernels.rules.program import Program

_EXPRESSIONS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    # Triton's plain division and root are approximate, and would part a GPU's run from a CPU's.
    "div": "tl.div_rn({0}, {1})",
    "sqrt": "tl.sqrt_rn({0})",
    "maximum": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "neg": "{0} * -1.0",
    # In float32 it is `ex2.approx` of a rounded product, whose error grows with the exponent.
    "exp": "tl.exp({0}.to(tl.float64)).to(tl.float32)",
    **{name: f"tl.{name}({{0}})" for name in ("abs", "log", "floor")},
    "lt": "({0} < {1}).to(tl.float32)",
    "le": "({0} <= {1}).to(tl.float32)",
    "eq": "({0} == {1}).to(tl.float32)",
    "ne": "({0} != {1}).to(tl.float32)",
    "where": "tl.where({0} != 0, {1}, {2})",
    "sum": "tl.sum(tl.where(inside, {0}, 0.0), 1, keep_dims=True)",
    # `tl.max` passes over a NaN, which the sum brings back.
    "amax": "tl.max(tl.where(inside, {0}, float('-inf')), 1, keep_dims=True)"
    " + tl.sum(tl.where(inside & ({0} != {0}), {0}, 0.0), 1, keep_dims=True)",
}


@functools.cache
def tile_function(program: Program) -> Any:
    """`(arrays, gradient, constants, inside)`, which returns the arrays afterwards.

    Values are [rows, padded width] or [rows, 1]. `constants` points at each row's, and `inside`
    marks the columns that aren't padding. Triton's disk cache knows the function by its source.
    """
    name = f"rule_{program.digest}"
    lines = [f"def {name}(arrays, gradient, constants, inside):"]
    for index in sorted({*program.needed, *program.results}):
        lines.append(f"    x{index} = {_expression(program, index)}")
    lines.append(f"    return ({''.join(f'x{index}, ' for index in program.results)})")
    source, file = "\n".join([*lines, ""]), f"<{name}>"
    # Triton reads a function's source through `inspect`.
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    names: dict[str, Any] = {"__name__": __name__, "tl": tl}
    exec(compile(source, file, "exec"), names)
    return triton.jit(names[name])


def _expression(program: Program, index: int) -> str:
    name, *operands = program.nodes[index]
    if name == "array":
        return f"arrays[{operands[0]}]"
    if name == "constant":
        return f"tl.load(constants + {operands[0]})"
    if name == "gradient":
        return "gradient"
    return _EXPRESSIONS[name].format(*(f"x{operand}" for operand in operands))
