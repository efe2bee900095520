"""Winograd's F(4, 3) along each axis of a tile: four outputs of a three-tap filter from six products, not twelve.

A tile is a (216, 1, LANES) buffer, 6 x 6 x 6 with one channel to a lane; in 2D only its first plane is used. With
`spread`, `evaluate` and `gather` the outputs are `gather(spread(inputs) * evaluate(taps))`, and the taps' gradient is
`gather(spread(inputs) * evaluate(gradient of the outputs))`. Transformed tiles lie side by side in an array of
(points, rows, channels), which the last stage writes and the first stage reads, at a `row` and a channel `c`.

Numba's disk cache watches only a kernel's own file: delete `__pycache__` after editing this one.
"""

import numpy as np

from monai_convformer.ops.runtime.cpu import called, inlined
from monai_convformer.ops.runtime.dispatch import LANES
from monai_convformer.ops.runtime.vectors import add, load, multiply, multiply_add, store, subtract

Array = np.ndarray
Line = tuple[Array, int, int, int, int]  # six vectors: their array, first point, step between points, row and channel

SIDE, STEP = 6, 4  # of a tile's inputs and outputs

# Polynomials are evaluated at 0, +-A, +-B and infinity. These round several times less than the usual 1 and 2.
A, B = 0.5**0.5, 2**0.5
_SCALE_A, _SCALE_B = 1 / (2 * A**2 * (A**2 - B**2)), 1 / (2 * B**2 * (B**2 - A**2))


@called
def spread(tile: Array, planes: int, by_point: Array, row: int, c: int) -> None:
    """Transforms six inputs along each axis."""
    end, end_row, end_c = (tile, 0, 0) if planes > 1 else (by_point, row, c)
    for z in range(planes):
        for i in range(SIDE):
            _spread(_of(tile, 36 * z + 6 * i, 1), _of(tile, 36 * z + 6 * i, 1))
        for i in range(SIDE):
            _spread(_of(tile, 36 * z + i, 6), (end, 36 * z + i, 6, end_row, end_c))
    for i in range(36 if planes > 1 else 0):
        _spread(_of(tile, i, 36), (by_point, i, 36, row, c))


@called
def evaluate(tile: Array, planes: int, terms: int, by_point: Array, row: int) -> None:
    """From three or four `terms` along each axis to the values of their polynomial at the six points."""
    end, end_row = (tile, 0) if planes > 1 else (by_point, row)
    for z in range(min(planes, terms)):
        for i in range(terms):
            _evaluate(_of(tile, 36 * z + 6 * i, 1), _of(tile, 36 * z + 6 * i, 1), terms)
        for i in range(SIDE):
            _evaluate(_of(tile, 36 * z + i, 6), (end, 36 * z + i, 6, end_row, 0), terms)
    for i in range(36 if planes > 1 else 0):
        _evaluate(_of(tile, i, 36), (by_point, i, 36, row, 0), terms)


@called
def gather(tile: Array, planes: int, terms: int, by_point: Array, row: int) -> None:
    """The transpose of `evaluate`."""
    start, start_row = (tile, 0) if planes > 1 else (by_point, row)
    for i in range(36 if planes > 1 else 0):
        _gather((by_point, i, 36, row, 0), _of(tile, i, 36), terms)
    for z in range(min(planes, terms)):
        for i in range(SIDE):
            _gather((start, 36 * z + i, 6, start_row, 0), _of(tile, 36 * z + i, 6), terms)
        for i in range(terms):
            _gather(_of(tile, 36 * z + 6 * i, 1), _of(tile, 36 * z + 6 * i, 1), terms)


@inlined
def _spread(source: Line, target: Line) -> None:
    d0, d1, d2 = _get(source, 0), _get(source, 1), _get(source, 2)
    d3, d4, d5 = _get(source, 3), _get(source, 4), _get(source, 5)
    _set(target, 0, multiply_add(-(A**2) - B**2, d2, add(d0, d4)))
    _set(target, 5, multiply_add(-(A**2) - B**2, d3, add(d1, d5)))
    for place, point, other, scale in ((1, A, B, _SCALE_A), (3, B, A, _SCALE_B)):
        even = multiply(scale, multiply_add(-other * other, d2, d4))
        _set_pair(target, place, even, point * scale, multiply_add(-other * other, d1, d3))


@inlined
def _evaluate(source: Line, target: Line, terms: int) -> None:
    c0, c1, c2, c3 = _get(source, 0), _get(source, 1), _get(source, 2), _get(source, 3)
    _set(target, 0, c0)
    _set(target, 5, c3 if terms == 4 else c2)
    for place, point in ((1, A), (3, B)):
        odd = multiply_add(point * point, c3, c1) if terms == 4 else c1
        _set_pair(target, place, multiply_add(point * point, c2, c0), point, odd)


@inlined
def _gather(source: Line, target: Line, terms: int) -> None:
    first, last = _get(source, 0), _get(source, 5)
    even_a, odd_a = add(_get(source, 1), _get(source, 2)), subtract(_get(source, 1), _get(source, 2))
    even_b, odd_b = add(_get(source, 3), _get(source, 4)), subtract(_get(source, 3), _get(source, 4))
    third = multiply_add(A**2, even_a, multiply(B**2, even_b))
    _set(target, 0, add(first, add(even_a, even_b)))
    _set(target, 1, multiply_add(A, odd_a, multiply(B, odd_b)))
    _set(target, 2, third if terms == 4 else add(third, last))
    _set(target, 3, multiply_add(A**3, odd_a, multiply_add(B**3, odd_b, last)))


@inlined
def _of(tile: Array, first: int, step: int) -> Line:
    return tile, first, step, 0, 0


@inlined
def _get(line: Line, place: int) -> object:
    array, first, step, row, c = line
    return load(array, (first + place * step, row, c), LANES)


@inlined
def _set(line: Line, place: int, vector: object) -> None:
    array, first, step, row, c = line
    store(array, (first + place * step, row, c), vector)


@inlined
def _set_pair(line: Line, place: int, even: object, factor: float, odd: object) -> None:
    """The values at a point and at its negative."""
    _set(line, place, multiply_add(factor, odd, even))
    _set(line, place + 1, multiply_add(-factor, odd, even))
