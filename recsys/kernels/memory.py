"""Raw memory for the kernels, which take addresses so that one compiled copy serves many tables."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from recsys.kernels.simd import inline

_I16, _I32, _I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)


def _pointer_to(kind: Any) -> Any:
    """A kernel function that turns an address into an indexable pointer to `kind`."""

    @intrinsic
    def cast(_: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

        return types.CPointer(kind)(types.int64), generate

    return cast


def record_in(kind: Any) -> Any:
    """A kernel function of (address, index): that record of an array, in place."""

    @intrinsic
    def find(_: Any, address: Any, index: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            start = builder.add(args[0], builder.mul(args[1], _I64(kind.size)))
            return builder.inttoptr(start, context.get_value_type(kind))

        return kind(types.int64, types.int64), generate

    return find


floats = _pointer_to(types.float32)
doubles = _pointer_to(types.float64)
int16s = _pointer_to(types.int16)
int32s = _pointer_to(types.int32)
int64s = _pointer_to(types.int64)


@intrinsic(prefer_literal=True)
def stack_doubles(_: Any, count: Any) -> Any:
    """Room for a constant `count` of float64 on the calling kernel's stack."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.alloca_once(builder, ir.DoubleType(), size=count.literal_value)

    return types.CPointer(types.float64)(count), generate


@intrinsic(prefer_literal=True)
def stack_bytes(_: Any, count: Any) -> Any:
    """The address of a constant number of bytes, which last as long as the calling function."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        room = cgutils.alloca_once(builder, ir.IntType(8), size=count.literal_value)
        room.align = 64
        return builder.ptrtoint(room, ir.IntType(64))

    return types.int64(count), generate


@intrinsic
def copy_pair(_: Any, target: Any, to: Any, source: Any, at: Any) -> Any:
    """`target[to : to + 2] = source[at : at + 2]` for float64, in one move and never a gather."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.VectorType(ir.DoubleType(), 2).as_pointer()
        write, read = (builder.bitcast(builder.gep(args[i], [args[i + 1]]), kind) for i in (0, 2))
        builder.store(builder.load(read, align=8), write, align=8)

    return types.void(target, types.int64, source, types.int64), generate


@intrinsic
def load(_: Any, like: Any, address: Any) -> Any:
    """As many float32 as the vector `like` has lanes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[1], args[0].type.as_pointer()), align=4)

    return like(like, types.int64), generate


@intrinsic
def load_bf16(_: Any, like: Any, address: Any) -> Any:
    """Load bf16 values as a float32 vector as wide as `like`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        halves, words = ir.VectorType(_I16, like.lanes), ir.VectorType(_I32, like.lanes)
        value = builder.load(builder.inttoptr(args[1], halves.as_pointer()), align=2)
        shifted = builder.shl(builder.zext(value, words), ir.Constant(words, [16] * like.lanes))
        return builder.bitcast(shifted, args[0].type)

    return like(like, types.int64), generate


@intrinsic
def store(_: Any, address: Any, vector: Any) -> Any:
    """Store a float32 vector at an address."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], builder.inttoptr(args[0], args[1].type.as_pointer()), align=4)

    return types.void(types.int64, vector), generate


@intrinsic
def stream(_: Any, address: Any, vector: Any) -> Any:
    """Store past the caches, without first reading the old contents. Needs whole, aligned lines."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target = builder.inttoptr(args[0], args[1].type.as_pointer())
        instruction = builder.store(args[1], target, align=64)
        instruction.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))

    return types.void(types.int64, vector), generate


def _prefetch_lines(builder: Any, address: Any, lines: int, locality: int = 3) -> None:
    pointer = ir.IntType(8).as_pointer()
    declaration = ir.FunctionType(ir.VoidType(), [pointer, _I32, _I32, _I32])
    function = cgutils.get_or_insert_function(builder.module, declaration, "llvm.prefetch.p0")
    for line in range(lines):
        target = builder.inttoptr(builder.add(address, _I64(64 * line)), pointer)
        builder.call(function, [target, _I32(0), _I32(locality), _I32(1)])


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start fetching one cache line. A wrong address does no harm."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _prefetch_lines(builder, args[0], 1)

    return types.void(types.int64), generate


@intrinsic
def prefetch_vector(_: Any, like: Any, address: Any) -> Any:
    """Prefetch the cache lines of a vector as wide as `like`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _prefetch_lines(builder, args[1], max(1, like.lanes // 16))

    return types.void(like, types.int64), generate


@intrinsic
def prefetch_for_later(_: Any, like: Any, address: Any) -> Any:
    """As `prefetch_vector`, but only into the second-level cache."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _prefetch_lines(builder, args[1], max(1, like.lanes // 16), locality=2)

    return types.void(like, types.int64), generate


@inline
def prefetch_row(address: int, pitch: int, row: int) -> None:
    """Prefetch every cache line of one row."""
    line, end = address + row * pitch, address + (row + 1) * pitch
    while line < end:
        prefetch(line)
        line += 64


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, count: Any) -> Any:
    """`memcpy` between two addresses."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        ends = (builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2])
        cgutils.raw_memcpy(builder, *ends, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def read_int16(_: Any, address: Any) -> Any:
    """Sees all that a thread stored before it published this value."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = builder.load_atomic(builder.inttoptr(args[0], _I16.as_pointer()), "acquire", 2)
        return builder.sext(value, _I64)

    return types.int64(types.int64), generate


@intrinsic
def publish_int16(_: Any, address: Any, value: Any) -> Any:
    """Store a value atomically, so that a thread that sees it sees all earlier stores."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store_atomic(args[1], builder.inttoptr(args[0], _I16.as_pointer()), "release", 2)

    return types.void(types.int64, types.int16), generate


@intrinsic
def exchange_int16(_: Any, address: Any, old: Any, new: Any) -> Any:
    """Atomically replace `old` by `new`, and return whether it was there."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        target = builder.inttoptr(args[0], _I16.as_pointer())
        return builder.extract_value(builder.cmpxchg(target, args[1], args[2], "acquire"), 1)

    return types.boolean(types.int64, types.int16, types.int16), generate


@intrinsic
def take_ticket(_: Any, address: Any) -> Any:
    """Atomically add 1 to an int64 and return its old value. Orders earlier stores too."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        counter = builder.inttoptr(args[0], _I64.as_pointer())
        return builder.atomic_rmw("add", counter, _I64(1), "seq_cst")

    return types.int64(types.int64), generate


@intrinsic
def call(_: Any, function: Any, arguments: Any) -> Any:
    """Call the C function at an address with a tuple of int64."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_I64] * len(arguments))
        target = builder.inttoptr(args[0], kind.as_pointer())
        builder.call(target, cgutils.unpack_tuple(builder, args[1]))

    return types.void(types.int64, types.UniTuple(types.int64, len(arguments))), generate


def of_int64s(count: int) -> Any:
    """The signature of a function that `call` can call."""
    return types.void(*[types.int64] * count)
