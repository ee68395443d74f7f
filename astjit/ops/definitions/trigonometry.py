"""The tangent, `hypot`, inverse trigonometric functions, and hyperbolic ones with their inverses.

Each is written so that it neither cancels near zero nor overflows before its result does. The gradients of those forms
would do both, so each has its own.
"""

import math

from astjit.ops.arguments import Floats, Real
from astjit.ops.definitions.unary import exp, sqrt
from astjit.ops.registry import operation
from astjit.ops.tensors import Tensor, elementwise, select, with_gradient, with_slope

_HUGE = 1e18  # beside which 1 is nothing, though its square is still a float32


def _odd(x: Tensor, of_magnitude: Tensor) -> Tensor:
    return select(x < 0, -of_magnitude, select(x > 0, of_magnitude, x))


def _has_sign_bit(x: Tensor) -> Tensor:
    return (x < 0) | (1 / x < 0)


@operation("paddle.tan")
def tan(x: Real) -> Tensor:
    cosine = x.apply("cos")
    return with_gradient(x.apply("sin") / cosine, (x, lambda g: g / (cosine * cosine)))


@operation("paddle.atan")
def atan(x: Floats) -> Tensor:
    return x.apply("atan")


@operation("paddle.asin")
def asin(x: Floats) -> Tensor:
    cosine = sqrt((1 - x) * (1 + x))
    return with_slope(atan(x / cosine), x, lambda: 1 / cosine)


@operation("paddle.acos")
def acos(x: Floats) -> Tensor:
    return with_slope(2 * atan(sqrt((1 - x) / (1 + x))), x, lambda: -1 / sqrt((1 - x) * (1 + x)))


@operation("paddle.atan2")
def atan2(x: Floats, y: Floats) -> Tensor:
    """The angle of the point whose height is `x`, as Paddle names them."""
    is_diagonal = elementwise("eq", abs(x), abs(y))  # also where the ratio would be NaN
    rise, run = x.broadcast(is_diagonal.shape), y.broadcast(is_diagonal.shape)
    acute = atan(select(is_diagonal, rise.ne(0).cast(x.dtype), abs(rise / run)))
    angle = select(_has_sign_bit(run), math.pi - acute, acute)
    return with_gradient(
        select(_has_sign_bit(rise), -angle, angle),
        (rise, lambda g: g * run / (rise * rise + run * run)),
        (run, lambda g: -g * rise / (rise * rise + run * run)),
    )


@operation("paddle.hypot")
def hypot(x: Floats, y: Floats) -> Tensor:
    return sqrt(x * x + y * y)


@operation("paddle.sinh")
def sinh(x: Floats) -> Tensor:
    half = (abs(x) * 0.5).apply("expm1")
    return with_slope(_odd(x, 0.5 * half * (half + 2) * (1 + 1 / ((half + 1) * (half + 1)))), x, lambda: cosh(x))


@operation("paddle.cosh")
def cosh(x: Floats) -> Tensor:
    half = exp(abs(x) * 0.5)
    return with_slope(0.5 * half * half + 0.5 / (half * half), x, lambda: sinh(x))


def _area(x: Tensor, excess: Tensor) -> Tensor:
    """log(1 + excess), where that is log(2x) for a huge x."""
    logarithm = select(x > _HUGE, x, excess).apply("log1p")
    return select(x > _HUGE, logarithm + math.log(2), logarithm)


@operation("paddle.asinh")
def asinh(x: Floats) -> Tensor:
    size, root = abs(x), sqrt(1 + x * x)
    return with_slope(_odd(x, _area(size, size + x * x / (1 + root))), x, lambda: 1 / root)


@operation("paddle.acosh")
def acosh(x: Floats) -> Tensor:
    root = sqrt(x - 1) * sqrt(x + 1)
    return with_slope(_area(x, x - 1 + root), x, lambda: 1 / sqrt(x * x - 1))


@operation("paddle.atanh")
def atanh(x: Floats) -> Tensor:
    size = abs(x)
    return with_slope(_odd(x, 0.5 * (2 * size / (1 - size)).apply("log1p")), x, lambda: 1 / (1 - x * x))
