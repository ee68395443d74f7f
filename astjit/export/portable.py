"""Other spellings for calls whose own operation fails in Paddle Inference with default settings, or in paddle2onnx."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F

from astjit.bridge.paddle_static import Static
from astjit.export.numbers import size_of, static_dtype, typed

# paddle2onnx has no rule for these calls' operations, so they are written as their primitives.
NOT_IN_ONNX = frozenset(
    {
        *(f"paddle.{name}" for name in "add_n addmm amax amin lerp masked_fill".split()),
        *(f"F.{name}" for name in "celu channel_shuffle sequence_mask".split()),
    }
)


def _interpolate(
    x: Static,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool = False,
    align_mode: int = 0,
    data_format: str | None = None,
    name: str | None = None,
    **others: Any,
) -> Static:
    """Resize without `nearest_interp`, `bilinear_interp` or a scale among the attributes.

    In Paddle 3.3 those two raise under oneDNN, which is on by default, and paddle2onnx cannot read such a scale.
    """
    mode, is_channel_last = mode.lower(), str(data_format).upper().endswith("C")
    options = {"mode": mode, "align_corners": align_corners, "align_mode": align_mode, "data_format": data_format}
    if mode == "area" or any(others.values()):
        return F.interpolate(x, size, scale_factor, **options, **others)
    axes = range(2 - is_channel_last, x.ndim - is_channel_last)
    scales = _for_each(scale_factor, axes) if size is None else [None] * len(axes)
    if size is None:
        counts = [_scaled(size_of(x, axis), scale) for axis, scale in zip(axes, scales)]
    else:
        counts = _for_each(size, axes)
    if mode == "nearest":
        for axis, count, scale in reversed(list(zip(axes, counts, scales))):
            x = _nearest(x, axis, count, scale)
        return x
    if mode == "bilinear":  # as a volume of one slice
        x, counts, scales = x.unsqueeze(axes[0]), [1, *counts], [1, *scales]
        options |= {"mode": "trilinear", "data_format": "NDHWC" if is_channel_last else "NCDHW"}
    if all(scale is None or _is_whole(scale) for scale in scales):
        resized = F.interpolate(x, counts, **options)
    else:  # then the scale, and not the ratio of the sizes, says where each element comes from
        resized = F.interpolate(x, scale_factor=_vector(scales), **options)
    return resized.squeeze(axes[0]) if mode == "bilinear" else resized


def _for_each(given: Any, axes: Sequence[int]) -> list[Any]:
    if isinstance(given, Static) and given.ndim and given.shape[0] != 1:
        return [given[position] for position in range(len(axes))]
    items = given if isinstance(given, list | tuple) else [given] * len(axes)
    return [item.reshape([]) if isinstance(item, Static) and item.ndim else item for item in items]


def _vector(scales: list[Any]) -> Static:
    if any(isinstance(scale, Static) for scale in scales):
        return paddle.stack([typed(scale, "float32") for scale in scales])
    return paddle.assign(np.array(scales, "float32"))


def _is_whole(scale: Any) -> bool:
    return not isinstance(scale, Static) and scale % 1 == 0


def _scaled(size: int | Static, scale: Any) -> int | Static:
    if not isinstance(size, Static) and not isinstance(scale, Static):
        return int(size * scale)
    if _is_whole(scale):
        return size * typed(scale, "int64")
    return typed(typed(size, "float64") * typed(scale, "float64"), "int64")


def _nearest(x: Static, axis: int, count: int | Static, scale: Any) -> Static:
    size = size_of(x, axis)
    if scale is None and not isinstance(size, Static) and not isinstance(count, Static):
        scale = count // size if count / size in (1, 2, 4, 8) else None
    if not isinstance(scale, Static) and scale in (1, 2, 4, 8):  # the steps are exact, so each element is repeated
        sizes = [count if each == axis else size_of(x, each) for each in range(x.ndim)]
        repeats = [int(scale) if each == axis + 1 else 1 for each in range(x.ndim + 1)]
        return x.unsqueeze(axis + 1).tile(repeats).reshape(sizes)
    over, under = (size, count) if scale is None else (1, scale)
    places = typed(paddle.arange(count, dtype="int64"), "float32") * (typed(over, "float32") / typed(under, "float32"))
    return paddle.gather(x, paddle.minimum(typed(places, "int64"), typed(size, "int64") - typed(1, "int64")), axis)


def _stack(x: Sequence[Static], axis: int = 0, **others: Any) -> Static:
    """paddle2onnx takes a vector of one element for a number, and oneDNN a number for such a vector."""
    if x[0].shape in ([], [1]) and all(part.shape == x[0].shape for part in x):
        axis = others.get("dim", axis)
        return paddle.concat([part.reshape([1, *part.shape]) for part in x], axis % (x[0].ndim + 1))
    return paddle.stack(x, **others) if "dim" in others else paddle.stack(x, axis, **others)


def _swiglu(x: Static, y: Static | None = None, name: str | None = None) -> Static:
    gate, value = paddle.chunk(x, 2, -1) if y is None else (x, y)
    return F.silu(gate) * value


def _triangle(function: Callable[..., Static], x: Static, *args: Any, **kwargs: Any) -> Static:
    """ONNX Runtime cannot select between booleans."""
    dtype = static_dtype(x)
    return typed(function(typed(x, "int32" if dtype == "bool" else dtype), *args, **kwargs), dtype)


# The parameters have Paddle's names.
SUBSTITUTES: dict[str, Callable[..., Static]] = {
    "F.interpolate": _interpolate,
    "F.upsample": _interpolate,
    "F.swiglu": _swiglu,
    "paddle.incubate.nn.functional.swiglu": _swiglu,
    "paddle.stack": _stack,
    "paddle.tril": functools.partial(_triangle, paddle.tril),
    "paddle.triu": functools.partial(_triangle, paddle.triu),
}
