"""Activation functions."""

import math
from typing import Any, Literal

from astjit.ops.arguments import Floats, Off
from astjit.ops.builder import check, is_old_paddle
from astjit.ops.definitions.shapes import split
from astjit.ops.definitions.unary import clamp, exp, log, tanh
from astjit.ops.registry import after, declare, first_if, operation
from astjit.ops.scalars import Number, single
from astjit.ops.tensors import Tensor, full, gated, select, with_gradient, with_slope


def _flat_where(condition: Tensor, x: Tensor) -> Tensor:
    """`x`, with no gradient where an exponential of it may overflow, which would make NaN of a second derivative.

    Simplifying leaves nothing of this in a kernel.
    """
    return select(condition, x.detach(), x) if x.needs_grad else x


def _flat_far_left(x: Tensor) -> Tensor:
    return _flat_where(x < (-80 if x.dtype == "float32" else -700), x)


@operation("F.relu", "_legacy_C_ops.relu")
def relu(x: Floats) -> Tensor:
    y = select(x > 0, x, 0)
    return with_gradient(y, (x, lambda g: gated(g, y > 0)))


@operation("F.relu6", "_legacy_C_ops.relu6")
def relu6(x: Floats) -> Tensor:
    y = clamp(x, 0, 6)
    return with_gradient(y, (x, lambda g: gated(g, (y > 0) & (y < 6))))


@operation("F.hardtanh")
def hardtanh(x: Floats, min: float = -1.0, max: float = 1.0) -> Tensor:
    check(min <= max, "`min` is above `max`")
    low, high = single(min), single(max)
    return with_gradient(clamp(x, low, high), (x, lambda g: gated(g, (x > low) & (x < high))))


@operation("F.hardsigmoid")
def hardsigmoid(x: Floats, slope: float = 0.1666667, offset: float = 0.5) -> Tensor:
    y = clamp(x * single(slope) + single(offset), 0, 1)
    return with_gradient(y, (x, lambda g: gated(g, (y > 0) & (y < 1)) * single(slope)))


@operation("F.hardswish")
def hardswish(x: Floats) -> Tensor:
    raised = x + 3

    def slope() -> Tensor:
        curved = gated((2 * x + 3) * (1 / 6), (raised > 0) & (raised < 6))
        return select(raised < 6, curved, curved + 1)

    return with_slope(clamp(raised, 0, 6) * x * (1 / 6), x, slope)


def _setting(number: Any, x: Tensor) -> Tensor:
    """A number as a tensor of the dtype of `x`. Paddle 3.3 keeps it in double precision, and 3.2 in single."""
    return full((), number, "float32" if is_old_paddle() else x.dtype).cast(x.dtype)


@operation("F.leaky_relu", saves="operands")
def leaky_relu(x: Floats, negative_slope: Number = 0.01) -> Tensor:
    rate = _setting(negative_slope, x)
    leaked = x * rate
    y = select(leaked > x if negative_slope < 1 else leaked < x, leaked, x)
    return with_slope(y, x, lambda: gated(rate, x < 0) + select(x >= 0, full((), 1, x.dtype), 0))


@operation("F.prelu", saves="operands")
def prelu(x: Floats, weight: Tensor, data_format: str = "NCHW") -> Tensor:
    channels = 1 if data_format[1] == "C" else x.ndim - 1
    check(weight.size > 0 and weight.ndim <= 1, "`weight` is not a vector")
    slope = weight.reshape(()) if weight.size == 1 else weight.resized(0, x.shape[channels]).along(channels, x.ndim)
    slope = slope.broadcast(x.shape)
    return with_gradient(
        select(x > 0, x, x * slope),
        (x, lambda g: select(x > 0, g, slope * g)),
        (slope, lambda g: select(x > 0, 0, x * g)),
    )


@operation("F.sigmoid", "_legacy_C_ops.sigmoid")
def sigmoid(x: Floats) -> Tensor:
    y = 1 / (1 + exp(-_flat_far_left(x)))
    return with_gradient(y, (x, lambda g: g * y * (1 - y)))


@operation("F.silu", writes=first_if(1, "inplace"), saves="operands")
def silu(x: Floats, inplace: Off = False) -> Tensor:
    near = _flat_far_left(x)
    gate = sigmoid(near)
    return with_slope(x * gate, x, lambda: gate * (1 + near * exp(-near) * gate))


@operation("F.swish", saves="operands")
def swish(x: Floats) -> Tensor:
    gate = sigmoid(x)
    return with_slope(x * gate, x, lambda: x * gate + gate * (1 - x * gate))


@operation("F.glu", sized_by=after(1), takes_none=True)
def glu(x: Floats, axis: int = -1) -> Tensor:
    value, gate = split(x, 2, axis)
    return value * sigmoid(gate)


@operation("F.swiglu", "paddle.incubate.nn.functional.swiglu")
def swiglu(x: Floats, y: Tensor | None = None) -> Tensor:
    x, y = split(x, 2, -1) if y is None else (x, y.shaped(x.shape))
    gate = sigmoid(x)
    return with_gradient(y * x * gate, (x, lambda g: g * y * gate * (1 + x - x * gate)), (y, lambda g: g * (x * gate)))


@operation("F.gelu", saves="operands")
def gelu(x: Floats, approximate: Literal[False, True, "none", "tanh"] = False) -> Tensor:
    approximate = approximate in (True, "tanh")
    rate, cubic = math.sqrt(2 / math.pi), 0.044715
    step = tanh(rate * (x + cubic * (x * x * x))) if approximate else (x * math.sqrt(0.5)).apply("erf")

    def slope() -> Tensor:
        bend = (1 - step * step) * (rate + 3 * cubic * rate * (x * x)) if approximate else rate * exp(-0.5 * (x * x))
        return 0.5 * (1 + step + x * bend)

    return with_slope(0.5 * x * (1 + step), x, slope)


@operation("F.softplus", saves="operands")
def softplus(x: Floats, beta: float = 1, threshold: Number = 20) -> Tensor:
    scaled = x if beta == 1 else x * _setting(beta, x)
    is_linear = scaled > _setting(threshold, x)
    curved = log(1 + exp(_flat_where(is_linear, scaled)))
    y = select(is_linear, x, curved if beta == 1 else curved / _setting(beta, x))
    return with_gradient(y, (x, lambda g: select(is_linear, g, g * sigmoid(scaled))))


@operation("F.mish")
def mish(x: Floats) -> Tensor:
    soft = softplus(x)
    gate = tanh(soft)
    return with_slope(x * gate, x, lambda: gate + x * (1 - gate * gate) * (1 - exp(-soft)))


def log_sigmoid_and_slope(x: Tensor) -> tuple[Tensor, Tensor]:
    """The logarithm of the sigmoid, and its derivative."""
    shift = select(x < 0, -x, 0).detach()
    rest = exp(-x - shift)
    total = exp(-shift) + rest
    return -shift - log(total), rest / total


@operation("F.log_sigmoid")
def log_sigmoid(x: Floats) -> Tensor:
    y, slope = log_sigmoid_and_slope(x)
    return with_slope(y, x, lambda: slope)


@operation("F.elu")
def elu(x: Floats, alpha: float = 1.0) -> Tensor:
    alpha = single(alpha)
    grown = exp(_flat_where(x > 0, x))
    y = select(x < 0, alpha * (grown - 1), x)
    if alpha > 0:
        return with_slope(y, x, lambda: select(y > 0, 1, y + alpha))
    return with_slope(y, x, lambda: select(x > 0, 1, alpha * grown))


@operation("F.celu")
def celu(x: Floats, alpha: float = 1.0) -> Tensor:
    check(alpha > 0, "`alpha` is not positive")
    grown = exp(x / single(alpha))
    y = select(x < 0, single(alpha) * (grown - 1), x)
    return with_gradient(y, (x, lambda g: gated(g, x > 0) + gated(g * grown, x <= 0)))


@operation("F.selu")
def selu(x: Floats, scale: float = 1.0507009873554805, alpha: float = 1.6732632423543772) -> Tensor:
    check(scale > 1 and alpha >= 0, "`scale` or `alpha` is out of range")
    scale, alpha = single(scale), single(alpha)
    y = scale * select(x <= 0, alpha * exp(_flat_where(x > 0, x)) - alpha, x)
    return with_slope(y, x, lambda: select(y <= 0, y + single(alpha * scale), scale))


@operation("F.softsign")
def softsign(x: Floats) -> Tensor:
    damping = 1 + abs(x)
    return with_slope(x / damping, x, lambda: 1 / (damping * damping))


@operation("F.tanhshrink")
def tanhshrink(x: Floats) -> Tensor:
    bent = tanh(x)
    return with_slope(x - bent, x, lambda: bent * bent)


@operation("F.softshrink", saves="operands")
def softshrink(x: Floats, threshold: float = 0.5) -> Tensor:
    width = single(threshold)
    y = gated(x - width, x > width) + gated(x + width, x < -width)
    return with_gradient(y, (x, lambda g: gated(g, abs(x) > width)))


declare("F", "hardshrink thresholded_relu")
declare("F", "maxout", sized_by=after(1))
