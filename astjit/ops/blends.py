"""Images that are sampled by the primitive `blend`, and weighted sums of such samples, which are blends themselves.

Deformable attention samples several images, lays the samples side by side, weights them and adds them up. Each sample
is a sum of weighted pixels, so the whole is one too, and the samples need never be in memory.
"""

import math
from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

from astjit.ops.builder import BUILDER
from astjit.ops.scalars import Shape, Size, product, same, same_shape
from astjit.ops.tensors import Tensor, concat, emit, require


class _Samples(NamedTuple):
    """The operands of a blend, and how many of its points belong to each sum."""

    table: Tensor
    rows: Tensor
    weights: Tensor
    points: Size


def pixels(images: Tensor) -> Tensor:
    """Images as tables, with a row of channels for each pixel."""
    return images.reshape([*images.shape[:2], product(images.shape[2:])]).transpose([0, 2, 1])


def sampled(images: Tensor, index: Tensor, weights: Tensor, plane: Shape) -> Tensor:
    """Images of another plane, each pixel of which adds up weighted pixels. The taps are [corner, image, point]."""
    rows = _blend(pixels(images), index.unsqueeze(3), weights.unsqueeze(3))
    return rows.transpose([0, 2, 1]).reshape([*images.shape[:2], *plane])


def weighted_samples(terms: Tensor, axes: Sequence[int]) -> Tensor | None:
    """The sum of `terms` along the last of four axes, if they are samples times weights that all channels share."""
    if terms.ndim != 4 or tuple(axes) != (3,) or BUILDER.get().takes_gradients:
        return None
    factors = _operands(terms, "mul")
    for samples, spread in zip(factors, factors[::-1]):
        shared = _operands(spread, "broadcast")
        if shared and same(shared[0].shape[1], 1) and (parts := _samples_in(samples)):
            images, _, sums, points = terms.shape
            factor = shared[0].broadcast([images, 1, sums, points]).drop(1)
            require(abs(factor).ne(math.inf))  # it would make infinities of both signs of one sample's pixels
            return _summed(parts, factor).transpose([0, 2, 1]).unsqueeze(3)
    return None


def _summed(parts: list[_Samples], factor: Tensor) -> Tensor:
    totals = []
    start: Size = 0
    for table, index, weights, points in parts:
        shape = [index.shape[0], *factor.shape[:2], points]
        # Each corner is weighted before they are joined, so that this happens in the kernel that computes them.
        corners = [corner for joined in _operands(weights, "reshape") for corner in _operands(joined, "concat")]
        share = factor.slice(2, start, points).reshape([1, *index.shape[1:3]])
        weighted = concat([corner * share for corner in corners or [weights.drop(3)]], 0)
        totals.append(_blend(table, index.reshape(shape), weighted.reshape(shape)))
        start += points
    return reduce(add, totals)


def _blend(table: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    return emit("blend", [table, index, weights], table.dtype, [*index.shape[1:3], table.shape[2]])


def _samples_in(x: Tensor) -> list[_Samples]:
    """The results of `sampled` that lie side by side past the third axis of `x`. None at all if anything else does."""
    if joined := _operands(x, "concat"):
        assert x.source
        axis = x.source.attributes["axis"]
        parts = list(map(_samples_in, joined)) if axis >= 3 and same(product(x.shape[3:axis]), 1) else []
        return [samples for part in parts for samples in part] if all(parts) else []
    for source in _operands(x, "reshape"):
        for rows in _operands(source, "transpose") if same_shape(source.shape[:2], x.shape[:2]) else ():
            assert source.source
            blended = _operands(rows, "blend")
            if blended and source.source.attributes["perm"] == (0, 2, 1) and same(blended[1].shape[3], 1):
                return [_Samples._make([*blended, product(x.shape[3:])])]
        if same_shape(source.shape[:3], x.shape[:3]):
            return _samples_in(source)
    return []


def _operands(x: Tensor, op: str) -> Sequence[Tensor]:
    """What the primitive `op` made `x` of, if it did, and passed gradients on."""
    if x.source is None or x.source.op != op:
        return ()
    operands = x.source.operands
    return operands if x.requires_grad == any(operand.requires_grad for operand in operands) else ()
