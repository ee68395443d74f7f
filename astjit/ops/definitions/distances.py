"""Differences and distances, and the losses that rank by them."""

from typing import Any

from astjit.ops.arguments import axis_of, floating, is_constant, shaped_like
from astjit.ops.builder import check
from astjit.ops.definitions.activations import relu
from astjit.ops.definitions.losses import reduced
from astjit.ops.definitions.reductions import finish, p_norm
from astjit.ops.definitions.unary import clip, sqrt
from astjit.ops.registry import LAYER, declare, operation
from astjit.ops.scalars import pinned
from astjit.ops.tensors import Tensor, elementwise


@operation("paddle.diff", sized_by=(1, 2, "n", "axis", "dim"), takes_none=True)
def diff(x: Tensor, n: Any = 1, axis: Any = -1) -> Tensor:
    axis = axis_of(axis, x.ndim)
    length = x.shape[axis] - 1
    check(is_constant(n, 1) and length > 0)
    return elementwise("xor" if x.dtype == "bool" else "sub", x.slice(axis, 1, length), x.slice(axis, 0, length))


@operation("paddle.hypot")
def hypot(x: Tensor, y: Tensor) -> Tensor:
    return sqrt(floating(x) * x + floating(y) * y)


@operation("F.pairwise_distance")
def pairwise_distance(x: Tensor, y: Tensor, p: Any = 2.0, epsilon: Any = 1e-6, keepdim: bool = False) -> Tensor:
    gaps = floating(x) - y + pinned(epsilon)
    last = [axis_of(-1, gaps.ndim)]
    return finish(p_norm(gaps, p, last, epsilon=0.0), last, keepdim)


@operation("F.triplet_margin_loss", calls=LAYER)
def triplet_margin_loss(
    input: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: Any = 1.0,
    p: Any = 2,
    epsilon: Any = 1e-6,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    check(not swap and pinned(margin) >= 0)
    near, far = (pairwise_distance(input, shaped_like(x, input), p, epsilon) for x in (positive, negative))
    return reduced(clip(near - far + margin, min=0.0), reduction)


@operation("F.margin_ranking_loss", calls=LAYER)
def margin_ranking_loss(
    input: Tensor, other: Tensor, label: Tensor, margin: Any = 0.0, reduction: str = "mean"
) -> Tensor:
    return reduced(relu((other - floating(input)) * label + pinned(margin)), reduction)


declare("paddle", "cdist dist pdist")
