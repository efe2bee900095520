"""Winograd's F(4, 3) along each axis of a tile: four outputs of a three-tap filter from six products, not twelve.

A tile is a (216, LANES) buffer, 6 x 6 x 6 with one channel to a lane; in 2D only its first plane is used. With
`spread`, `evaluate` and `gather` the outputs are `gather(spread(inputs) * evaluate(taps))`, and the taps' gradient is
`gather(spread(inputs) * evaluate(gradient of the outputs))`.

Numba's disk cache watches only a kernel's own file: delete `__pycache__` after editing this one.
"""

import numpy as np

from monai_convformer.ops.runtime.cpu import called, inlined
from monai_convformer.ops.runtime.dispatch import LANES
from monai_convformer.ops.runtime.vectors import add, load, multiply_add, store, subtract, zeros

Array = np.ndarray

SIDE, STEP = 6, 4  # of a tile's inputs and outputs

# Polynomials are evaluated at 0, +-A, +-B and infinity. These round several times less than the usual 1 and 2.
A, B = 0.5**0.5, 2**0.5
_SCALE_A, _SCALE_B = 1 / (2 * A**2 * (A**2 - B**2)), 1 / (2 * B**2 * (B**2 - A**2))


@called
def spread(tile: Array, planes: int) -> None:
    """Transforms six inputs along each axis."""
    for z in range(planes):
        for i in range(SIDE):
            _spread(tile, 36 * z + 6 * i, 1)
        for i in range(SIDE):
            _spread(tile, 36 * z + i, 6)
    for i in range(36 if planes > 1 else 0):
        _spread(tile, i, 36)


@called
def evaluate(tile: Array, planes: int, terms: int) -> None:
    """From three or four `terms` along each axis to the values of their polynomial at the six points."""
    for z in range(min(planes, terms)):
        for i in range(terms):
            _evaluate(tile, 36 * z + 6 * i, 1, terms)
        for i in range(SIDE):
            _evaluate(tile, 36 * z + i, 6, terms)
    for i in range(36 if planes > 1 else 0):
        _evaluate(tile, i, 36, terms)


@called
def gather(tile: Array, planes: int, terms: int) -> None:
    """The transpose of `evaluate`."""
    for i in range(36 if planes > 1 else 0):
        _gather(tile, i, 36, terms)
    for z in range(min(planes, terms)):
        for i in range(SIDE):
            _gather(tile, 36 * z + i, 6, terms)
        for i in range(terms):
            _gather(tile, 36 * z + 6 * i, 1, terms)


@inlined
def _spread(tile: Array, at: int, step: int) -> None:
    d0, d1, d2, d3, d4, d5 = _line(tile, at, step)
    store(tile, (at, 0), multiply_add(-(A**2) - B**2, d2, add(d0, d4)))
    store(tile, (at + 5 * step, 0), multiply_add(-(A**2) - B**2, d3, add(d1, d5)))
    zero = zeros(tile, LANES)
    for row, point, other, scale in ((1, A, B, _SCALE_A), (3, B, A, _SCALE_B)):
        even = multiply_add(scale, multiply_add(-other * other, d2, d4), zero)
        _store_pair(tile, at + row * step, step, even, point * scale, multiply_add(-other * other, d1, d3))


@inlined
def _evaluate(tile: Array, at: int, step: int, terms: int) -> None:
    c0, c1, c2, c3, _, _ = _line(tile, at, step)
    store(tile, (at + 5 * step, 0), c3 if terms == 4 else c2)
    for row, point in ((1, A), (3, B)):
        odd = multiply_add(point * point, c3, c1) if terms == 4 else c1
        _store_pair(tile, at + row * step, step, multiply_add(point * point, c2, c0), point, odd)


@inlined
def _gather(tile: Array, at: int, step: int, terms: int) -> None:
    m0, m1, m2, m3, m4, m5 = _line(tile, at, step)
    even_a, odd_a, even_b, odd_b, zero = (
        add(m1, m2),
        subtract(m1, m2),
        add(m3, m4),
        subtract(m3, m4),
        zeros(tile, LANES),
    )
    store(tile, (at, 0), add(m0, add(even_a, even_b)))
    store(tile, (at + step, 0), multiply_add(A, odd_a, multiply_add(B, odd_b, zero)))
    store(tile, (at + 2 * step, 0), multiply_add(A**2, even_a, multiply_add(B**2, even_b, zero if terms == 4 else m5)))
    store(tile, (at + 3 * step, 0), multiply_add(A**3, odd_a, multiply_add(B**3, odd_b, m5)))


@inlined
def _line(tile: Array, at: int, step: int) -> tuple:
    return (
        load(tile, (at, 0), LANES),
        load(tile, (at + step, 0), LANES),
        load(tile, (at + 2 * step, 0), LANES),
        load(tile, (at + 3 * step, 0), LANES),
        load(tile, (at + 4 * step, 0), LANES),
        load(tile, (at + 5 * step, 0), LANES),
    )


@inlined
def _store_pair(tile: Array, at: int, step: int, even: object, factor: float, odd: object) -> None:
    """The values at a point and at its negative."""
    store(tile, (at, 0), multiply_add(factor, odd, even))
    store(tile, (at + step, 0), multiply_add(-factor, odd, even))
