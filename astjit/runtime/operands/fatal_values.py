"""The values and tensors known to kill Paddle: those that fail to convert, and those that a kernel does not expect."""

import math
from typing import Any

import numpy as np
import paddle

from astjit.bridge.paddle_internals import DTYPES
from astjit.runtime.operands.call_rules import Call, FatalOperand, Reads, add, forbid, values_of
from astjit.runtime.operands.fatal_calls import ABSURD, TRANSFORMS, given_for, integers_in

NUMBERS, SHAPES, VALUES = Reads


# Values that fail to convert, in a place where C++ does not catch that


def _is_no_dtype(value: Any) -> bool:
    """Whether the bindings would hand it to `np.dtype`, and that would raise."""
    if value is None or isinstance(value, (str, *DTYPES)):
        return False
    try:
        np.dtype(value)
    except (TypeError, ValueError):
        return True
    return False


def _keepdim_is_no_dtype(call: Call) -> bool:
    """A `keepdim` that is no bool, and comes without a `dtype`, is read as one."""
    return type(call.keepdim) is not bool and _is_no_dtype(call.keepdim)


def _sum_has_no_dtype(call: Call) -> bool:
    """`sum` takes `dtype` and `keepdim` in either order: if the first is a bool, the second is read as the dtype."""
    first = call.args[2] if len(call.args) > 2 else call.dtype
    if type(first) is not bool:
        return _is_no_dtype(first)
    keyword = "dtype" if len(call.args) > 2 else "keepdim"
    return _is_no_dtype(call.args[3] if len(call.args) > 3 else call.kwargs.get(keyword))


def _number(names: str, *parameters: str) -> None:
    def check(call: Call) -> None:
        for parameter in parameters:
            if isinstance(value := given_for(call, parameter), paddle.Tensor) and value.ndim:
                raise FatalOperand(TypeError, parameter, f"must be a number, not a tensor of shape {list(value.shape)}")

    add(names, NUMBERS, check)


_number("renorm renorm_", "axis")
_number("unstack", "num")
_number("_legacy_C_ops.distribute_fpn_proposals", "#3", "#4", "#6", "#8")
forbid(
    "nansum argmax argmin",
    "dtype",
    "is no dtype",
    NUMBERS,
    lambda call: _is_no_dtype(call.dtype),
    TypeError,
    only_if_given=True,
)
forbid("count_nonzero nanmean", "keepdim", "must be a bool", NUMBERS, _keepdim_is_no_dtype, TypeError)
forbid("sum", "dtype", "is no dtype", NUMBERS, _sum_has_no_dtype, TypeError, only_if_given=True)
forbid(
    "sum",
    "keepdim",
    "must be a bool",
    NUMBERS,
    lambda call: len(call.args) < 3 and "dtype" not in call.kwargs and _keepdim_is_no_dtype(call),
    TypeError,
    only_if_given=True,
)


# Tensors of a shape, or with values, that a kernel does not expect


def _not_finite(names: str, parameter: str, limit: float = math.inf) -> None:
    problem = "holds a NaN or a value too large to compute with"
    forbid(
        names, parameter, problem, VALUES, lambda call: not (abs(values_of(given_for(call, parameter))) < limit).all()
    )


def _empty(names: str, parameter: str) -> None:
    forbid(names, parameter, "is empty", SHAPES, lambda call: 0 in given_for(call, parameter).shape)


def _lengths_miss_the_batch(call: Call) -> bool:
    batch = call.log_probs.shape[1]
    return any(
        each.ndim == 0 or each.shape[0] < batch for each in (call.labels, call.input_lengths, call.label_lengths)
    )


def _lone_parameter_covers_channels(call: Call) -> None:
    """Check the length of a batch norm's weight or bias. Paddle does so only if it is given both."""
    if (call.weight is None) == (call.bias is None) or 0 in call.x.shape:
        return
    parameter = "bias" if call.weight is None else "weight"
    (length,), channels = getattr(call, parameter).shape, call.x.shape[1 if call.data_format.startswith("NC") else -1]
    if length < channels and (call.training or call.running_mean.shape == [channels]):
        raise FatalOperand(ValueError, parameter, f"has {length} elements for {channels} channels")


def _is_malformed_proposal(scores: paddle.Tensor, deltas: paddle.Tensor, image_sizes: paddle.Tensor) -> bool:
    return scores.ndim != 4 or (0 not in scores.shape and 0 in (*deltas.shape, *image_sizes.shape))


def _paddings(call: Call, axes: range) -> list[int]:
    """Each axis's padding at both ends together. Paddle takes one number, one or two an axis, or two for all axes."""
    sizes = integers_in(call.padding) or [0]
    if len(sizes) == 2 * call.x.ndim:
        sizes = sizes[2 * axes.start : 2 * axes.stop]
    if len(sizes) == 2 * len(axes):
        return list(map(sum, zip(sizes[::2], sizes[1::2])))
    return [2 * size for size in sizes] * len(axes)


def _has_negative_plane(call: Call) -> bool:
    """Whether the result has negative sizes whose product is positive, which is all that Paddle tests."""
    if "SAME" in (str(call.padding).upper(), getattr(call, "padding_algorithm", None)):
        return False
    axes = range(2, call.x.ndim) if call.data_format.startswith("NC") else range(1, call.x.ndim - 1)
    strides, dilations, extras = (
        integers_in(value) * len(axes) for value in (call.stride, call.dilation, getattr(call, "output_padding", 0))
    )
    plane = []
    for at, (axis, padding) in enumerate(zip(axes, _paddings(call, axes))):
        size, reach = call.x.shape[axis], dilations[at] * (call.weight.shape[2 + at] - 1) + 1
        if hasattr(call, "output_padding"):
            plane.append((size - 1) * strides[at] - padding + reach + extras[at])
        else:
            plane.append(math.trunc((size + padding - reach) / strides[at]) + 1)
    return min(plane) < 0 < math.prod(plane)


_CONVOLUTIONS = "F.conv2d F.conv3d F.conv._conv_nd F.conv2d_transpose F.conv3d_transpose"

forbid(_CONVOLUTIONS, "x", "is too small for the window and the padding", SHAPES, _has_negative_plane)
add("F.batch_norm", SHAPES, _lone_parameter_covers_channels)
_not_finite("linalg.eig linalg.eigvals", "x")
forbid("poisson", "x", "holds too large a rate", VALUES, lambda call: (values_of(call.x) >= 2.0**62).any())
_not_finite("binomial", "count", 2.0**62)
_not_finite("binomial", "prob")
_not_finite("vision.ops.roi_align", "boxes", ABSURD)
_not_finite("vision.ops.yolo_loss", "gt_box", ABSURD)
_empty("F.hsigmoid_loss", "weight")
forbid(
    "F.hsigmoid_loss",
    "path_table",
    "and `path_code` go together",
    SHAPES,
    lambda call: call.path_table is not None and call.path_code is None,
)
_empty("F.multi_label_margin_loss", "input")
_empty("_C_ops.rnn", "#1")
forbid(
    "_C_ops.rnn",
    "weight_list",
    "lacks a bias",
    SHAPES,
    lambda call: len(call.args[2]) < 4 * call.args[9] * (1 + call.args[6]),
)
forbid(
    "F.pad F.zeropad2d " + TRANSFORMS.format("n"),
    "x",
    "has no axes",
    SHAPES,
    lambda call: call.x.ndim == 0 and np.size(getattr(call, "pad", 1)) > 0,
)
forbid("Tensor.fill_diagonal_", "x", "has fewer than two axes", SHAPES, lambda call: call.x.ndim < 2)
forbid("F.ctc_loss", "labels", "or the lengths have fewer rows than the batch", SHAPES, _lengths_miss_the_batch)
forbid("vision.ops.deform_conv2d", "offset", "is empty", SHAPES, lambda call: call.offset.size == 0 < call.x.size)
forbid(
    "vision.ops.distribute_fpn_proposals _legacy_C_ops.distribute_fpn_proposals",
    "fpn_rois",
    "needs four columns",
    SHAPES,
    lambda call: call.args[0].shape[0] > 0 and call.args[0].shape[-1] < 4,
)
forbid(
    "vision.ops.generate_proposals _legacy_C_ops.generate_proposals_v2",
    "scores",
    "does not match the deltas and the image sizes",
    SHAPES,
    lambda call: _is_malformed_proposal(*call.args[:3]),
)
