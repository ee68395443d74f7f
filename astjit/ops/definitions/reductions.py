"""Reductions, statistics, norms and scans."""

import math
from collections.abc import Sequence
from typing import Any

from astjit.ops.arguments import axes_of, axis_of, floating
from astjit.ops.builder import check, recorded_dtype
from astjit.ops.definitions.unary import exp, log, sign, sqrt
from astjit.ops.registry import LAYER, after, declare, operation
from astjit.ops.scalars import pinned, product, single
from astjit.ops.tensors import Tensor, emit, gated, require, with_slope


def finish(x: Tensor, axes: Sequence[int], keepdim: Any) -> Tensor:
    return x if keepdim else x.drop(*axes)


def reduce(op: str, x: Tensor, axis: Any, keepdim: Any) -> Tensor:
    axes = axes_of(axis, x.ndim)
    return finish(x.reduce(op, axes), axes, keepdim)


@operation("paddle.sum", sized_by=after(1), saves="nothing")
def sum_(x: Tensor, axis: Any = None, dtype: Any = None, keepdim: bool = False) -> Tensor:
    if isinstance(dtype, bool):  # sum(x, axis, keepdim)
        keepdim = dtype
    check(recorded_dtype() != "bool")
    check(not x.is_float or x.dtype == recorded_dtype() or x.size > 0)  # an empty sum is not converted
    return reduce("reduce_sum", x.cast(recorded_dtype()), axis, keepdim)


@operation("paddle.count_nonzero", sized_by=after(1))
def count_nonzero(x: Tensor, axis: Any = None, keepdim: bool = False) -> Tensor:
    return sum_(x.cast("bool"), axis, keepdim=keepdim)


@operation("paddle.prod", sized_by=after(1))
def prod(x: Tensor, axis: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    check(recorded_dtype() != "bool" and not x.needs_grad)  # eager's gradient is NaN at a zero
    return reduce("reduce_prod", x.cast(recorded_dtype()), axis, keepdim)


@operation("paddle.mean", sized_by=after(1), saves="nothing")
def mean(x: Tensor, axis: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    axes = axes_of(axis, x.ndim)
    return finish(floating(x.cast(recorded_dtype())).mean(axes), axes, keepdim)


def _register(op: str, names: str, on_bool: bool = False, **facts: Any) -> None:
    @operation(*(f"paddle.{name}" for name in names.split()), sized_by=after(1), **facts)
    def extremum(x: Tensor, axis: Any = None, keepdim: bool = False) -> Tensor:
        if x.ndim == 0:  # the gradient of NaN is NaN here too
            return extremum(x.reshape([1]), axis)
        return reduce(op, x.cast("bool") if on_bool else x, axis, keepdim)


_register("reduce_max", "max amax", saves="operands")
_register("reduce_min", "min amin", saves="operands")
_register("reduce_max", "any", on_bool=True)
_register("reduce_min", "all", on_bool=True)


def position(op: str, x: Tensor, axis: Any, keepdim: Any) -> Tensor:
    check(x.dtype != "bool")
    if axis is None:
        return x.reshape([x.size]).reduce(op, [0]).reshape([1] * x.ndim if keepdim else [])
    return reduce(op, x, axis_of(axis, x.ndim), keepdim)


@operation("paddle.argmax", sized_by=after(1))
def argmax(x: Tensor, axis: Any = None, keepdim: bool = False, dtype: Any = "int64") -> Tensor:
    return position("argmax", x, axis, keepdim).cast(recorded_dtype())


@operation("paddle.argmin", sized_by=after(1))
def argmin(x: Tensor, axis: Any = None, keepdim: bool = False, dtype: Any = "int64") -> Tensor:
    return position("argmin", x, axis, keepdim).cast(recorded_dtype())


def variance(x: Tensor, axis: Any, correction: Any, keepdim: Any) -> Tensor:
    axes = axes_of(axis, floating(x).ndim)
    freedom = product(x.shape[axis] for axis in axes) - correction
    check(freedom > 0 and x.size > 0)  # otherwise eager warns
    centred = x - x.mean(axes)
    return finish((centred * centred).sum(axes) / freedom, axes, keepdim)


@operation("paddle.var", sized_by=after(1), takes_none=True)
def var(x: Tensor, axis: Any = None, unbiased: Any = None, keepdim: bool = False, *, correction: Any = 1) -> Tensor:
    return variance(x, axis, correction if unbiased is None else int(bool(unbiased)), keepdim)


@operation("paddle.std", sized_by=after(1))
def std(x: Tensor, axis: Any = None, unbiased: Any = True, keepdim: bool = False) -> Tensor:
    return sqrt(var(x, axis, unbiased, keepdim))


@operation("paddle.logsumexp", sized_by=after(1))
def logsumexp(x: Tensor, axis: Any = None, keepdim: bool = False) -> Tensor:
    axes = axes_of(axis, floating(x).ndim)
    peak = x.detach().reduce("reduce_max", axes)
    y = log(exp(x - peak).sum(axes)) + peak
    return finish(with_slope(y, x, lambda: exp(x - y)), axes, keepdim)


def p_norm(x: Tensor, p: Any, axes: Sequence[int], epsilon: Any = 1e-12) -> Tensor:
    """Over one axis or all. The reduced axes stay. `epsilon` is added to the divisor of the gradient."""
    p, epsilon = pinned(p), single(epsilon)
    check(floating(x).ndim > 0)
    if p == 1:
        return with_slope(abs(x).sum(axes), x, lambda: sign(x) * (1 / (1 + epsilon)))
    if p == math.inf:
        require(x.eq(x))  # whether Paddle passes over a NaN depends on its place
        largest = abs(x).reduce("reduce_max", axes)
        return with_slope(largest, x, lambda: gated(sign(x), abs(x).eq(largest)))  # ties do not share
    check(p == 2)
    length = sqrt((x * x).sum(axes))
    return with_slope(length, x, lambda: x * (1 / (length + epsilon)))


@operation("paddle.linalg.vector_norm", sized_by=after(1), calls=LAYER)
def vector_norm(x: Tensor, p: Any = 2.0, axis: Any = None, keepdim: bool = False) -> Tensor:
    axes = axes_of(axis, x.ndim)
    check(axis is None or len(axes) == 1)
    return finish(p_norm(x, p, axes), axes, keepdim)


@operation("paddle.norm", sized_by=after(1), calls=LAYER)
def norm(x: Tensor, p: Any = None, axis: Any = None, keepdim: bool = False) -> Tensor:
    return vector_norm(x, 2 if p is None or (isinstance(p, str) and p == "fro") else p, axis, keepdim)


def running_sum(x: Tensor, axis: Any) -> Tensor:
    if axis is None:
        x, axis = x.reshape([x.size]), 0
    check(x.dtype != "bool")
    return emit("cumsum", [x], x.dtype, x.shape, axis=axis_of(axis, x.ndim))


@operation("paddle.cumsum", sized_by=after(1))
def cumsum(x: Tensor, axis: Any = None, dtype: Any = None) -> Tensor:
    return running_sum(x.cast(recorded_dtype()), axis)


declare("paddle", "reduce_as")
declare("paddle", "cummax cummin cumprod logcumsumexp nanmean nansum trace", sized_by=after(1))
declare("paddle", "cumulative_trapezoid trapezoid", sized_by=(3, "axis"))
declare("_C_ops", "squared_l2_norm")
declare("_C_ops", "norm", sized_by=after(1))
