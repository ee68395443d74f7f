"""Winograd's schemes for a window of three: along one axis, a few results from fewer products than they have terms.

A scheme spreads the inputs of a *tile* over some *points*, multiplies each point by a factor that comes from the
weights, and gathers the results from those products. Applied along both axes, it computes a 3 x 3 convolution.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

HEADER = 16  # elements before a weight's factors. The first is 0 if the weight's own panels follow in their place.
DEAD = 2.0**-100  # a weight or a result below this is as good as zero
SMALL = 2.0**-8  # of the mean of a tile. A result below that has lost too many digits to the error of the others.

# Of the points 0, ±a, ±b and infinity, these round half as much as the usual 1 and 2 do. Their powers are exact.
_A, _B = 0.625, 1.5


def _plus(x: Any, factor: float, y: Any) -> Any:
    """`x + factor * y`, of registers or arrays."""
    return x + factor * y if isinstance(y, np.ndarray) else y.intrinsic("fmuladd", factor, x)


def _spread_two(d0: Any, d1: Any, d2: Any, d3: Any) -> list[Any]:
    return [d0 - d2, d1 + d2, d2 - d1, d1 - d3]


def _gather_two(m0: Any, m1: Any, m2: Any, m3: Any) -> list[Any]:
    return [m0 + m1 + m2, m1 - m2 - m3]


def _spread_four(*d: Any) -> list[Any]:
    first, last = (_plus(_plus(d[k + 4], -_A * _A - _B * _B, d[k + 2]), (_A * _B) ** 2, d[k]) for k in (0, 1))
    pairs = []
    for point, other in (_A, _B), (_B, _A):
        even, odd = _plus(d[4], -other * other, d[2]), _plus(d[3], -other * other, d[1])
        pairs += [_plus(even, point, odd), _plus(even, -point, odd)]
    return [first, *pairs, last]


def _gather_four(*m: Any) -> list[Any]:
    sums, differences = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    return [
        m[0] + sums[0] + sums[1],
        _plus(differences[0] * _A, _B, differences[1]),
        _plus(sums[0] * _A**2, _B**2, sums[1]),
        _plus(_plus(m[5], _A**3, differences[0]), _B**3, differences[1]),
    ]


def _spread_strided(*d: Any) -> list[Any]:
    """The outer taps are a window of two on the even inputs, at 0, ±1, 1/2 and infinity. The middle one needs none."""
    e = d[::2]
    low, middle, high = e[2] - e[0], e[3] - e[1], e[4] - e[2]
    even, odd = _plus(e[3], -0.5, e[2]), _plus(e[2], -0.5, e[1])
    return [_plus(middle, -0.5, low), even + odd, even - odd, middle, _plus(high, -0.5, middle), *d[1::2]]


def _gather_strided(*m: Any) -> list[Any]:
    total, difference = m[1] + m[2], m[1] - m[2]
    outer = m[0] + total + m[3], _plus(difference, 0.5, m[3]), _plus(total, 0.25, m[3]), _plus(difference, 0.125, m[3])
    return [result + middle for result, middle in zip(outer, (*m[5:8], m[8] + m[4]))]


class Scheme(NamedTuple):
    results: int
    stride: int
    points: int
    spread: Callable[..., list[Any]]
    gather: Callable[..., list[Any]]

    @property
    def inputs(self) -> int:
        return (self.results - 1) * self.stride + 3


SCHEMES = {
    "2x2": Scheme(2, 1, 4, _spread_two, _gather_two),
    "4x4": Scheme(4, 1, 6, _spread_four, _gather_four),
    "4x4_strided": Scheme(4, 2, 9, _spread_strided, _gather_strided),
}


def weighing(scheme: Scheme) -> np.ndarray:
    """The matrix that takes three weights to the factor of each point."""
    spread, gather = np.array(scheme.spread(*np.eye(scheme.inputs))), np.array(scheme.gather(*np.eye(scheme.points)))
    terms = np.einsum("rp,pi->rip", gather, spread).reshape(-1, scheme.points)
    result, position, tap = np.ogrid[: scheme.results, : scheme.inputs, :3]
    wanted = (position == result * scheme.stride + tap).reshape(-1, 3).astype(float)
    matrix = np.linalg.lstsq(terms, wanted)[0]
    matrix[abs(matrix) < 1e-9] = 0
    return matrix


@cache
def factors_of(name: str) -> tuple[np.ndarray, np.ndarray]:
    """The matrix that takes a window's nine weights to its distinct factors, and which of them each point has."""
    matrix = weighing(SCHEMES[name])
    _, firsts, which = np.unique(matrix.round(9), axis=0, return_index=True, return_inverse=True)
    which = which.reshape(-1)
    return np.kron(matrix[firsts], matrix[firsts]), (which[:, None] * len(firsts) + which).reshape(-1).astype(np.int64)
