"""Convolution, pooling and resizing. A signal is handled as an image with one row."""

import math
from collections.abc import Sequence
from typing import Any

from astjit.ir.graph import Node
from astjit.ir.rewrite import count_elements, is_tensor
from astjit.ops.arguments import Floats, Off, floating, integer, integers
from astjit.ops.builder import check
from astjit.ops.definitions.linear import MULTIPLY_ADD
from astjit.ops.definitions.shapes import repeat_along
from astjit.ops.registry import LAYER, after, declare, operation
from astjit.ops.scalars import Size, pinned, replaced, same, single
from astjit.ops.tensors import Tensor, elementwise, emit, full, iota

_UNFOLDING, _SAMPLING = 4, 8  # what Paddle takes for an element, in simple passes

Pair = tuple[int, ...]


def _convolving(node: Node) -> float:
    """Paddle unfolds the larger image into the windows of the smaller one, and multiplies."""
    x, weight = sorted(filter(is_tensor, node.operands), key=lambda value: -len(value.tensor.shape))[:2]
    small, large = sorted((value.tensor.example_shape for value in (x, *node.results)), key=lambda shape: shape[2:])
    windows, taps = small[0] * math.prod(small[2:]), math.prod(weight.tensor.example_shape[2:])
    return windows * (_UNFOLDING * taps * large[1] + MULTIPLY_ADD * count_elements([weight]))


def _sampling(node: Node) -> float:
    return _SAMPLING * count_elements(node.results)


_CONVOLUTION = {"saves": "operands", "calls": LAYER, "passes": 1, "extra_work": _convolving}
_POOL = {"sized_by": after(1), "calls": LAYER}


def _has_bias(node: Node) -> bool:
    return sum(map(is_tensor, node.operands)) == 3


class ImageFormat:
    """Converts a tensor between the caller's axes and NCHW, and reads the settings of its spatial axes."""

    def __init__(self, x: Tensor, data_format: str | None) -> None:
        check(x.ndim in (3, 4), "its operand does not have one or two spatial axes")
        self.rank = x.ndim - 2
        self.is_channel_last = str(data_format).upper() in ("NHWC", "NLC", "NWC")

    def image(self, x: Tensor) -> Tensor:
        check(all(size > 0 for size in floating(x).shape), "its operand is empty")
        return self.filter(x.move(x.ndim - 1, 1) if self.is_channel_last else x)

    def filter(self, weight: Tensor) -> Tensor:
        return weight.unsqueeze(2) if self.rank == 1 else weight

    def restore(self, image: Tensor) -> Tensor:
        x = image.drop(2) if self.rank == 1 else image
        return x.move(1, x.ndim - 1) if self.is_channel_last else x

    def pair(self, argument: Any, neutral: int = 1) -> Pair:
        """A constant for rows and one for columns, given once for all spatial axes or for each."""
        items = tuple(map(pinned, integers(argument)))
        check(len(items) in (1, self.rank), "a setting does not have one number for each spatial axis")
        return (neutral,) * (2 - self.rank) + items * (self.rank // len(items))

    def padding(self, padding: Any, sizes: Sequence[Size], window: Pair, strides: Pair) -> Pair:
        """The padding as (top, left, bottom, right)."""
        if isinstance(padding, str):
            if padding.upper() == "VALID":
                return (0, 0, 0, 0)
            totals = [max(pinned(-n % s) + k - s, 0) for n, k, s in zip(sizes, window, strides)]
            return (*(total // 2 for total in totals), *(total - total // 2 for total in totals))
        if len(integers(padding)) != 2 * self.rank:
            return self.pair(padding, 0) * 2
        sides = (0, 0) * (2 - self.rank) + tuple(map(pinned, integers(padding)))
        return sides[::2] + sides[1::2]


def window_counts(sizes: Sequence[Size], spans: Sequence[int], strides: Pair, padding: Pair) -> list[Size]:
    """How many windows fit along each axis."""
    room = [size + before + after - span for size, span, before, after in zip(sizes, spans, padding, padding[2:])]
    check(min(padding) >= 0, "its padding is negative")
    check(all(spare >= 0 for spare in room), "its window is larger than its image")
    return [spare // stride + 1 for spare, stride in zip(room, strides)]


def _with_bias(image: Tensor, bias: Tensor | None) -> Tensor:
    return image if bias is None else image + bias.along(1, 4)


@operation("F.conv1d", **_CONVOLUTION)
@operation("F.conv2d", takes_none=_has_bias, **_CONVOLUTION)
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    data_format: str | None = None,
) -> Tensor:
    """A 1-d or 2-d convolution as the primitive `conv` on NCHW, plus its bias."""
    form = ImageFormat(x, data_format)
    weight = form.filter(weight)
    filters, depth, *window = map(pinned, weight.shape)
    image = form.image(x).resized(1, depth * groups)
    strides, dilations = form.pair(stride), form.pair(dilation)
    check(x.dtype == weight.dtype, "its operands' dtypes differ")
    check(dilations == (1, 1) or not isinstance(padding, str), "it is dilated, and its padding is a string")
    margins = form.padding(padding, image.shape[2:], tuple(window), strides)
    spans = [(size - 1) * gap + 1 for size, gap in zip(window, dilations)]
    shape = [image.shape[0], filters, *window_counts(image.shape[2:], spans, strides, margins)]
    attributes = {"strides": strides, "padding": margins, "dilations": dilations, "groups": groups}
    return form.restore(_with_bias(emit("conv", [image, weight], x.dtype, shape, **attributes), bias))


@operation("F.conv._conv_nd", sized_by=after(3), takes_none=_has_bias, **_CONVOLUTION)
def conv_of_layer(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    padding_algorithm: str | None = None,
    dilation: Any = 1,
    groups: int = 1,
    data_format: str = "NCHW",
    channel_dim: int = 1,
    op_type: Any = "conv2d",
    use_cudnn: Any = True,
) -> Tensor:
    check(x.ndim == 4 and channel_dim == data_format.find("C"), "it is not a plain convolution of images")
    padding = padding_algorithm if padding_algorithm in ("SAME", "VALID") else padding
    return conv(x, weight, bias, stride, padding, dilation, groups, data_format)


@operation("F.conv2d_transpose", sized_by=after(3), takes_none=_has_bias, **_CONVOLUTION)
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    output_size: None = None,
    data_format: str | None = None,
) -> Tensor:
    form = ImageFormat(x, data_format)
    weight = form.filter(weight)
    channels, filters, *window = map(pinned, weight.shape)
    image = form.image(x).resized(1, channels)
    strides, dilations, extra = form.pair(stride), form.pair(dilation), form.pair(output_padding, 0)
    check(x.dtype == weight.dtype, "its operands' dtypes differ")
    check(not isinstance(padding, str), "its padding is a string")
    check(min(dilations) > 0, "a dilation is not positive")
    margins = form.padding(padding, (), (), ())
    shape = [image.shape[0], filters * groups]
    for axis, size in enumerate(image.shape[2:]):
        span = (window[axis] - 1) * dilations[axis] + 1
        shape.append((size - 1) * strides[axis] + span - margins[axis] - margins[axis + 2] + extra[axis])
        check(0 <= extra[axis] < strides[axis], "`output_padding` is out of range")
        check(shape[-1] > 0, "its result is empty")
    attributes = {"strides": strides, "padding": margins, "dilations": dilations, "groups": groups}
    return form.restore(_with_bias(emit("conv_input_grad", [image, weight], x.dtype, shape, **attributes), bias))


@operation("F.conv1d_transpose", sized_by=after(3), **_CONVOLUTION)
def conv1d_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
    output_size: None = None,
    data_format: str | None = None,
) -> Tensor:
    return conv_transpose(x, weight, bias, stride, padding, output_padding, dilation, groups, output_size, data_format)


def pool(x: Tensor, kind: str, size: Any, stride: Any, padding: Any, ceil_mode: bool, data_format: Any) -> Tensor:
    """Pool by the `pool` primitive, of which `kind` is an attribute."""
    form = ImageFormat(x, data_format)
    image = form.image(x)
    window, strides = form.pair(size), form.pair(size if stride is None else stride)
    margins = form.padding(padding, image.shape[2:], window, strides)
    if kind == "avg_padded":  # Paddle counts as much padding at the end as there is at the start
        check(not ceil_mode and margins[:2] == margins[2:], "it counts padding that is uneven")
    if ceil_mode:
        room = [n + margins[axis] + margins[axis + 2] - window[axis] for axis, n in enumerate(image.shape[2:])]
        margins = (*margins[:2], *(end + pinned(-n % s) for end, n, s in zip(margins[2:], room, strides)))
    check(all(margin < size for margin, size in zip(margins, window * 2)), "a window holds padding alone")
    shape = [*image.shape[:2], *window_counts(image.shape[2:], window, strides, margins)]
    pooled = emit("pool", [image], x.dtype, shape, kind=kind, window=window, strides=strides, padding=margins)
    return form.restore(pooled)


@operation("F.max_pool1d", "F.max_pool2d", saves="operands", passes=1, **_POOL)
def max_pool(
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    return_mask: Off = False,
    ceil_mode: bool = False,
    data_format: str | None = None,
) -> Tensor:
    return pool(x, "max", kernel_size, stride, padding, ceil_mode, data_format)


@operation("F.avg_pool2d", saves="operands", **_POOL)
def avg_pool2d(
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    exclusive: bool = True,
    divisor_override: None = None,
    data_format: str | None = None,
) -> Tensor:
    return pool(x, "avg" if exclusive else "avg_padded", kernel_size, stride, padding, ceil_mode, data_format)


@operation("F.avg_pool1d", saves="operands", **_POOL)
def avg_pool1d(
    x: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, exclusive: bool = True, ceil_mode: bool = False
) -> Tensor:
    return avg_pool2d(x, kernel_size, stride, padding, ceil_mode, exclusive)


def _adaptive_counts(form: ImageFormat, image: Tensor, output_size: Any) -> list[Size]:
    given = output_size if isinstance(output_size, tuple | list) else [output_size] * form.rank
    sizes = zip(image.shape[2:], [1] * (2 - form.rank) + list(given))
    counts = [size if count is None else integer(count) for size, count in sizes]
    check(len(given) == form.rank and all(count > 0 for count in counts), "`output_size` does not fit its image")
    return counts


def _adaptive_pool(image: Tensor, kind: str, counts: list[Size]) -> Tensor:
    return emit("adaptive_pool", [image], image.dtype, [*image.shape[:2], *counts], kind=kind)


def _divides(count: Size, size: Size) -> bool:
    """Whether the windows are known to be of one size, whatever sizes come."""
    is_static = isinstance(count, int) and isinstance(size, int)
    return same(count, size) or same(count, 1) or (is_static and size % count == 0)


def _even_averages(x: Tensor, axis: int, count: Size) -> Tensor:
    if same(count, x.shape[axis]):
        return x
    return x.reshape(replaced(x.shape, axis, count, x.shape[axis] // count)).mean([axis + 1]).drop(axis + 1)


@operation("F.adaptive_avg_pool1d", "F.adaptive_avg_pool2d", **_POOL)
def adaptive_avg_pool(x: Tensor, output_size: Any, data_format: str | None = None) -> Tensor:
    form = ImageFormat(x, data_format)
    image = form.image(x)
    rows, columns = counts = _adaptive_counts(form, image, output_size)
    if same(rows, 1) and same(columns, 1):
        return form.restore(image.mean([2, 3]))
    if all(map(_divides, counts, image.shape[2:])):  # plain reductions fuse with their neighbours
        return form.restore(_even_averages(_even_averages(image, 2, rows), 3, columns))
    return form.restore(_adaptive_pool(image, "avg", counts))


@operation("F.adaptive_max_pool1d", "F.adaptive_max_pool2d", passes=1, **_POOL)
def adaptive_max_pool(x: Tensor, output_size: Any, return_mask: Off = False) -> Tensor:
    form = ImageFormat(x, None)
    image = form.image(x)
    return form.restore(_adaptive_pool(image, "max", _adaptive_counts(form, image, output_size)))


@operation("F.interpolate", "F.upsample", sized_by_floats=True, passes=1, extra_work=_sampling, **_POOL)
def interpolate(
    x: Floats,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool = False,
    align_mode: int = 0,
    data_format: str | None = None,
    recompute_scale_factor: Off = None,
    antialias: Off = False,
) -> Tensor:
    mode = mode.lower()
    if mode == "area" and size is not None:
        return adaptive_avg_pool(x, size)
    check(mode in ("nearest", "linear", "bilinear"), f"`mode` is {mode!r}")
    first = 1 if ImageFormat(x, data_format).is_channel_last else 2
    axes = range(first, first + x.ndim - 2)
    check(x.size > 0, "its operand is empty")
    if size is None:
        factors = scale_factor if isinstance(scale_factor, tuple | list) else [scale_factor] * len(axes)
        scales: list[Any] = [single(factor) for factor in factors]
        check(all(scale * 64 % 1 == 0 for scale in scales), "a scale is no multiple of 1/64, so rounding may show")
        counts = [x.shape[axis] * int(scale * 64) // 64 for axis, scale in zip(axes, scales)]
    else:
        counts, scales = integers(size), [None] * len(axes)
    check(len(counts) == len(scales) == len(axes), "it does not have one size or scale for each spatial axis")
    if all(count == x.shape[axis] for axis, count in zip(axes, counts)):
        return x
    # The last axis goes first, while the tensor is small: only along it are neighbours far apart in the result.
    for axis, count, scale in reversed(list(zip(axes, counts, scales))):
        check(count > 1, "its result has a size of 1")
        if mode == "nearest":
            x = _nearest(x, axis, count, scale)
        else:
            x = _linear(x, axis, count, scale, align_corners, align_mode)
    return x


def _source_step(size: Size, count: Size, scale: float | None, dtype: str) -> Tensor:
    return full((), size, dtype) / count if scale is None else full((), 1 / scale, dtype)


def _nearest(x: Tensor, axis: int, count: Size, scale: float | None) -> Tensor:
    size = x.shape[axis]
    for factor in (1, 2, 4, 8):  # the steps are exact, and so is the pattern
        if scale in (None, factor) and same(count, size * factor):
            return repeat_along(x, axis, factor, each=True)
    source = (iota([count], 0, "float32") * _source_step(size, count, scale, "float32")).cast("int64")
    return x.take(elementwise("minimum", source, size - 1), axis)


def _linear(x: Tensor, axis: int, count: Size, scale: float | None, align_corners: bool, align_mode: int) -> Tensor:
    check(x.dtype == "float32", "in float64, Paddle finds some of the weights in float32")
    size, target = x.shape[axis], iota([count], 0, x.dtype)
    if align_corners:
        source = target * _source_step(size - 1, count - 1, None, x.dtype)
    elif align_mode == 1:
        source = target * _source_step(size, count, scale, x.dtype)
    else:
        source = elementwise("maximum", (target + 0.5) * _source_step(size, count, scale, x.dtype) - 0.5, 0)
    low = elementwise("minimum", source.cast("int64"), size - 1)
    high = elementwise("minimum", low + 1, size - 1)
    weight = (source - low.cast(x.dtype)).along(axis, x.ndim)
    return x.take(low, axis) * (1 - weight) + x.take(high, axis) * weight


declare("F", "conv3d temporal_shift")
declare("F", "adaptive_avg_pool3d adaptive_max_pool3d avg_pool3d lp_pool1d lp_pool2d max_pool3d", sized_by=after(1))
declare("F", "affine_grid fold unfold", sized_by=after(1))
declare("F", "conv3d_transpose", sized_by=after(3))
declare("F", "max_unpool1d max_unpool2d max_unpool3d", fallible=True, sized_by=after(2))
declare("F", "fractional_max_pool2d fractional_max_pool3d", random=True, sized_by=after(1))
