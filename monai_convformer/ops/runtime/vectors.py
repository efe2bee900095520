"""Short SIMD vectors for Numba kernels.

LLVM's own vectoriser gives up on loops of 8 or 16 channels and keeps their sums in memory. An explicit vector of any
length is split over whatever registers the processor has, and stays in them.

Numba's disk cache watches only a kernel's own file: delete `__pycache__` after editing this one.
"""

import functools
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


def _address(context: Any, builder: Any, signature: Any, args: Any, vector: Vector) -> Any:
    """A pointer to the vector that starts at `array[index]`, the first two of `args`."""
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, args[0])
    index = cgutils.unpack_tuple(builder, args[1])
    index = [context.cast(builder, i, kind, types.intp) for i, kind in zip(index, index_type, strict=True)]
    pointer = cgutils.get_item_pointer(context, builder, array_type, array, index)
    return builder.bitcast(pointer, context.get_value_type(vector).as_pointer())


def _shuffle(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), lanes))


@intrinsic(prefer_literal=True)
def zeros(_: Any, array: Any, lanes: Any) -> Any:
    """A vector of zeros with the dtype of `array`. `lanes` must be a constant."""
    vector = Vector(array.dtype, lanes.literal_value)
    return vector(array, lanes), lambda context, *_: context.get_value_type(vector)(None)


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """The `lanes` items from `array[index]` onwards, unchecked. `lanes` must be a constant."""
    vector = Vector(array.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args, vector), align=1)

    return vector(array, index, lanes), emit


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Writes `vector` from `array[index]` onwards, unchecked."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, signature, args, vector), align=1)

    return types.void(array, index, vector), emit


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, where `a` is a vector or a number."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x, y, z = args
        if a != b:
            x = _shuffle(builder, builder.insert_element(y.type(None), x, ir.IntType(32)(0)), [0] * b.lanes)
        return builder.fadd(builder.fmul(x, y, flags=["contract"]), z, flags=["contract"])

    return b(b if a == b else b.dtype, b, c), emit


@intrinsic
def add(_: Any, a: Any, b: Any) -> Any:
    """`a + b`."""
    return a(a, b), lambda _, builder, __, args: builder.fadd(*args, flags=["contract"])


@intrinsic
def subtract(_: Any, a: Any, b: Any) -> Any:
    """`a - b`."""
    return a(a, b), lambda _, builder, __, args: builder.fsub(*args, flags=["contract"])


@intrinsic
def where_positive(_: Any, test: Any, a: Any, b: Any) -> Any:
    """`a` in the lanes where `test` is above zero, and `b` in the others."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", args[0], args[0].type(None)), *args[1:])

    return a(test, a, b), emit


@intrinsic
def dot(_: Any, a: Any, b: Any) -> Any:
    """The sum of `a * b`, added up in one fixed order."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        terms, lanes = builder.fmul(*args, flags=["contract"]), a.lanes
        while lanes % 2 == 0:
            lanes //= 2
            halves = (_shuffle(builder, terms, list(range(start, start + lanes))) for start in (0, lanes))
            terms = builder.fadd(*halves, flags=["contract"])
        return functools.reduce(builder.fadd, (builder.extract_element(terms, ir.IntType(32)(i)) for i in range(lanes)))

    return a.dtype(a, b), emit
