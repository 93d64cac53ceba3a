"""A program's primitives for Numba. Each takes vectors, float32 numbers or a mixture."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from recsys.kernels.simd import Vector, as_vector, call_llvm, folded

Build = Callable[..., Any]
"""Makes the instructions, from a builder and operands of one type."""


def _typed(build: Build, *kinds: Any) -> Any:
    result = next((kind for kind in kinds if isinstance(kind, Vector)), types.float32)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if isinstance(result, Vector):
            pairs = zip(args, kinds, strict=True)
            args = [as_vector(context, builder, *pair, result.lanes) for pair in pairs]
        return build(builder, *args)

    return result(*kinds), generate


def _unary(build: Build) -> Any:
    return intrinsic(lambda _, x: _typed(build, x))


def _binary(build: Build) -> Any:
    return intrinsic(lambda _, x, y: _typed(build, x, y))


def _arithmetic(instruction: str) -> Any:
    return _binary(lambda builder, x, y: getattr(builder, instruction)(x, y, flags=["contract"]))


def _function(name: str) -> Any:
    return _unary(lambda builder, x: call_llvm(builder, name, x))


def _comparison(sign: str) -> Any:
    def build(builder: Any, x: Any, y: Any) -> Any:
        compare = builder.fcmp_unordered if sign == "!=" else builder.fcmp_ordered
        return builder.uitofp(compare(sign, x, y), x.type)

    return _binary(build)


def _extreme(sign: str) -> Build:
    """NaN on either side gives NaN, as in torch."""

    def build(builder: Any, x: Any, y: Any) -> Any:
        unless_y_is_nan = builder.select(builder.fcmp_ordered(sign, y, x), y, x)
        return builder.select(builder.fcmp_unordered("uno", y, y), y, unless_y_is_nan)

    return build


def _exp(builder: Any, x: Any) -> Any:
    """`2**n * exp(r)`, the latter by its series. LLVM's would call libm for each lane."""
    whole: Any = ir.IntType(32)
    whole = ir.VectorType(whole, x.type.count) if isinstance(x.type, ir.VectorType) else whole
    number, integer = partial(ir.Constant, x.type), partial(ir.Constant, whole)

    def times_plus(a: Any, b: Any, c: Any) -> Any:
        return builder.fadd(builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])

    for sign, limit in (("<", number(-104.0)), (">", number(89.0))):
        x = builder.select(builder.fcmp_ordered(sign, x, limit), limit, x)
    rounder = number(1.5 * 2**23)  # Adding it leaves the nearest integer in the lowest bits.
    shifted = times_plus(x, number(1 / math.log(2)), rounder)
    n, high = builder.fsub(shifted, rounder), 355 / 512
    r = times_plus(n, number(high - math.log(2)), times_plus(n, number(-high), x))
    result = number(1 / math.factorial(7))
    for k in reversed(range(7)):
        result = times_plus(result, r, number(1 / math.factorial(k)))
    n = builder.sub(builder.bitcast(shifted, whole), builder.bitcast(rounder, whole))
    half = builder.ashr(n, integer(1))  # One factor couldn't reach both ends of the range.
    for power in (half, builder.sub(n, half)):
        bits = builder.shl(builder.add(power, integer(127)), integer(23))
        result = builder.fmul(result, builder.bitcast(bits, x.type))
    return result


def _where(builder: Any, truth: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.fcmp_unordered("!=", truth, ir.Constant(x.type, None)), x, y)


@intrinsic
def first_lanes(_: Any, like: Any, count: Any) -> Any:
    """A vector that is true in its first `count` lanes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        limit = as_vector(context, builder, args[1], types.int64, like.lanes)
        places = ir.Constant(limit.type, [float(lane) for lane in range(like.lanes)])
        return builder.uitofp(builder.fcmp_ordered("<", places, limit), limit.type)

    return like(like, types.int64), generate


@intrinsic
def spread(_: Any, like: Any, x: Any) -> Any:
    """A number in every lane."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return as_vector(context, builder, args[1], x, like.lanes)

    return like(like, x), generate


@intrinsic
def largest(_: Any, x: Any) -> Any:
    """Of a vector's lanes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return folded(builder, args[0], lambda a, b: _extreme(">")(builder, a, b))

    return types.float32(x), generate


PRIMITIVES = {
    **{name: _arithmetic(f"f{name}") for name in ("add", "sub", "mul", "div")},
    **{name: _function(name) for name in ("sqrt", "log", "floor")},
    "exp": _unary(_exp),
    "lt": _comparison("<"),
    "le": _comparison("<="),
    "eq": _comparison("=="),
    "ne": _comparison("!="),
    "maximum": _binary(_extreme(">")),
    "minimum": _binary(_extreme("<")),
    "abs": _function("fabs"),
    "neg": _unary(lambda builder, x: builder.fneg(x)),
    "where": intrinsic(lambda _, truth, x, y: _typed(_where, truth, x, y)),
}
