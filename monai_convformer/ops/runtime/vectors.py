"""Short SIMD vectors for Numba kernels.

LLVM's own vectoriser gives up on loops of 8 or 16 channels and keeps their sums in memory. An explicit vector of any
length is split over whatever registers the processor has, and stays in them.

Numba has no bfloat16, so such arrays arrive as uint16. They are loaded as float32, and rounded when they are stored.

Numba's disk cache watches only a kernel's own file: delete `__pycache__` after editing this one.
"""

import math
from functools import partial
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, register_model

intrinsic: Any = extending.intrinsic  # its type hints count the typing context among the arguments of a call


class Vector(types.Type):
    def __init__(self, dtype: types.Float, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.lanes))


def _vector_of(array: Any, lanes: Any) -> Vector:
    return Vector(types.float32 if array.dtype == types.uint16 else array.dtype, lanes.literal_value)


def _address(context: Any, builder: Any, signature: Any, args: Any, lanes: int) -> Any:
    """A pointer to the `lanes` items that start at `array[index]`, the first two of `args`."""
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, args[0])
    index = cgutils.unpack_tuple(builder, args[1])
    index = [context.cast(builder, i, kind, types.intp) for i, kind in zip(index, index_type, strict=True)]
    pointer = cgutils.get_item_pointer(context, builder, array_type, array, index)
    return builder.bitcast(pointer, ir.VectorType(pointer.type.pointee, lanes).as_pointer())


def _shuffle(builder: Any, vector: Any, lanes: list[int], beyond: Any = None) -> Any:
    return builder.shuffle_vector(vector, beyond or vector, ir.VectorType(ir.IntType(32), len(lanes))(lanes))


def _repeated(builder: Any, number: Any, like: Any) -> Any:
    return _shuffle(builder, builder.insert_element(like(None), number, ir.IntType(32)(0)), [0] * like.count)


def _multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return builder.fadd(builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])


def _folded(builder: Any, vector: Any, combine: Any, neutral: float) -> Any:
    """All lanes combined, in one fixed order."""
    count = vector.type.count
    lanes = 1 << (count - 1).bit_length()
    vector = _shuffle(builder, vector, [min(lane, count) for lane in range(lanes)], vector.type(neutral))
    while (lanes := lanes // 2) > 0:
        vector = combine(*(_shuffle(builder, vector, [*range(start, start + lanes)]) for start in (0, lanes)))
    return builder.extract_element(vector, ir.IntType(32)(0))


@intrinsic(prefer_literal=True)
def zeros(_: Any, array: Any, lanes: Any) -> Any:
    """A vector of zeros, of the type that `array` loads as. `lanes` must be a constant."""
    vector = _vector_of(array, lanes)
    return vector(array, lanes), lambda context, *_: context.get_value_type(vector)(None)


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """The `lanes` items from `array[index]` onwards, unchecked. `lanes` must be a constant."""
    vector = _vector_of(array, lanes)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        items = builder.load(_address(context, builder, signature, args, vector.lanes), align=1)
        if array.dtype != types.uint16:
            return items
        words = ir.VectorType(ir.IntType(32), vector.lanes)
        return builder.bitcast(builder.shl(builder.zext(items, words), words(16)), context.get_value_type(vector))

    return vector(array, index, lanes), emit


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Writes `vector` from `array[index]` onwards, unchecked."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, items = _address(context, builder, signature, args, vector.lanes), args[2]
        if array.dtype == types.uint16:  # to the nearest, and halves to the even one
            words = ir.VectorType(ir.IntType(32), vector.lanes)
            bits = builder.bitcast(items, words)
            half = builder.add(builder.and_(builder.lshr(bits, words(16)), words(1)), words(0x7FFF))
            items = builder.trunc(builder.lshr(builder.add(bits, half), words(16)), address.type.pointee)
        builder.store(items, address, align=1)

    return types.void(array, index, vector), emit


def _arithmetic(operation: Any, *operands: Any) -> Any:
    """An intrinsic of vectors, where a number stands for a vector that repeats it."""
    vector = next(operand for operand in operands if isinstance(operand, Vector))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        like = context.get_value_type(vector)
        return operation(builder, *(arg if arg.type == like else _repeated(builder, arg, like) for arg in args))

    return vector(*(vector if operand == vector else vector.dtype for operand in operands)), emit


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    return _arithmetic(_multiply_add, a, b, c)


@intrinsic
def add(_: Any, a: Any, b: Any) -> Any:
    return _arithmetic(partial(ir.IRBuilder.fadd, flags=["contract"]), a, b)


@intrinsic
def subtract(_: Any, a: Any, b: Any) -> Any:
    return _arithmetic(partial(ir.IRBuilder.fsub, flags=["contract"]), a, b)


@intrinsic
def multiply(_: Any, a: Any, b: Any) -> Any:
    return _arithmetic(partial(ir.IRBuilder.fmul, flags=["contract"]), a, b)


@intrinsic
def divide(_: Any, a: Any, b: Any) -> Any:
    return _arithmetic(ir.IRBuilder.fdiv, a, b)


@intrinsic
def where_positive(_: Any, test: Any, a: Any, b: Any) -> Any:
    """`a` in the lanes where `test` is above zero, and `b` in the others."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", args[0], args[0].type(None)), *args[1:])

    return a(test, a, b), emit


@intrinsic
def total(_: Any, a: Any) -> Any:
    """The sum of the lanes."""
    return a.dtype(a), lambda _, builder, __, args: _folded(builder, args[0], builder.fadd, -0.0)


@intrinsic
def largest(_: Any, a: Any) -> Any:
    """The largest of the lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _folded(builder, args[0], lambda x, y: builder.select(builder.fcmp_ordered(">", x, y), x, y), -math.inf)

    return a.dtype(a), emit


@intrinsic
def decay(_: Any, a: Any) -> Any:
    """`exp(a)` in float32 for `a` up to 0. It stops at e^-60, so that no product with it is subnormal and slow."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        floats, words = args[0].type, ir.VectorType(ir.IntType(32), a.lanes)
        x = builder.select(builder.fcmp_ordered("<", args[0], floats(-60.0)), floats(-60.0), args[0])
        # Adding 1.5 * 2^23 rounds to a whole number, and leaves it in the low bits: exp(x) = 2^whole * exp(rest).
        shifted = _multiply_add(builder, x, floats(1 / math.log(2)), floats(1.5 * 2**23 + 127))
        rest = _multiply_add(builder, builder.fsub(shifted, floats(1.5 * 2**23 + 127)), floats(-math.log(2)), x)
        series = floats(1 / math.factorial(6))
        for order in reversed(range(6)):
            series = _multiply_add(builder, series, rest, floats(1 / math.factorial(order)))
        return builder.fmul(series, builder.bitcast(builder.shl(builder.bitcast(shifted, words), words(23)), floats))

    return a(a), emit
