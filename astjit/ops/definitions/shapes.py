"""Operations that only move elements: views, splitting and joining, repeating and padding."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Literal

from astjit.ir.graph import Node, Value
from astjit.ops.arguments import axes_of, axis_of, fixed, flat_unless, integers, result_sizes, spread, tensors
from astjit.ops.builder import check, recorded_dtype
from astjit.ops.registry import after, declare, operation
from astjit.ops.scalars import Number, Shape, Size, example, pinned, product, replaced, same, single, unify
from astjit.ops.tensors import Tensor, concat, full, iota, select

_VIEW = {"view": True, "sized_by": after(1)}
_SHARED = {**_VIEW, "shares": True}
_PERMUTED = {**_SHARED, "strides": "permuted"}
_PICKED = {**_VIEW, "strides": "picked"}


def reshape_to(x: Tensor, shape: Shape) -> Tensor:
    """`x` in a shape of which one size may be -1. The run exits unless the number of elements stays the same."""
    sizes = list(shape)
    unknown = [axis for axis, size in enumerate(sizes) if size < 0]
    if unknown:
        check(len(unknown) == 1 and sizes[unknown[0]] == -1, "its shape has negative sizes other than one -1")
        sizes[unknown[0]] = x.size // product(replaced(sizes, unknown[0]))
    unify(x.size, product(sizes))
    result = x.reshape(sizes)
    result.elements = x.elements
    return result


def _skip_wrapper(node: Node, used: set[Value]) -> None:
    """Call the kernel directly if the operand cannot have the shape already, the one case that the wrapper adds."""
    match node.args:
        case (Value() as x, [*sizes]) if all(type(size) is int for size in sizes):
            if not node.kwargs and (-1 in sizes or len(sizes) != len(x.tensor.shape)):
                node.callee = "_C_ops.reshape"


@operation("paddle.reshape", "_C_ops.reshape", respell=_skip_wrapper, **_SHARED)
def reshape(x: Tensor, *sizes: Any, shape: Any = None) -> Tensor:
    own = x.shape
    wanted = result_sizes(sizes, shape)
    for axis, size in enumerate(wanted):
        # A 0 copies the operand's size.
        if not (axis < x.ndim and same(size, own[axis])) and size == 0:
            check(axis < x.ndim and x.size > 0, "a size of 0 has no size to copy")
            wanted[axis] = own[axis]
    return reshape_to(x, wanted)


@operation("paddle.view", reads_strides=True, **_SHARED)
def view(x: Tensor, *sizes: Any, shape: Any = None) -> Tensor:
    wanted = spread(sizes, shape)
    check(all(size != 0 for size in wanted), "its shape has a size of 0")
    return reshape_to(x, wanted)


@operation("paddle.flatten", "paddle.ravel", **_SHARED)
def flatten(x: Tensor, start_axis: int = 0, stop_axis: int = -1) -> Tensor:
    if x.ndim == 0:
        return x.reshape([1])
    start, stop = axis_of(start_axis, x.ndim), axis_of(stop_axis, x.ndim) + 1
    return x.reshape([*x.shape[:start], product(x.shape[start:stop]), *x.shape[stop:]])


@operation("paddle.unflatten", **_SHARED)
def unflatten(x: Tensor, axis: int, shape: list[Size]) -> Tensor:
    return reshape(x, replaced(x.shape, axis_of(axis, x.ndim), *shape))


@operation("paddle.squeeze", **_SHARED)
def squeeze(x: Tensor, axis: Any = None) -> Tensor:
    return x.drop(*[axis for axis in axes_of(axis, x.ndim) if x.shape[axis] == 1])


@operation("paddle.unsqueeze", **_SHARED)
def unsqueeze(x: Tensor, axis: list[Size]) -> Tensor:
    sizes = list(x.shape)
    for position in axis:
        sizes.insert(axis_of(position, len(sizes) + 1), 1)
    return reshape_to(x, sizes)


def swap(x: Tensor, axis1: Any, axis2: Any) -> Tensor:
    perm = list(range(x.ndim))
    first, second = axis_of(axis1, x.ndim), axis_of(axis2, x.ndim)
    perm[first], perm[second] = second, first
    return x.transpose(perm)


@operation("paddle.transpose", **_PERMUTED)
def transpose(x: Tensor, *axes: Any, perm: Any = None) -> Tensor:
    return swap(x, *axes) if len(axes) == 2 else permute(x, *axes, axis=perm)


@operation("paddle.permute", **_PERMUTED)
def permute(x: Tensor, *axes: Any, axis: Any = None) -> Tensor:
    return x.transpose([axis_of(position, x.ndim) for position in spread(axes, axis)])


@operation("Tensor.T", "paddle.t", view=True, shares=True, strides="permuted")
def reverse_axes(x: Tensor) -> Tensor:
    return x.transpose(reversed(range(x.ndim)))


@operation("Tensor.mT", "paddle.matrix_transpose", view=True, shares=True, strides="permuted")
def swap_last(x: Tensor) -> Tensor:
    return swap(x, -1, -2)


@operation("paddle.moveaxis", **_PERMUTED)
def moveaxis(x: Tensor, source: list[Size], destination: list[Size]) -> Tensor:
    sources, destinations = ([axis_of(axis, x.ndim) for axis in side] for side in (source, destination))
    perm = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(destinations, sources)):
        perm.insert(place, axis)
    return x.transpose(perm)


@operation("paddle.expand", "paddle.broadcast_to", takes_none=True, **_VIEW)
def expand(x: Tensor, *sizes: Any, shape: Any = None) -> Tensor:
    wanted = result_sizes(sizes, shape)
    added = len(wanted) - x.ndim
    for axis, size in enumerate(wanted):
        if size < 0:
            check(size == -1 and axis >= added >= 0, "a negative size has no size to copy")
            wanted[axis] = x.shape[axis - added]
    return x.broadcast(wanted)


@operation("paddle.expand_as", view=True)
def expand_as(x: Tensor, y: Tensor) -> Tensor:
    return x.broadcast(y.shape)


def repeat_along(x: Tensor, axis: int, count: Size, each: bool) -> Tensor:
    """Repeat each element of an axis, or else the axis as a whole."""
    if same(count, 1):
        return x
    check(count > 0, "it repeats fewer than once")
    new = axis + each
    spaced = x.unsqueeze(new)
    return spaced.broadcast(replaced(spaced.shape, new, count)).reshape(replaced(x.shape, axis, x.shape[axis] * count))


@operation("paddle.tile", "Tensor.repeat", sized_by=after(1))
def tile(x: Tensor, *counts: Any, repeat_times: Any = None) -> Tensor:
    repeats = spread(counts, repeat_times)
    x = x.reshape([1] * (len(repeats) - x.ndim) + list(x.shape))
    for axis, count in enumerate(repeats, x.ndim - len(repeats)):
        x = repeat_along(x, axis, count, each=False)
    return x


@operation("paddle.repeat_interleave", sized_by=after(1))
def repeat_interleave(x: Tensor, repeats: Size, axis: int | None = None) -> Tensor:
    return repeat_along(*flat_unless(x, axis), repeats, each=True)


@operation("paddle.meshgrid", view=True, takes_list=True)
def meshgrid(*vectors: Any, indexing: Literal["ij"] = "ij") -> list[Tensor]:
    parts = tensors(vectors[0] if len(vectors) == 1 else vectors)
    check(all(part.ndim == 1 for part in parts), "an operand is not a vector")
    shape = [part.shape[0] for part in parts]
    return [part.along(axis, len(parts)).broadcast(shape) for axis, part in enumerate(parts)]


@operation("paddle.split", takes_none=True, **_PICKED)
@operation("paddle.chunk", takes_none=True, **_VIEW)
@operation("Tensor.split_with_sizes", **_PICKED)
def split(x: Tensor, num_or_sections: Any, axis: int = 0) -> list[Tensor]:
    axis = axis_of(axis, x.ndim)
    total = x.shape[axis]
    if isinstance(num_or_sections, tuple | list):
        lengths = integers(num_or_sections)
        rest = total - sum(length for length in lengths if length >= 0)
        lengths = [rest if length == -1 else length for length in lengths]
    else:
        count = fixed(num_or_sections)
        lengths = [total // count] * count
    check(all(length > 0 for length in lengths), "a part is empty")
    unify(total, sum(lengths))
    return [x.slice(axis, start, length) for start, length in zip(accumulate(lengths, initial=0), lengths)]


@operation("paddle.unbind", takes_none=True, shares=True, **_PICKED)
@operation("paddle.unstack", sized_by=after(1))
def unbind(x: Tensor, axis: int = 0) -> list[Tensor]:
    axis = axis_of(axis, x.ndim)
    return [x.slice(axis, index, 1).drop(axis) for index in range(pinned(x.shape[axis]))]


def _with_sizes(result: Tensor, parts: Sequence[Tensor]) -> Tensor:
    if result.ndim == 1 and all(part.elements for part in parts):
        result.elements = tuple(size for part in parts for size in part.elements or ())
    return result


@operation("paddle.concat", sized_by=after(1), saves="nothing", takes_list=True, takes_empty=True)
def concatenate(x: list[Tensor], axis: int = 0) -> Tensor:
    check(all(part.ndim == x[0].ndim for part in x), "its operands' ranks differ")
    axis = axis_of(axis, x[0].ndim)
    sections = {tuple(map(example, replaced(part.shape, axis))) for part in x if not same(part.shape[axis], 0)}
    check(len(sections) < 2 and all(map(all, sections)), "an operand is empty across its axis, or differs there")
    return _with_sizes(concat(x, axis), x)


@operation("paddle.stack", sized_by=after(1), takes_list=True)
def stack(x: list[Tensor], axis: int = 0) -> Tensor:
    axis = axis_of(axis, x[0].ndim + 1)
    return _with_sizes(concat([part.unsqueeze(axis) for part in x], axis), x)


@operation("paddle.flip")
def flip(x: Tensor, axis: list[Size]) -> Tensor:
    check(axis, "it is given no axis")
    for position in axes_of(axis, x.ndim):
        x = x.flip(position)
    return x


@operation("paddle.roll")
def roll(x: Tensor, shifts: list[Size], axis: Any = None) -> Tensor:
    if axis is None:
        return roll(x.reshape([x.size]), shifts, 0).reshape(x.shape)
    check(len(shifts) == len(integers(axis)), "it does not have one shift for each axis")
    for shift, position in zip(shifts, integers(axis)):
        along = axis_of(position, x.ndim)
        size = x.shape[along]
        wrapped = shift % size
        if wrapped != 0:
            x = concat([x.slice(along, size - wrapped, wrapped), x.slice(along, 0, size - wrapped)], along)
    return x


def offsets(x: Tensor) -> Tensor:
    """For each element of a stack of matrices, how far it is above the diagonal."""
    check(x.ndim >= 2, "its operand has fewer than two axes")
    return iota(x.shape[-2:], 1) - iota(x.shape[-2:], 0)


@operation("paddle.tril")
def tril(x: Tensor, diagonal: Size = 0) -> Tensor:
    return select(offsets(x) <= diagonal, x, 0)


@operation("paddle.triu")
def triu(x: Tensor, diagonal: Size = 0) -> Tensor:
    return select(offsets(x) >= diagonal, x, 0)


def pad_axis(x: Tensor, axis: int, before: Size, after: Size, mode: str = "constant", value: Any = 0) -> Tensor:
    """Pad one axis at both ends, in one of Paddle's modes."""
    size = x.shape[axis]

    def margin(width: Size, at_end: bool) -> list[Tensor]:
        if same(width, 0) or width == 0:
            return []
        check(width > 0, "a width is negative")
        shape = replaced(x.shape, axis, width)
        if mode == "constant":
            return [full(shape, value, x.dtype)]
        if mode == "replicate":
            check(size > 0, "the axis that it pads is empty")
            return [x.slice(axis, size - 1 if at_end else 0, 1).broadcast(shape)]
        check(width < size, "a width is as large as its axis")
        if mode == "reflect":
            return [x.slice(axis, size - 2 if at_end else width, width, -1)]
        check(mode == "circular", f"`mode` is {mode!r}")
        return [x.slice(axis, 0 if at_end else size - width, width)]

    return concat([*margin(before, at_end=False), x, *margin(after, at_end=True)], axis)


@operation("F.pad", sized_by=(1, "pad"))
def pad(
    x: Tensor,
    pad: Any,
    mode: str = "constant",
    value: Number = 0.0,
    data_format: str | None = None,
    pad_from_left_axis: bool = True,
) -> Tensor:
    check(isinstance(pad, tuple | list), "`pad` is not a list")
    widths = integers(pad)
    check(len(widths) % 2 == 0 and len(widths) <= 2 * x.ndim, "`pad` does not hold two widths for some of the axes")
    is_spatial = len(widths) == 2 * (x.ndim - 2)
    check(is_spatial or mode == "constant", "it pads other axes than the spatial ones with no constant")
    check(x.dtype == "float32" or single(value) == pinned(value), "Paddle may round `value` to float32")
    last = x.ndim - 1 - (is_spatial and data_format is not None and data_format.upper().endswith("C"))
    from_left = len(widths) == 2 * x.ndim and pad_from_left_axis
    for index in range(len(widths) // 2):
        x = pad_axis(x, index if from_left else last - index, widths[2 * index], widths[2 * index + 1], mode, value)
    return x


@operation("F.pixel_shuffle", sized_by=after(1))
def pixel_shuffle(x: Tensor, upscale_factor: int, data_format: Literal["NCHW"] = "NCHW") -> Tensor:
    batch, _, height, width = x.shape
    blocks = reshape_to(x, [batch, -1, upscale_factor, upscale_factor, height, width]).transpose([0, 1, 4, 2, 5, 3])
    return blocks.reshape([batch, blocks.shape[1], height * upscale_factor, width * upscale_factor])


def of_sizes(sizes: Sequence[Size], dtype: str) -> Tensor:
    """A vector that holds these sizes, and remembers them."""
    result = concat([full([1], size, dtype) for size in sizes], 0)
    result.elements = tuple(sizes)
    return result


@operation("paddle.shape", gives_counts=True)
def shape_of(x: Any) -> Tensor:
    return of_sizes(x.shape, recorded_dtype())


@operation("paddle.numel", gives_counts=True)
def numel(x: Any) -> Tensor:
    return reshape_to(of_sizes([x.size], recorded_dtype()), [])


@operation("F.channel_shuffle")
def channel_shuffle(x: Tensor, groups: int, data_format: Literal["NCHW"] = "NCHW") -> Tensor:
    return swap(reshape_to(x, replaced(x.shape, 1, groups, -1)), 1, 2).reshape(x.shape)


declare("paddle", "block_diag broadcast_tensors column_stack dstack hstack is_empty rank row_stack vstack")
declare("paddle", "combinations crop diag diag_embed diagflat rot90", sized_by=after(1))
declare("paddle", "as_complex view_as view_as_complex", view=True, reads_strides=True)
declare("paddle", "as_real cartesian_prod view_as_real", view=True)
declare("paddle", "as_strided", reads_strides=True, **_PICKED)
declare("paddle", "narrow unfold", **_PICKED)
declare("paddle", "diagonal", **_PERMUTED)
declare("paddle", "dsplit hsplit tensor_split vsplit", **_VIEW)
declare("F", "diag_embed pixel_unshuffle zeropad2d", sized_by=after(1))
declare("_C_ops", "numel", gives_counts=True)
declare("_C_ops", "concat", sized_by=after(1))
declare("_C_ops", "split", **_PICKED)
