"""Batch, layer, group and instance normalisation, and scaling by a norm."""

import math
from collections.abc import Sequence
from typing import Any

from astjit.ir.graph import Node, Value
from astjit.ops.arguments import Floats, axis_of, integers
from astjit.ops.builder import check, is_old_paddle
from astjit.ops.definitions.reductions import p_norm
from astjit.ops.definitions.shapes import reshape_to
from astjit.ops.definitions.unary import clip, sqrt
from astjit.ops.registry import LAYER, after, argument, declare, operation, pure_form
from astjit.ops.scalars import Number, product, single
from astjit.ops.tensors import Tensor, elementwise, full, select, with_gradient

_NORM = {"saves": "operands", "calls": LAYER}


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance."""
    check(x.size > 0, "its operand is empty")
    mean = x.mean(axes)
    centred = x - mean
    return mean, (centred * centred).mean(axes)


def standardized(x: Tensor, axes: Sequence[int], epsilon: Any, weight: Tensor | None = None) -> Tensor:
    """`x` with mean 0 and variance 1 over the axes, times `weight`.

    The weight is the same all along the axes, so that the two gradients share their sums.
    """
    check(single(epsilon) < math.inf, "`epsilon` is infinite")
    mean, variance = moments(x, axes)
    centred, inverse = x - mean, 1 / sqrt(variance + single(epsilon))
    scale = inverse if weight is None else inverse * weight
    y = centred * scale

    def of_x(g: Tensor) -> Tensor:
        unit = y if weight is None else centred * inverse
        return scale * (g - g.mean(axes) - unit * (g * unit).mean(axes))

    if weight is None:
        return with_gradient(y, (x, of_x))
    return with_gradient(y, (x, of_x), (weight, lambda g: (g * (centred * inverse)).sum(axes)))


def per_channel(vector: Tensor, x: Tensor, axis: int) -> Tensor:
    """Lay a vector along the channel axis of `x`."""
    return vector.shaped([x.shape[axis]]).along(axis, x.ndim)


def affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, axis: int) -> Tensor:
    """Scale and shift each channel."""
    if weight is not None:
        x = x * per_channel(weight, x, axis)
    return x if bias is None else x + per_channel(bias, x, axis)


def _check_trained_together(weight: Tensor | None, bias: Tensor | None) -> None:
    is_alike = (weight is not None and weight.needs_grad) == (bias is not None and bias.needs_grad)
    check(is_alike, "only one of weight and bias is trained, and Paddle gives it no gradient")


def _by_statistics(
    x: Tensor, mean: Tensor, inverse: Tensor, weight: Tensor | None, bias: Tensor | None, axis: int
) -> Tensor:
    """Normalise by given statistics, in one product and one sum.

    The weight's gradient is taken about the mean, or it would be a difference of sums.
    """
    scale = inverse if weight is None else weight * inverse
    y = affine(x, scale, (0 if bias is None else bias) - mean * scale, axis)
    if weight is None or bias is None or not weight.needs_grad:
        return y

    def summed(terms: Tensor) -> Tensor:
        return terms.sum(other for other in range(x.ndim) if other != axis).reshape(weight.shape)

    return with_gradient(
        y,
        (x, lambda g: g * per_channel(scale, x, axis)),
        (weight, lambda g: summed(g * (x - per_channel(mean, x, axis))) * inverse),
        (bias, summed),
    )


def _running_statistics(args: Sequence[Any], kwargs: Any) -> Sequence[Any]:
    frozen = argument(args, kwargs, 9, "use_global_stats")
    updates = argument(args, kwargs, 5, "training", False) if frozen is None else not frozen
    return [argument(args, kwargs, 1, "running_mean"), argument(args, kwargs, 2, "running_var")] if updates else []


@operation("F.batch_norm", writes=_running_statistics, keeps_statistics=True, **_NORM)
def batch_norm(
    x: Floats,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: Any = 0.9,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
    use_global_stats: bool | None = None,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Where it would update the running statistics, it gives their new values too."""
    axis = axis_of(1 if data_format[1] == "C" else -1, x.ndim)
    running_mean, running_var = (each.detach().shaped([x.shape[axis]]) for each in (running_mean, running_var))
    weight, bias = (None if each is None else each.shaped([x.shape[axis]]) for each in (weight, bias))
    _check_trained_together(weight, bias)
    if not training if use_global_stats is None else use_global_stats:
        return _by_statistics(x, running_mean, 1 / sqrt(running_var + single(epsilon)), weight, bias, axis)
    check(training or not x.needs_grad, "Paddle differentiates it as if it had used the running statistics")
    axes = [other for other in range(x.ndim) if other != axis]
    check(product(x.shape[other] for other in axes) > 1, "Paddle passes a single sample unchanged")
    y = standardized(x, axes, epsilon, None if weight is None else per_channel(weight, x, axis))
    mean, variance = (moment.detach().reshape([x.shape[axis]]) for moment in moments(x, axes))
    kept = single(momentum)
    return (
        affine(y, None, bias, axis),
        running_mean * kept + mean * (1 - kept),
        running_var * kept + variance * (1 - kept),
    )


@operation("F.layer_norm", **_NORM)
def layer_norm(
    x: Floats, normalized_shape: Any, weight: Tensor | None = None, bias: Tensor | None = None, epsilon: float = 1e-5
) -> Tensor:
    check(weight is None or weight.needs_grad or not x.needs_grad, "Paddle leaves a frozen weight out of the gradient")
    sizes = integers(normalized_shape)
    first = axis_of(-len(sizes), x.ndim)
    x = standardized(x.shaped([*x.shape[:first], *sizes]), range(first, x.ndim), epsilon)
    if weight is not None:
        x = x * reshape_to(weight, sizes)
    return x if bias is None else x + reshape_to(bias, sizes)


@operation("F.instance_norm", **_NORM)
def instance_norm(
    x: Floats,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: Any = True,
    momentum: Any = 0.9,
    epsilon: float = 1e-5,
    data_format: Any = "NCHW",
) -> Tensor:
    """Paddle takes no notice of the statistics or of the format."""
    check(x.ndim > 2, "its operand has no spatial axis")
    check(x.needs_grad or weight is None or not weight.needs_grad, "Paddle's backward raises if `x` is not trained")
    _check_trained_together(weight, bias)
    gain = None if weight is None else per_channel(weight, x, 1).broadcast([*x.shape[:2], *[1] * (x.ndim - 2)])
    return affine(standardized(x, range(2, x.ndim), epsilon, gain), None, bias, 1)


@operation("F.group_norm", **_NORM)
def group_norm(
    x: Floats,
    num_groups: int,
    epsilon: float = 1e-5,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    data_format: str = "NCHW",
) -> Tensor:
    check(type(epsilon) is float, "`epsilon` is not a float")  # Paddle takes anything else there for the weight
    check(data_format[1] == "C" and x.ndim > 1, "its channels are not its second axis")
    groups = reshape_to(x, [x.shape[0], num_groups, -1, *x.shape[2:]])
    axes = range(2, groups.ndim)
    by_group = [1, *groups.shape[1:3], *[1] * (x.ndim - 2)]
    gain = full((), 1, x.dtype) if weight is None else per_channel(weight, x, 1).reshape(by_group)
    shift = full((), -0.0, x.dtype) if bias is None else per_channel(bias, x, 1).reshape(by_group)
    check(weight is not None or not x.needs_grad, "without a weight, Paddle leaves a term out of the gradient")
    mean, variance = moments(groups, axes)
    inverse = 1 / sqrt(variance + (single(epsilon) if is_old_paddle() else epsilon))
    y = (groups - mean) * inverse * gain + shift

    # Paddle finds the standardised values from the result, so in a channel whose weight is zero it finds zeros.
    def scaled() -> Tensor:
        return y - shift

    def unit() -> Tensor:
        return scaled() / select(gain.eq(0), 1, gain)

    return with_gradient(
        y,
        (groups, lambda g: inverse * (g * gain - unit() * (g * scaled()).mean(axes) - (g * gain).mean(axes))),
        (gain.broadcast(y.shape), lambda g: g * unit()),
        (shift.broadcast(y.shape), lambda g: g),
    ).reshape(x.shape)


@operation("F.normalize", takes_none=True, calls=LAYER)
def normalize(x: Floats, p: float = 2, axis: int = 1, epsilon: float = 1e-12) -> Tensor:
    return x / elementwise("maximum", p_norm(x, p, [axis_of(axis, x.ndim)], epsilon), epsilon)


@operation("F.cosine_similarity", sized_by=after(2), takes_none=True)
def cosine_similarity(x1: Floats, x2: Floats, axis: int = 1, epsilon: Number = 1e-8) -> Tensor:
    axis = axis_of(axis, x1.ndim)
    check(x1.ndim == x2.ndim and x1.shape[axis] == x2.shape[axis] > 0, "its operands differ in rank or along `axis`")
    squares = (x1 * x1).sum([axis]) * (x2 * x2).sum([axis])
    return ((x1 * x2).sum([axis]) / sqrt(clip(squares, min=epsilon * epsilon))).drop(axis)


def _kernel_statistics(args: Sequence[Any], kwargs: Any) -> Sequence[Any]:
    is_test, use_global_stats, trainable_statistics = args[5], args[9], args[10]
    return [] if use_global_stats or (is_test and not trainable_statistics) else args[1:3]


def _as_functional(node: Node, used: set[Value]) -> None:
    """Respell the kernel as `F.batch_norm`. `nn.BatchNorm` calls it, and drops all but the first result."""
    *tensors, is_test, momentum, epsilon, layout, use_global_stats, trainable_statistics = node.args
    is_plain = all(type(flag) is bool for flag in (is_test, use_global_stats)) and trainable_statistics is False
    if is_plain and layout in ("NCHW", "NHWC") and used.isdisjoint(node.results[1:]):
        node.op, node.callee, node.result = "F.batch_norm", "", node.results[0]
        node.args = (*tensors, not (is_test or use_global_stats), momentum, epsilon, layout)


pure_form("F.batch_norm")(batch_norm)
declare("paddle", "renorm")
declare("F", "local_response_norm")
declare("_C_ops", "clip_by_norm spectral_norm")
declare("_C_ops", "batch_norm", writes=_kernel_statistics, keeps_statistics=True, respell=_as_functional)
