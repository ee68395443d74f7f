"""The indices, axes and numbers known to kill Paddle or to make it read memory that it does not own, by kind.

A rule leaves alone what Paddle rejects by itself, so that the exception stays Paddle's.
"""

import itertools
import math
from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np
import paddle

from astjit.runtime.operands.call_rules import Call, FatalOperand, Reads, add, forbid, values_of
from astjit.runtime.operands.integers import check_division, check_power
from astjit.runtime.operands.subscripts import check_range, check_subscript

NUMBERS, SHAPES, VALUES = Reads

ABSURD = 2**30  # as a count of steps or pieces; twice this overflows the `int` that kernels compute with
_INT_LIMIT = 2**31  # the bindings reject an `int` attribute from here on
_MORE_THAN_MEMORY = 2**60  # elements; their size in bytes overflows, and so the allocation succeeds


def given_for(call: Call, parameter: str) -> Any:
    """The argument for a parameter. Kernels name none, so theirs are "#1", "#2" and so on."""
    return call.args[int(parameter[1:]) - 1] if parameter[0] == "#" else getattr(call, parameter)


def integers_in(value: Any) -> list[int]:
    if type(value) is int:
        return [value]
    if isinstance(value, list | tuple):
        return [number for item in value for number in integers_in(item)]
    if isinstance(value, paddle.Tensor | np.ndarray):
        return integers_in(values_of(value).ravel().tolist())
    return [int(value)] if isinstance(value, Integral) else []


def _each(names: str, parameter: str, problem: str, is_fatal: Callable[[int], bool], reads: Reads = NUMBERS) -> None:
    forbid(
        names,
        parameter,
        problem,
        reads,
        lambda call: any(map(is_fatal, integers_in(given_for(call, parameter)))),
        only_if_given=True,
    )


def _attribute(call: Call, name: str) -> Any:
    """An attribute of a legacy kernel, which takes them as names followed by values."""
    return {key: value for key, value in itertools.pairwise(call.args) if isinstance(key, str)}[name]


# Integer arithmetic


def _division(call: Call) -> None:
    if getattr(call, "rounding_mode", "floor"):
        check_division(call.x, call.y)


def _power(call: Call) -> None:
    if call.x.dtype != paddle.bool:  # which the functions reject, unlike `**`
        check_power(call.x, call.y)


def _is_smallest(tensor: paddle.Tensor) -> bool:
    values = values_of(tensor)
    return bool((values == np.iinfo(values.dtype).min).any())


add("divide divide_ floor_divide floor_divide_ remainder remainder_", VALUES, _division)
add("pow pow_", NUMBERS, _power)
forbid(
    "gcd gcd_ lcm lcm_",
    "y",
    "holds the smallest integer, which has no absolute value",
    VALUES,
    lambda call: _is_smallest(call.y),
    OverflowError,
)


# Indices that a kernel trusts


def _indices(names: str, parameter: str, bounds: Callable[[Call], tuple[int, int]]) -> None:
    def check(call: Call) -> None:
        start, stop = bounds(call)
        check_range(values_of(given_for(call, parameter)), start, stop, parameter, f"{start} <= index < {stop}")

    add(names, VALUES, check)


def _labels_within_lengths(parameter: str, scores: str) -> Callable[[Call], None]:
    """A check that labels are classes. What follows the end of a sequence is padding, and may be anything."""

    def check(call: Call) -> None:
        labels, classes = values_of(getattr(call, parameter)), getattr(call, scores).shape[-1]
        used = np.arange(labels.shape[1]) < values_of(call.label_lengths)[:, None]
        check_range(labels[used], 0, classes, parameter, f"{classes} classes")

    return check


def _reaches_past_other_axes(call: Call) -> bool:
    axis = call.axis % call.arr.ndim
    pairs = enumerate(zip(call.indices.shape, call.arr.shape, strict=True))
    return call.broadcast and any(at != axis and wanted > size > 0 for at, (wanted, size) in pairs)


def _miscounts_boxes(call: Call) -> bool:
    counts, boxes = values_of(call.boxes_num), call.boxes.shape[0]
    return boxes > 0 and len(counts) == call.x.shape[0] and (counts.min() < 0 or sum(counts.tolist()) != boxes)


def _rows_received(call: Call) -> int:
    asked = 0 if call.out_size is None else int(values_of(call.out_size).item())
    return asked if asked > 0 else call.x.shape[0]


def _rows_beside_padding(call: Call) -> None:
    """Check the rows that an embedding looks up. Its kernel does so only if no row is for padding."""
    if call.padding_idx is None:
        return
    rows, width = call.weight.shape
    padding = call.padding_idx + (rows if call.padding_idx < 0 else 0)
    if width and padding != -1 and (not rows or -rows <= padding < rows):
        indices = values_of(call.x)
        if indices.dtype.kind == "i":
            check_range(indices if 0 <= padding < rows else indices[indices != padding], 0, rows, "x", f"{rows} rows")


add("F.embedding", VALUES, _rows_beside_padding, needs="padding_idx")
add("index_put index_put_", VALUES, lambda call: check_subscript(call.x, tuple(call.indices), "indices"))
forbid("index_put index_put_", "x", "has no axis to index", SHAPES, lambda call: call.x.ndim == 0)
forbid(
    "put_along_axis Tensor.put_along_axis_",
    "indices",
    "is larger than `arr` on an axis other than `axis`",
    SHAPES,
    _reaches_past_other_axes,
)
_indices("index_fill index_fill_", "index", lambda call: (-call.x.shape[call.axis], call.x.shape[call.axis]))
_indices("geometric.send_ue_recv geometric.send_uv", "src_index", lambda call: (0, call.x.shape[0]))
_indices("geometric.send_ue_recv", "dst_index", lambda call: (0, _rows_received(call)))
_indices("geometric.send_uv", "dst_index", lambda call: (0, call.y.shape[0]))
_indices("linalg.lu_solve", "pivots", lambda call: (1, call.lu.shape[-1] + 1))
_indices("F.max_unpool1d F.max_unpool2d F.max_unpool3d", "indices", lambda call: (0, 2**63))
forbid(
    "_C_ops.rnn",
    "sequence_length",
    "exceeds the number of steps",
    VALUES,
    lambda call: call.args[3] is not None and values_of(call.args[3]).max() > call.args[0].shape[0],
)
_indices("F.ctc_loss", "input_lengths", lambda call: (0, call.log_probs.shape[0] + 1))
_indices("F.rnnt_loss", "input_lengths", lambda call: (1, call.input.shape[1] + 1))
_indices("F.rnnt_loss", "label_lengths", lambda call: (0, call.input.shape[2]))
_indices("F.hsigmoid_loss", "label", lambda call: (0, call.num_classes if call.path_table is None else 2**63))
add("F.ctc_loss", VALUES, _labels_within_lengths("labels", "log_probs"))
add("F.rnnt_loss", VALUES, _labels_within_lengths("label", "input"))
forbid("F.ctc_loss", "label_lengths", "is all zeros", VALUES, lambda call: not call.label_lengths.int().any())
forbid(
    "vision.ops.roi_align vision.ops.roi_pool", "boxes_num", "does not add up to the boxes", VALUES, _miscounts_boxes
)


# Axes and lists that a kernel trusts


def _axes(names: str, parameter: str, tensor: str, too_high_is_fatal: bool = False) -> None:
    def check(call: Call) -> None:
        rank = max(given_for(call, tensor).ndim, 1)
        for axis in integers_in(given_for(call, parameter)):
            if axis < -rank or (too_high_is_fatal and axis >= rank):
                raise FatalOperand(ValueError, parameter, f"is {axis}, which is no axis of a tensor of rank {rank}")

    add(names, NUMBERS, check)


def _repeats_an_axis(call: Call) -> bool:
    axes = [axis % call.x.ndim for axis in integers_in(call.axes) if -call.x.ndim <= axis < call.x.ndim]
    return len(set(axes)) < len(axes)


def _is_axis_of_a_number(call: Call) -> bool:
    return call.x.ndim == 0 and len(axes := integers_in(call.axis)) == 1 and axes != [0]


def _shorter_than_axes(parameter: str) -> Callable[[Call], bool]:
    return lambda call: np.size(getattr(call, parameter)) < len(call.axes)


TRANSFORMS = "fft.fft{0} fft.ifft{0} fft.rfft{0} fft.irfft{0} fft.hfft{0} fft.ihfft{0} "

_axes("unique_consecutive", "axis", "x")
_axes("slice_scatter", "axes", "x")
_axes("unfold", "axis", "x", too_high_is_fatal=True)
_axes("_C_ops.norm", "#2", "#1", too_high_is_fatal=True)
forbid(TRANSFORMS.format(2) + TRANSFORMS.format("n"), "axes", "names an axis twice", NUMBERS, _repeats_an_axis)
forbid("norm linalg.vector_norm F.normalize", "axis", "is no axis of a 0-d tensor", NUMBERS, _is_axis_of_a_number)
forbid("F.conv._conv_nd", "dilation", "is empty", NUMBERS, lambda call: len(call.dilation) == 0)
forbid("fft.fftn fft.ifftn fft.rfftn fft.ihfftn", "s", "is empty", NUMBERS, lambda call: len(call.s) == 0)
for _parameter in ("starts", "ends", "strides"):
    forbid("slice_scatter", _parameter, "is shorter than `axes`", NUMBERS, _shorter_than_axes(_parameter))


# Numbers that overflow, divide by zero, or keep a loop going for ever


def _absurd(names: str, parameter: str, below: float = math.inf, reads: Reads = NUMBERS) -> None:
    _each(names, parameter, "is too large to compute with", lambda number: ABSURD <= number < below, reads)


def _elements(names: str, parameter: str, count: Callable[[Call], float]) -> None:
    problem = "asks for more elements than memory has addresses"
    forbid(names, parameter, problem, NUMBERS, lambda call: _MORE_THAN_MEMORY <= count(call) < 2**63, MemoryError)


def _shape(call: Call) -> list[int]:
    is_spread_out = isinstance(call.shape, Integral) and len(call.args) > 1  # as in `paddle.ones(2, 3)`
    return integers_in(call.args if is_spread_out else call.shape)


def _range_length(call: Call) -> int:
    start, end = (0, call.start) if call.end is None else (call.start, call.end)
    return (end - start) // call.step if type(start) is type(end) is type(call.step) is int else 0


def _negative_sizes_cancel(call: Call) -> bool:
    shape = _shape(call)
    return min(shape) < -1 and math.prod(shape) > 0


def _pools_to_negative_sizes(call: Call, size: Any) -> bool:
    """Whether there are negative sizes whose product is positive, which is all that Paddle tests."""
    sizes = integers_in(size) * (call.x.ndim - 2 if isinstance(size, Integral) else 1)
    return min(sizes) < 0 < math.prod(sizes) and 0 not in call.x.shape


def _has_unusable_levels(call: Call) -> bool:
    levels = _attribute(call, "max_level") - _attribute(call, "min_level") + 1
    return (
        _attribute(call, "refer_scale") % 2**32 == 0
        or not 0 < levels <= call.args[2] <= ABSURD
        or not (0 <= call.args[3] <= ABSURD)
    )


def _miscounts_repeats(call: Call) -> bool:
    if call.output_size is None or not isinstance(call.repeats, int) or call.output_size in (-1, 0):
        return False
    return bool(call.output_size != call.repeats * (call.x.size if call.axis is None else call.x.shape[call.axis]))


_DRAWS = "rand randn standard_normal uniform randint normal log_normal"

_absurd("chunk", "chunks")
_absurd("combinations", "r")
_absurd("diff", "n")
_absurd("linalg.pca_lowrank linalg.svd_lowrank", "niter")
_absurd("repeat_interleave", "repeats", reads=VALUES)
_absurd("unsqueeze unsqueeze_ F.cross_entropy", "axis")
_absurd("_C_ops.unsqueeze_", "#2")
_absurd("F.adaptive_avg_pool2d", "output_size")
_absurd("vision.ops.roi_align", "spatial_scale")
_absurd("shard_index", "nshards", _INT_LIMIT)
_absurd("F.conv2d F.conv3d F.conv._conv_nd", "padding", _INT_LIMIT)
_absurd("F.hsigmoid_loss", "num_classes", _INT_LIMIT)
_absurd("vision.ops.roi_align", "sampling_ratio", _INT_LIMIT)
_absurd("_C_ops.spectral_norm", "#5", _INT_LIMIT)
_each("linalg.matrix_power", "n", "cannot be negated", lambda power: power == -_INT_LIMIT)
_each("eye", "num_rows", "is too large to compute with", lambda rows: rows >= _MORE_THAN_MEMORY)
forbid("eye", "num_rows", "is negative", VALUES, lambda call: call.num_rows.item() < 0, TypeError)
_each("F.pixel_shuffle", "upscale_factor", "must be a small positive number", lambda factor: not 0 <= factor < 2**15)
_each("F.fractional_max_pool2d F.fractional_max_pool3d", "output_size", "is zero", lambda size: size == 0)
_each("vision.ops.deform_conv2d", "deformable_groups", "is zero", lambda groups: groups == 0)
_each("vision.ops.matrix_nms", "nms_top_k", "is zero", lambda count: count == 0)
_elements(f"ones zeros full {_DRAWS}", "shape", lambda call: math.prod(max(size, 0) for size in _shape(call)))
_elements("arange range", "end", _range_length)
_elements("fft.fftfreq fft.rfftfreq", "n", lambda call: call.n // 2)
forbid(
    "bincount", "x", "holds a huge value", VALUES, lambda call: call.x.max().item() >= _MORE_THAN_MEMORY, MemoryError
)
forbid("repeat_interleave", "output_size", "is not the size of the result", SHAPES, _miscounts_repeats)
forbid(_DRAWS, "shape", "has negative sizes", NUMBERS, _negative_sizes_cancel)
forbid(
    " ".join(f"F.{kind}_pool{rank}d" for kind in ("adaptive_avg", "adaptive_max", "fractional_max") for rank in (2, 3)),
    "output_size",
    "has negative sizes",
    NUMBERS,
    lambda call: _pools_to_negative_sizes(call, call.output_size),
)
forbid(
    "F.interpolate F.upsample",
    "size",
    "has negative sizes",
    NUMBERS,
    lambda call: call.mode.lower() == "area" and _pools_to_negative_sizes(call, call.size),
)
forbid("F.affine_grid", "out_shape", "has no batch", NUMBERS, lambda call: not any(n % 2**32 for n in call.out_shape))
forbid("_legacy_C_ops.matrix_nms", "nms_top_k", "is zero", NUMBERS, lambda call: _attribute(call, "nms_top_k") == 0)
forbid("_legacy_C_ops.distribute_fpn_proposals", "max_level", "does not fit the outputs", NUMBERS, _has_unusable_levels)
forbid(
    "split",
    "num_or_sections",
    "is no possible number of pieces",
    NUMBERS,
    lambda call: isinstance(call.num_or_sections, Integral) and not 0 <= int(call.num_or_sections) < ABSURD,
)
