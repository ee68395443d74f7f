"""Reading images at places that data gives: on a grid of points, and in the bins of boxes."""

import itertools
import math
from functools import reduce
from operator import and_, mul
from typing import Any, NamedTuple

from astjit.ir.graph import Node
from astjit.ir.rewrite import count_elements
from astjit.ops.arguments import Floats, indices, integers
from astjit.ops.blends import pixels, sampled
from astjit.ops.builder import BUILDER, check, is_old_paddle
from astjit.ops.registry import operation
from astjit.ops.scalars import Size, compute, pinned, product, single
from astjit.ops.tensors import Tensor, concat, elementwise, emit, full, gated, iota, require, select, with_gradient

_INTERPOLATING = 16  # what Paddle takes for an element, in simple passes
_FARTHEST = 2.0**30  # the operand check refuses a box beyond this
_USUAL_SAMPLES, _MOST_SAMPLES = 3, 1024  # along one side of a bin


def _interpolating(node: Node) -> float:
    return _INTERPOLATING * count_elements(node.results)


_RESAMPLING = {"passes": 1, "extra_work": _interpolating}


class _Neighbour(NamedTuple):
    """A line of pixels beside each point, along one axis."""

    offset: Tensor
    is_inside: Tensor
    weight: Tensor


@operation("F.grid_sample", **_RESAMPLING)
def grid_sample(
    x: Floats, grid: Floats, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool = True
) -> Tensor:
    check(x.ndim == grid.ndim and x.ndim in (4, 5), "its operands do not have two or three spatial axes")
    check(x.dtype == grid.dtype, "its operands' dtypes differ")
    check(mode in ("bilinear", "nearest"), f"`mode` is {mode!r}")
    check(padding_mode in ("zeros", "border", "reflection"), f"`padding_mode` is {padding_mode!r}")
    check(mode == "bilinear" or not is_old_paddle(), "Paddle 3.2 may round a point to another pixel")
    images, _, *sizes = x.shape
    check(0 < product(sizes) < 2**31 and x.size > 0 and grid.size > 0, "an image is empty or too large")
    plane = grid.shape[1:-1]
    points = grid.shaped([images, *plane, len(sizes)]).reshape([1, images, product(plane), len(sizes)])
    neighbours = []
    for axis, size in enumerate(sizes):
        place = _in_pixels(points.slice(3, len(sizes) - 1 - axis, 1).drop(3), size, padding_mode, align_corners)
        neighbours.append(_neighbours(place, size, product(sizes[axis + 1 :]), mode))
    index, weights = [], []
    for corner in itertools.product(*neighbours):
        lines, insides, shares = zip(*corner)
        index.append(select(reduce(and_, insides), sum(lines[1:], lines[0]), -1))
        weights.append(reduce(mul, shares))
    if mode == "nearest":
        return _picked(x, index[0], weights[0]).reshape([*x.shape[:2], *plane])
    return sampled(x, concat(index, 0), concat(weights, 0), plane)


def _picked(images: Tensor, index: Tensor, weight: Tensor) -> Tensor:
    """One pixel for each point, or zero. That is too little work to repay putting the channels last."""
    index, weight = (each.transpose([1, 0, 2]) for each in (index, weight))
    flat = images.reshape([*images.shape[:2], product(images.shape[2:])])
    return select(index >= 0, flat.gather(elementwise("maximum", index, 0).cast("int64"), 2), 0) * weight


def _clipped(place: Tensor, last: Tensor) -> Tensor:
    """Unlike a maximum and a minimum, it passes all of the gradient on at a bound."""
    clipped = select(place < 0, 0, select(place > last, last, place))
    return with_gradient(clipped, (place, lambda g: gated(g, clipped.eq(place))))


def _reflected(place: Tensor, span: Tensor) -> Tensor:
    distance, period = select(place < 0, -place, place), span * 2
    rest = distance - (distance.detach() / period).apply("floor") * period
    return select(rest > period - rest, period - rest, rest)


def _in_pixels(place: Tensor, size: Size, padding_mode: str, align_corners: bool) -> Tensor:
    """Places from -1 to 1 as places among the pixels of an axis, in Paddle's order of operations."""
    last = full((), size - 1, place.dtype)
    span = last if align_corners else full((), size, place.dtype)
    margin = 0.0 if align_corners else 0.5
    place = (place + 1) * (span * 0.5) - margin
    if padding_mode == "reflection" and align_corners:
        return select(span.eq(0), 0, _reflected(place, span))
    if padding_mode == "reflection":
        place = _reflected(place + margin, span) - margin
    return place if padding_mode == "zeros" else _clipped(place, last)


def _neighbours(place: Tensor, size: Size, stride: Size, mode: str) -> list[_Neighbour]:
    def at(line: Tensor, weight: Tensor) -> _Neighbour:
        index = line.cast("int32")
        return _Neighbour(index * stride, (index >= 0) & (index < size), weight)

    if mode == "nearest":
        ones = select(full((), True, "bool"), 1, place)  # the grid gets a gradient of zeros, and not none
        return [at(place.detach().apply("round"), ones)]
    low = place.detach().apply("floor")
    return [at(low, (low + 1) - place), at(low + 1, place - low)]


@operation("paddle.vision.ops.roi_align", fallible=True, takes_empty=True, **_RESAMPLING)
def roi_align(
    x: Floats,
    boxes: Any,
    boxes_num: Tensor,
    output_size: Any,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = True,
) -> Tensor:
    """A level of a feature pyramid often has no boxes, so that takes no other way."""
    check(isinstance(boxes, Tensor), "`boxes` is not a tensor")
    check(x.ndim == 4 and boxes.ndim == 2 and boxes_num.ndim == 1, "its operands' ranks are unusual")
    check(x.dtype == boxes.dtype, "its operands' dtypes differ")
    check(not boxes.needs_grad, "`boxes` requires a gradient")
    check(boxes_num.dtype == "int32" or not x.needs_grad, "Paddle's backward takes only int32 for `boxes_num`")
    bins = (list(map(pinned, integers(output_size))) * 2)[:2]
    check(min(bins) > 0 and sampling_ratio <= _MOST_SAMPLES, "a number of bins or samples is out of range")
    count, (images, channels, height, width) = boxes.shape[0], x.shape
    check(x.size > 0 and height * width < 2**31, "an image is empty or too large")
    which = _images_of_boxes(indices(boxes_num).resized(0, images), count)
    boxes = boxes.detach().resized(1, 4)
    _require_of_each(abs(boxes) < _FARTHEST)
    require(abs(x.detach().slice(2, 0, 1).slice(3, 0, 1)) < math.inf)  # Paddle's samples outside are this times zero
    corners = boxes * single(spatial_scale) - (0.5 if aligned else 0.0)

    def taps(least_side: float) -> list[Tensor]:
        found = [which]
        for column, size, stride, parts in zip((1, 0), (height, width), (width, 1), bins):
            start, stop = (corners.slice(1, at, 1).unsqueeze(2) for at in (column, column + 2))
            step = elementwise("maximum", stop - start, least_side) / parts
            found += _bin_taps(start, step, parts, sampling_ratio, size, stride)
        return found

    tables = pixels(x)
    rows = emit("outer_blend", [tables, *taps(-math.inf if aligned else 1)], x.dtype, [count, product(bins), channels])
    # Paddle's backward takes each side to be a pixel at least, whether the boxes are aligned or not.
    with_gradient(rows, (tables, lambda g: emit("outer_blend_grad", [g, *taps(1)], x.dtype, tables.shape)))
    return rows.transpose([0, 2, 1]).reshape([count, channels, *bins])


def _require_of_each(condition: Tensor) -> None:
    """`require`, which no elements at all satisfy too."""
    require((~condition).cast("int64").sum(range(condition.ndim)).eq(0))


def _images_of_boxes(counts: Tensor, total: Size) -> Tensor:
    """For each box, the image that it belongs to, given how many each image has."""
    require((counts >= 0) & (counts <= total) & counts.sum([0]).eq(total))
    ends = emit("cumsum", [counts], counts.dtype, counts.shape, axis=0)
    return (iota([total]).unsqueeze(1) >= ends).cast("int32").sum([1]).drop(1)


def _bin_taps(start: Tensor, step: Tensor, bins: int, ratio: int, size: Size, stride: Size) -> list[Tensor]:
    """The lines of pixels that the bins read along one axis, and their weights: two for each sample."""
    most: Size = ratio
    samples = full((), ratio, step.dtype)
    if ratio <= 0:
        samples = step.apply("ceil")
        _require_of_each((samples > 0) & (samples <= _MOST_SAMPLES))  # of no samples, Paddle's mean is NaN
        largest = concat([samples, full([1, 1, 1], 1, step.dtype)], 0).reduce("reduce_max", [0])
        most = compute("max", BUILDER.get().item(largest.cast("int64"), _USUAL_SAMPLES), 1)
    half = iota([2 * most], 0, step.dtype) * 0.5
    sample = half.apply("floor")
    place = start + step * (iota([bins, 1], 0, step.dtype) + (sample + 0.5) / samples)
    is_read = (sample < samples) & (place >= -1) & (place <= size)
    last = full((), size - 1, step.dtype)
    place = _clipped(place, last)
    low = place.apply("floor")
    high = elementwise("minimum", low + 1, last)
    is_low = half.eq(sample)
    index = select(is_read, select(is_low, low, high).cast("int32") * stride, -1)
    return [index, select(is_read, select(is_low, high - place, 1 - (high - place)) / samples, 0)]
