"""Activations, and dropout that draws nothing."""

import math
from typing import Any

from astjit.ops.arguments import floating, shaped_like
from astjit.ops.builder import check, is_old_paddle
from astjit.ops.definitions.shapes import split
from astjit.ops.definitions.unary import clamp, exp, log, tanh
from astjit.ops.registry import Writes, after, argument, declare, first, operation, pure_form
from astjit.ops.scalars import pinned, single
from astjit.ops.tensors import Tensor, full, gated, select, with_gradient, with_slope


def _if_in_place(position: int) -> Writes:
    return lambda args, kwargs: first(args, kwargs) if argument(args, kwargs, position, "inplace") else []


def _flat_where(condition: Tensor, x: Tensor) -> Tensor:
    """`x`, with no gradient where an exponential of it may overflow, which would make NaN of a second derivative.

    Simplifying leaves nothing of this in a kernel.
    """
    return select(condition, x.detach(), x) if x.needs_grad else x


def _flat_far_left(x: Tensor) -> Tensor:
    return _flat_where(floating(x) < (-80 if x.dtype == "float32" else -700), x)


@operation("F.relu", "_legacy_C_ops.relu")
def relu(x: Tensor) -> Tensor:
    y = select(floating(x) > 0, x, 0)
    return with_gradient(y, (x, lambda g: gated(g, y > 0)))


@operation("F.relu6", "_legacy_C_ops.relu6")
def relu6(x: Tensor) -> Tensor:
    y = clamp(floating(x), 0, 6)
    return with_gradient(y, (x, lambda g: gated(g, (y > 0) & (y < 6))))


@operation("F.hardtanh")
def hardtanh(x: Tensor, min: Any = -1.0, max: Any = 1.0) -> Tensor:
    check(min <= max)
    low, high = single(min), single(max)
    return with_gradient(clamp(floating(x), low, high), (x, lambda g: gated(g, (x > low) & (x < high))))


@operation("F.hardsigmoid")
def hardsigmoid(x: Tensor, slope: Any = 0.1666667, offset: Any = 0.5) -> Tensor:
    y = clamp(floating(x) * single(slope) + single(offset), 0, 1)
    return with_gradient(y, (x, lambda g: gated(g, (y > 0) & (y < 1)) * single(slope)))


@operation("F.hardswish")
def hardswish(x: Tensor) -> Tensor:
    raised = floating(x) + 3

    def slope() -> Tensor:
        curved = gated((2 * x + 3) * (1 / 6), (raised > 0) & (raised < 6))
        return select(raised < 6, curved, curved + 1)

    return with_slope(clamp(raised, 0, 6) * x * (1 / 6), x, slope)


def _setting(number: Any, x: Tensor) -> Tensor:
    """A number that Paddle 3.3 keeps in double precision, and 3.2 in single."""
    return full((), number, "float32" if is_old_paddle() else floating(x).dtype).cast(floating(x).dtype)


@operation("F.leaky_relu", saves="operands")
def leaky_relu(x: Tensor, negative_slope: Any = 0.01) -> Tensor:
    rate = _setting(negative_slope, x)
    leaked = x * rate
    y = select(leaked > x if negative_slope < 1 else leaked < x, leaked, x)
    return with_slope(y, x, lambda: gated(rate, x < 0) + select(x >= 0, full((), 1, x.dtype), 0))


@operation("F.prelu", saves="operands")
def prelu(x: Tensor, weight: Tensor, data_format: str = "NCHW") -> Tensor:
    channels = 1 if data_format[1] == "C" else x.ndim - 1
    check(weight.size > 0 and weight.ndim <= 1)
    slope = weight.reshape(()) if weight.size == 1 else weight.resized(0, x.shape[channels]).along(channels, x.ndim)
    slope = slope.broadcast(x.shape)
    return with_gradient(
        select(floating(x) > 0, x, x * slope),
        (x, lambda g: select(x > 0, g, slope * g)),
        (slope, lambda g: select(x > 0, 0, x * g)),
    )


@operation("F.sigmoid", "_legacy_C_ops.sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    y = 1 / (1 + exp(-_flat_far_left(x)))
    return with_gradient(y, (x, lambda g: g * y * (1 - y)))


@operation("F.silu", writes=_if_in_place(1), saves="operands")
def silu(x: Tensor, inplace: bool = False) -> Tensor:
    check(not inplace)
    near = _flat_far_left(x)
    gate = sigmoid(near)
    return with_slope(x * gate, x, lambda: gate * (1 + near * exp(-near) * gate))


@operation("F.swish", saves="operands")
def swish(x: Tensor, inplace: bool = False) -> Tensor:
    check(not inplace)
    gate = sigmoid(x)
    return with_slope(x * gate, x, lambda: x * gate + gate * (1 - x * gate))


@operation("F.glu", sized_by=after(1), takes_none=True)
def glu(x: Tensor, axis: Any = -1) -> Tensor:
    value, gate = split(x, 2, axis)
    return value * sigmoid(gate)


@operation("F.swiglu")
def swiglu(x: Tensor, y: Tensor | None = None) -> Tensor:
    x, y = split(x, 2, -1) if y is None else (x, shaped_like(y, x))
    gate = sigmoid(x)
    return with_gradient(y * x * gate, (x, lambda g: g * y * gate * (1 + x - x * gate)), (y, lambda g: g * (x * gate)))


@operation("F.gelu", saves="operands")
def gelu(x: Tensor, approximate: Any = False) -> Tensor:
    approximate = {"tanh": True, "none": False}[approximate] if isinstance(approximate, str) else approximate
    rate, cubic = math.sqrt(2 / math.pi), 0.044715
    if approximate:
        step = tanh(rate * (floating(x) + cubic * (x * x * x)))
    else:
        step = (floating(x) * math.sqrt(0.5)).apply("erf")

    def slope() -> Tensor:
        bend = (1 - step * step) * (rate + 3 * cubic * rate * (x * x)) if approximate else rate * exp(-0.5 * (x * x))
        return 0.5 * (1 + step + x * bend)

    return with_slope(0.5 * x * (1 + step), x, slope)


@operation("F.softplus", saves="operands")
def softplus(x: Tensor, beta: Any = 1, threshold: Any = 20) -> Tensor:
    is_scaled = pinned(beta) != 1
    scaled = x * _setting(beta, x) if is_scaled else floating(x)
    is_linear = scaled > _setting(threshold, x)
    curved = log(1 + exp(_flat_where(is_linear, scaled)))
    y = select(is_linear, x, curved / _setting(beta, x) if is_scaled else curved)
    return with_gradient(y, (x, lambda g: select(is_linear, g, g * sigmoid(scaled))))


@operation("F.mish")
def mish(x: Tensor) -> Tensor:
    soft = softplus(x)
    gate = tanh(soft)
    return with_slope(x * gate, x, lambda: gate + x * (1 - gate * gate) * (1 - exp(-soft)))


def log_sigmoid_and_slope(x: Tensor) -> tuple[Tensor, Tensor]:
    shift = select(floating(x) < 0, -x, 0).detach()
    rest = exp(-x - shift)
    total = exp(-shift) + rest
    return -shift - log(total), rest / total


@operation("F.log_sigmoid")
def log_sigmoid(x: Tensor) -> Tensor:
    y, slope = log_sigmoid_and_slope(x)
    return with_slope(y, x, lambda: slope)


@operation("F.elu")
def elu(x: Tensor, alpha: Any = 1.0) -> Tensor:
    alpha = single(alpha)
    grown = exp(_flat_where(floating(x) > 0, x))
    y = select(x < 0, alpha * (grown - 1), x)
    if alpha > 0:
        return with_slope(y, x, lambda: select(y > 0, 1, y + alpha))
    return with_slope(y, x, lambda: select(x > 0, 1, alpha * grown))


@operation("F.celu")
def celu(x: Tensor, alpha: Any = 1.0) -> Tensor:
    check(alpha > 0)
    grown = exp(floating(x) / single(alpha))
    y = select(x < 0, single(alpha) * (grown - 1), x)
    return with_gradient(y, (x, lambda g: gated(g, x > 0) + gated(g * grown, x <= 0)))


@operation("F.selu")
def selu(x: Tensor, scale: Any = 1.0507009873554805, alpha: Any = 1.6732632423543772) -> Tensor:
    check(scale > 1 and alpha >= 0)
    scale, alpha = single(scale), single(alpha)
    y = scale * select(floating(x) <= 0, alpha * exp(_flat_where(x > 0, x)) - alpha, x)
    return with_slope(y, x, lambda: select(y <= 0, y + single(alpha * scale), scale))


@operation("F.softsign")
def softsign(x: Tensor) -> Tensor:
    damping = 1 + abs(floating(x))
    return with_slope(x / damping, x, lambda: 1 / (damping * damping))


operation("_legacy_C_ops.tanh", takes_none=True)(tanh)


@operation("F.tanhshrink")
def tanhshrink(x: Tensor) -> Tensor:
    bent = tanh(floating(x))
    return with_slope(x - bent, x, lambda: bent * bent)


@operation("F.dropout", random=True, writes=_if_in_place(4), saves="factors")
def dropout(
    x: Tensor,
    p: Any = 0.5,
    axis: Any = None,
    training: bool = True,
    inplace: bool = False,
    mode: str = "upscale_in_train",
) -> Tensor:
    check(not inplace and not isinstance(p, Tensor) and (p == 0 or (not training and 0 < p <= 1)))
    return floating(x) if mode == "upscale_in_train" else floating(x) * single(1 - single(p))


@operation("F.dropout2d", "F.dropout3d", random=True)
def dropout_channels(x: Tensor, p: Any = 0.5, training: bool = True, data_format: str = "NCHW") -> Tensor:
    return dropout(x, p, training=training)


declare("F", "hardshrink softshrink thresholded_relu")
declare("F", "maxout", sized_by=after(1))
declare("paddle.incubate.nn.functional", "swiglu")


@pure_form("F.dropout")
def masked(x: Tensor, mask: Tensor) -> Tensor:
    """Dropout, given the mask that `astjit.passes.draws` has had drawn."""
    return select(mask.eq(0), 0, x * mask)
