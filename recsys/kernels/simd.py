"""Explicit vectors for Numba, and the compiling of kernels to C functions.

LLVM's own vectoriser adds alias checks and a scalar tail to each loop, which cost more than the
work on a row of 16 numbers. A `Vector` of any length maps straight onto the machine's registers.
"""

import functools
import hashlib
import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 8
"""Floats in each vector that a rule's kernel sees."""

_FLOAT, _INT32 = ir.FloatType(), ir.IntType(32)

inline = numba.njit(
    forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
)
"""Decorates a helper of a kernel."""


class Vector(types.Type):
    """Numba's type for a SIMD vector of float32."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(name=f"float32x{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(_FLOAT, kind.lanes))


@functools.cache
def _digest_of(folder: Path) -> str:
    sources = b"".join(file.read_bytes() for file in sorted(folder.rglob("*.py")))
    return hashlib.blake2b(sources).hexdigest()


@functools.cache
def compiled(function: Callable[..., None], signature: Any) -> Any:
    """`function` as a C function (see its `.address`), compiled once and cached on disk.

    The values that it closes over are constants, and the branches that they rule out cost nothing.
    """
    # Numba notices changes to the function's own file only. So the code and constants that it may
    # use go into its name: all of this package, and of the one where it lies.
    constants = [cell.cell_contents for cell in function.__closure__ or ()]
    folders = Path(__file__).parent, Path(function.__code__.co_filename).parent
    digest = hashlib.blake2b(repr([constants, *map(_digest_of, folders)]).encode(), digest_size=6)
    function.__qualname__ += f"_{digest.hexdigest()}"
    try:
        return numba.cfunc(signature, cache=True, error_model="numpy")(function)
    except RuntimeError:  # Neither the package's folder nor the user's cache is writable.
        return numba.cfunc(signature, error_model="numpy")(function)


def as_vector(context: Any, builder: Any, value: Any, kind: Any, lanes: int) -> Any:
    """A vector as it is, or a scalar in every lane."""
    if isinstance(kind, Vector):
        return value
    empty = ir.Constant(ir.VectorType(_FLOAT, lanes), ir.Undefined)
    one = builder.insert_element(
        empty, context.cast(builder, value, kind, types.float32), _INT32(0)
    )
    return builder.shuffle_vector(one, empty, ir.Constant(ir.VectorType(_INT32, lanes), None))


def _define_operator(instruction: str, *operators: Any) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        result = left if isinstance(left, Vector) else right

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pairs = zip(args, signature.args, strict=True)
            a, b = (as_vector(context, builder, *pair, result.lanes) for pair in pairs)
            return getattr(builder, instruction)(a, b, flags=["contract"])

        return result(left, right), generate

    def choose(left: Any, right: Any) -> Any:
        def implementation(left: Any, right: Any) -> Any:
            return apply(left, right)

        return implementation if Vector in (type(left), type(right)) else None

    for each in operators:
        overload(each, jit_options={"forceinline": True})(choose)


_define_operator("fadd", operator.add, operator.iadd)
_define_operator("fsub", operator.sub, operator.isub)
_define_operator("fmul", operator.mul, operator.imul)
_define_operator("fdiv", operator.truediv, operator.itruediv)


def _mask(lanes: Sequence[int]) -> Any:
    return ir.Constant(ir.VectorType(_INT32, len(lanes)), list(lanes))


def call_llvm(builder: Any, name: str, *args: Any) -> Any:
    """Emit a call of an LLVM intrinsic on float32 scalars or vectors."""
    kind = args[0].type
    suffix = f"v{kind.count}f32" if isinstance(kind, ir.VectorType) else "f32"
    declaration = ir.FunctionType(kind, [kind] * len(args))
    function = cgutils.get_or_insert_function(builder.module, declaration, f"llvm.{name}.{suffix}")
    return builder.call(function, args)


@intrinsic(prefer_literal=True)
def zeros(_: Any, lanes: Any) -> Any:
    """A vector of zeros; `lanes` must be a constant."""
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    zero = ir.Constant(ir.VectorType(_FLOAT, lanes.literal_value), None)
    return Vector(lanes.literal_value)(lanes), lambda *_: zero


def folded(builder: Any, vector: Any, join: Callable[[Any, Any], Any]) -> Any:
    """A vector's lanes joined into one number, in a fixed order."""
    lanes = vector.type.count
    while lanes > 1:
        lanes //= 2
        masks = _mask(range(lanes)), _mask(range(lanes, 2 * lanes))
        vector = join(*(builder.shuffle_vector(vector, vector, mask) for mask in masks))
    return builder.extract_element(vector, _INT32(0))


@intrinsic
def total(_: Any, x: Any) -> Any:
    """The sum of a vector's lanes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return folded(builder, args[0], builder.fadd)

    return types.float32(x), generate


@intrinsic
def totals(_: Any, vectors: Any) -> Any:
    """For a tuple of 8 vectors of 8 lanes, the vector of their sums."""
    # Neighbours within each half first, which x86 adds in one instruction; then the halves.
    neighbours, halves = ([0, 2, 8, 10, 4, 6, 12, 14], 1), ([0, 1, 2, 3, 8, 9, 10, 11], 4)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = cgutils.unpack_tuple(builder, args[0])
        for lanes, distance in (neighbours, neighbours, halves):
            masks = _mask(lanes), _mask([lane + distance for lane in lanes])
            values = [
                builder.fadd(*(builder.shuffle_vector(a, b, mask) for mask in masks))
                for a, b in zip(values[::2], values[1::2], strict=True)
            ]
        return values[0]

    return vectors.dtype(vectors), generate


@intrinsic
def transposed(_: Any, vectors: Any) -> Any:
    """A tuple of 8 vectors of 8 lanes, with rows and columns exchanged."""
    # (distance between the two vectors, the lanes of the pair that the first gets, the second's)
    stages = (
        (1, [0, 8, 2, 10, 4, 12, 6, 14], [1, 9, 3, 11, 5, 13, 7, 15]),
        (2, [0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]),
        (4, [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]),
    )

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows = cgutils.unpack_tuple(builder, args[0])
        for distance, *masks in stages:
            for i in (i for i in range(8) if not i & distance):
                pair = rows[i], rows[i + distance]
                rows[i], rows[i + distance] = (
                    builder.shuffle_vector(*pair, _mask(m)) for m in masks
                )
        return context.make_tuple(builder, vectors, rows)

    return vectors(vectors), generate


@intrinsic
def gated(_: Any, x: Any, gate: Any) -> Any:
    """`x`, with zeros where `gate <= 0`. `gated(x, x)` is a ReLU that keeps NaN."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zero = ir.Constant(args[0].type, None)
        return builder.select(builder.fcmp_ordered("<=", args[1], zero), zero, args[0])

    return x(x, gate), generate


@intrinsic
def masked(_: Any, x: Any, mask: Any) -> Any:
    """`x` for a mask of -1, and zeros for one of 0, with no branch."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = ir.VectorType(_INT32, x.lanes)
        bits = builder.bitcast(builder.trunc(args[1], _INT32), _FLOAT)
        spread = builder.bitcast(as_vector(context, builder, bits, types.float32, x.lanes), words)
        return builder.bitcast(builder.and_(builder.bitcast(args[0], words), spread), args[0].type)

    return x(x, types.int64), generate


@intrinsic
def nonzero_bits(_: Any, x: Any) -> Any:
    """For a vector of 64 lanes, an int64 with a bit set for each lane that is not zero."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = builder.fcmp_unordered("!=", args[0], ir.Constant(args[0].type, None))
        return builder.bitcast(lanes, ir.IntType(64))

    return types.int64(x), generate


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    """The position of the lowest set bit of an int64 that is not zero."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(1))

    return types.int64(types.int64), generate


@intrinsic
def count_bits(_: Any, bits: Any) -> Any:
    """The number of set bits."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.int64), generate
