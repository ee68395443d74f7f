"""Reductions, statistics, norms, distances, running sums and differences."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

from astjit.ops.arguments import Converted, Floats, Real, axes_of, axis_of, flat_unless, is_constant, numeric
from astjit.ops.blends import weighted_samples
from astjit.ops.builder import check, recorded_dtype
from astjit.ops.definitions.unary import exp, log, sign, sqrt
from astjit.ops.registry import LAYER, after, declare, operation
from astjit.ops.scalars import Number, pinned, product, python_number, single
from astjit.ops.tensors import Tensor, elementwise, emit, gated, require, with_slope


def finish(x: Tensor, axes: Sequence[int], keepdim: Any) -> Tensor:
    """Drop the reduced axes, unless they are to be kept."""
    return x if keepdim else x.drop(*axes)


def reduce(op: str, x: Tensor, axis: Any, keepdim: Any) -> Tensor:
    axes = axes_of(axis, x.ndim)
    return finish(x.reduce(op, axes), axes, keepdim)


@operation("paddle.sum", sized_by=after(1), saves="nothing")
def sum_(x: Tensor, axis: Any = None, dtype: Any = None, keepdim: bool = False) -> Tensor:
    if isinstance(dtype, bool):  # sum(x, axis, keepdim)
        keepdim = dtype
    check(not x.is_float or x.dtype == recorded_dtype() or x.size > 0, "Paddle does not convert an empty sum")
    terms, axes = numeric(x.cast(recorded_dtype())), axes_of(axis, x.ndim)
    blended = weighted_samples(terms, axes)
    return finish(terms.sum(axes) if blended is None else blended, axes, keepdim)


@operation("paddle.count_nonzero", sized_by=after(1))
def count_nonzero(x: Tensor, axis: Any = None, keepdim: bool = False) -> Tensor:
    return sum_(x.cast("bool"), axis, keepdim=keepdim)


@operation("paddle.prod", sized_by=after(1))
def prod(x: Converted, axis: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    check(not x.needs_grad, "it has a gradient, which in Paddle is NaN at a zero")
    return reduce("reduce_prod", numeric(x), axis, keepdim)


@operation("paddle.mean", sized_by=after(1), saves="nothing")
def mean(x: Real, axis: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    axes = axes_of(axis, x.ndim)
    return finish(x.mean(axes), axes, keepdim)


def extremum(op: str, x: Converted, axis: Any = None, keepdim: bool = False) -> Tensor:
    if x.ndim == 0:  # the gradient of NaN is NaN here too
        return extremum(op, x.reshape([1]), axis)
    return reduce(op, x, axis, keepdim)


def position(op: str, x: Tensor, axis: int | None = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    """`argmax` or `argmin`."""
    found = reduce(op, *flat_unless(numeric(x), axis), keepdim).cast(recorded_dtype())
    return found.reshape([1] * x.ndim) if axis is None and keepdim else found


for _end, _test in {"max": "any", "min": "all"}.items():
    _extremum = partial(extremum, f"reduce_{_end}")
    operation(f"paddle.{_end}", f"paddle.a{_end}", sized_by=after(1), saves="operands")(_extremum)
    operation(f"paddle.{_test}", sized_by=after(1))(_extremum)
    operation(f"paddle.arg{_end}", sized_by=after(1))(partial(position, f"arg{_end}"))


@operation("paddle.var", sized_by=after(1), takes_none=True)
def var(
    x: Floats, axis: Any = None, unbiased: bool | None = None, keepdim: bool = False, *, correction: Number = 1
) -> Tensor:
    axes = axes_of(axis, x.ndim)
    freedom = product(x.shape[axis] for axis in axes) - (correction if unbiased is None else int(unbiased))
    check(freedom > 0 and x.size > 0, "it has no degree of freedom, of which eager warns")
    centred = x - x.mean(axes)
    return finish((centred * centred).sum(axes) / freedom, axes, keepdim)


@operation("paddle.std", sized_by=after(1))
def std(x: Floats, axis: Any = None, unbiased: bool | None = True, keepdim: bool = False) -> Tensor:
    return sqrt(var(x, axis, unbiased, keepdim))


@operation("paddle.logsumexp", sized_by=after(1))
def logsumexp(x: Floats, axis: Any = None, keepdim: bool = False) -> Tensor:
    axes = axes_of(axis, x.ndim)
    peak = x.detach().reduce("reduce_max", axes)
    y = log(exp(x - peak).sum(axes)) + peak
    return finish(with_slope(y, x, lambda: exp(x - y)), axes, keepdim)


def p_norm(x: Tensor, p: Any, axes: Sequence[int], epsilon: Any = 1e-12) -> Tensor:
    """The norm over one axis or all, which stay. `epsilon` is added to the divisor of the gradient."""
    p, epsilon = pinned(python_number(p)), single(epsilon)
    check(x.ndim > 0, "its operand has no axes")
    check(epsilon >= 0, "`epsilon` is negative")
    if p == 1:
        return with_slope(abs(x).sum(axes), x, lambda: sign(x) * (1 / (1 + epsilon)))
    if p == math.inf:
        require(x.eq(x))  # whether Paddle passes over a NaN depends on its place
        largest = abs(x).reduce("reduce_max", axes)
        return with_slope(largest, x, lambda: gated(sign(x), abs(x).eq(largest)))  # ties do not share
    check(p == 2, "`p` is not 1, 2 or infinity")
    length = sqrt((x * x).sum(axes))
    return with_slope(length, x, lambda: x * (1 / (length + epsilon)))


@operation("paddle.norm", "paddle.linalg.vector_norm", sized_by=after(1), calls=LAYER)
def norm(x: Floats, p: Any = None, axis: Any = None, keepdim: bool = False) -> Tensor:
    axes = axes_of(axis, x.ndim)
    check(axis is None or len(axes) == 1, "it is a norm over several axes")
    return finish(p_norm(x, 2 if is_constant(p, None, "fro") else p, axes), axes, keepdim)


@operation("F.pairwise_distance")
def pairwise_distance(x: Floats, y: Floats, p: float = 2.0, epsilon: float = 1e-6, keepdim: bool = False) -> Tensor:
    gaps = x - y + epsilon
    last = [axis_of(-1, gaps.ndim)]
    return finish(p_norm(gaps, p, last, epsilon=0.0), last, keepdim)


@operation("paddle.cumsum", sized_by=after(1))
def cumsum(x: Converted, axis: int | None = None, dtype: Any = None) -> Tensor:
    x, axis = flat_unless(numeric(x), axis)
    return emit("cumsum", [x], x.dtype, x.shape, axis=axis)


@operation("paddle.diff", sized_by=(1, 2, "n", "axis", "dim"), takes_none=True)
def diff(x: Tensor, n: Literal[1] = 1, axis: int = -1) -> Tensor:
    axis = axis_of(axis, x.ndim)
    length = x.shape[axis] - 1
    check(length > 0, "its result is empty")
    return elementwise("xor" if x.dtype == "bool" else "sub", x.slice(axis, 1, length), x.slice(axis, 0, length))


declare("paddle", "cdist dist pdist reduce_as")
declare("paddle", "cummax cummin cumprod logcumsumexp nanmean nansum trace", sized_by=after(1))
declare("paddle", "cumulative_trapezoid trapezoid", sized_by=(3, "axis"))
declare("_C_ops", "squared_l2_norm")
declare("_C_ops", "norm", sized_by=after(1))
