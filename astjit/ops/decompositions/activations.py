"""Activations, softmax, attention, and dropout that draws nothing."""

import math
from typing import Any

from astjit.ops.builder import check, decomposes, recorded_dtype
from astjit.ops.decompositions.arguments import axis_of, floating
from astjit.ops.decompositions.linear import matmul
from astjit.ops.decompositions.shapes import offsets, repeat_along, split
from astjit.ops.decompositions.unary import clamp, exp, log, tanh
from astjit.ops.scalars import pinned, same, single
from astjit.ops.tensors import Tensor, full, select, with_gradient

LOWEST_LOGIT = -64.0  # Paddle raises to this whatever is further below the largest logit


@decomposes("F.relu", "_legacy_C_ops.relu")
def relu(x: Tensor) -> Tensor:
    return select(floating(x) > 0, x, 0)


@decomposes("F.relu6", "_legacy_C_ops.relu6")
def relu6(x: Tensor) -> Tensor:
    return clamp(floating(x), 0, 6, slope_at_bounds=False)


@decomposes("F.hardtanh")
def hardtanh(x: Tensor, min: Any = -1.0, max: Any = 1.0) -> Tensor:
    check(min <= max)
    return clamp(floating(x), single(min), single(max), slope_at_bounds=False)


@decomposes("F.hardsigmoid")
def hardsigmoid(x: Tensor, slope: Any = 0.1666667, offset: Any = 0.5) -> Tensor:
    return clamp(floating(x) * single(slope) + single(offset), 0, 1, slope_at_bounds=False)


@decomposes("F.hardswish")
def hardswish(x: Tensor) -> Tensor:
    return relu6(floating(x) + 3) * x * (1 / 6)


@decomposes("F.leaky_relu")
def leaky_relu(x: Tensor, negative_slope: Any = 0.01) -> Tensor:
    return select(floating(x) >= 0, x, x * negative_slope)


@decomposes("F.prelu")
def prelu(x: Tensor, weight: Tensor, data_format: str = "NCHW") -> Tensor:
    channels = 1 if data_format[1] == "C" else x.ndim - 1
    slope = weight.reshape(()) if weight.size == 1 else weight.along(channels, x.ndim)
    return select(floating(x) > 0, x, x * slope)


@decomposes("F.sigmoid", "_legacy_C_ops.sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    y = 1 / (1 + exp(-floating(x)))
    return with_gradient(y, (x, lambda g: g * y * (1 - y)))  # the derived one is inf / inf where `exp` overflows


@decomposes("F.silu", "F.swish")
def silu(x: Tensor, inplace: bool = False) -> Tensor:
    check(not inplace)
    return x * sigmoid(x)


@decomposes("F.glu")
def glu(x: Tensor, axis: Any = -1) -> Tensor:
    value, gate = split(x, 2, axis)
    return value * sigmoid(gate)


@decomposes("F.swiglu")
def swiglu(x: Tensor, y: Tensor | None = None) -> Tensor:
    gate, value = split(x, 2, -1) if y is None else (x, y)
    return silu(gate) * value


@decomposes("F.gelu")
def gelu(x: Tensor, approximate: Any = False) -> Tensor:
    approximate = {"tanh": True, "none": False}[approximate] if isinstance(approximate, str) else approximate
    if approximate:
        return 0.5 * floating(x) * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return 0.5 * floating(x) * (1 + (x * math.sqrt(0.5)).apply("erf"))


@decomposes("F.softplus")
def softplus(x: Tensor, beta: Any = 1, threshold: Any = 20) -> Tensor:
    is_scaled = pinned(beta) != 1
    scaled = floating(x) * beta if is_scaled else floating(x)
    is_linear = scaled > threshold
    curved = exp(select(is_linear, 0, scaled)).apply("log1p")
    return select(is_linear, x, curved / beta if is_scaled else curved)


@decomposes("F.mish")
def mish(x: Tensor) -> Tensor:
    return x * tanh(softplus(x))


@decomposes("F.log_sigmoid")
def log_sigmoid(x: Tensor) -> Tensor:
    shift = select(floating(x) < 0, -x, 0).detach()
    return -shift - log(exp(-shift) + exp(-x - shift))


def _exponential_unit(x: Tensor, scale: float, rate: float = 1.0) -> Tensor:
    is_linear = floating(x) > 0
    negative = select(is_linear, 0, x)
    return select(is_linear, x, scale * (exp(negative if rate == 1 else negative / rate) - 1))


@decomposes("F.elu")
def elu(x: Tensor, alpha: Any = 1.0) -> Tensor:
    return _exponential_unit(x, single(alpha))


@decomposes("F.celu")
def celu(x: Tensor, alpha: Any = 1.0) -> Tensor:
    check(alpha > 0)
    return _exponential_unit(x, single(alpha), single(alpha))


@decomposes("F.selu")
def selu(x: Tensor, scale: Any = 1.0507009873554805, alpha: Any = 1.6732632423543772) -> Tensor:
    return single(scale) * elu(x, alpha)


@decomposes("F.softsign")
def softsign(x: Tensor) -> Tensor:
    return floating(x) / (1 + abs(x))


decomposes("_legacy_C_ops.tanh")(tanh)


@decomposes("F.tanhshrink")
def tanhshrink(x: Tensor) -> Tensor:
    return x - tanh(floating(x))


def peak_of(logits: Tensor, axis: int) -> Tensor:
    """Softmax does not depend on what is subtracted from a row, so this takes no part in the gradient."""
    return floating(logits).detach().reduce("reduce_max", [axis])


def floored(shifted: Tensor) -> Tensor:
    return select(shifted < LOWEST_LOGIT, LOWEST_LOGIT, shifted)


@decomposes("F.softmax", "paddle.softmax")
def softmax(x: Tensor, axis: Any = -1, dtype: Any = None) -> Tensor:
    axis = axis_of(axis, x.ndim)
    x = x if dtype is None else x.cast(recorded_dtype())
    peak = peak_of(x, axis)
    if x.dtype == "float32" and axis == x.ndim - 1:
        # Where a row fills whole vectors, Paddle's floor also takes the NaN of -inf - -inf: a masked row is uniform.
        fills_vectors = full(peak.shape, x.shape[axis] % 8, "int64").eq(0)
        peak = select(fills_vectors & peak.eq(-math.inf), 0, peak)
    weights = exp(floored(x - peak))
    y = weights * (1 / weights.sum([axis]))
    return with_gradient(y, (x, lambda g: y * (g - (g * y).sum([axis]))))


@decomposes("F.log_softmax")
def log_softmax(x: Tensor, axis: Any = -1, dtype: Any = None) -> Tensor:
    axis = axis_of(axis, x.ndim)
    x = x if dtype is None else x.cast(recorded_dtype())
    shifted = floored(x - peak_of(x, axis))
    y = shifted - log(exp(shifted).sum([axis]))
    return with_gradient(y, (x, lambda g: g - exp(y) * g.sum([axis])))  # eager's takes no notice of the floor


@decomposes("F.dropout")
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


@decomposes("F.dropout2d", "F.dropout3d")
def dropout_channels(x: Tensor, p: Any = 0.5, training: bool = True, data_format: str = "NCHW") -> Tensor:
    return dropout(x, p, training=training)


@decomposes("F.scaled_dot_product_attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    training: bool = True,
    backend: None = None,
    scale: Any = None,
    enable_gqa: bool = True,
) -> Tensor:
    check(backend is None and query.ndim == 4 and (not training or dropout_p == 0))
    query, key, value = (x.transpose([0, 2, 1, 3]) for x in (query, key, value))
    if not same(query.shape[1], key.shape[1]):
        group = pinned(query.shape[1]) // pinned(key.shape[1])
        key, value = (repeat_along(x, 1, group, each=True) for x in (key, value))
    scores = matmul(query * (scale or pinned(query.shape[-1]) ** -0.5), key, transpose_y=True)
    if is_causal:
        scores = scores + (offsets(scores) > 0).cast(scores.dtype) * -1e4
    elif attn_mask is not None and attn_mask.dtype == "bool":
        scores = scores + select(attn_mask, full((), 0, scores.dtype), -math.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask
    return matmul(softmax(scores), value).transpose([0, 2, 1, 3])
