"""Operations that write in place, and their pure forms, which give the new values of what is written.

Those that change their operand's shape or dtype (`reshape_`, `cast_`, `equal_`) are not defined, because a value keeps
one type.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal

from astjit.ir.graph import subscript_items
from astjit.ir.rewrite import is_tensor
from astjit.ops import arguments
from astjit.ops.arguments import axis_of
from astjit.ops.builder import check
from astjit.ops.definitions.arithmetic import through_double
from astjit.ops.definitions.indexing import run_of, subscript_of, with_numbers, wrapped
from astjit.ops.gradients import variable, zeros_like
from astjit.ops.registry import EACH, OPS, declare, define, first, pure_form
from astjit.ops.scalars import Number, example, replaced
from astjit.ops.strided_places import Write, retaken, updated
from astjit.ops.tensors import Tensor, full, require_in_range, select, with_gradient

declare("Tensor", "fill_ zero_", writes=first)
declare("paddle", "increment", writes=first)
declare("Tensor", "set_stop_gradient", writes=first, untracked=True)
declare("Tensor", "set_value", writes=first, untracked=True, fallible=True)
declare("paddle", "bernoulli_ cauchy_ geometric_ log_normal_ normal_", writes=first, random=True)
declare("Tensor", "exponential_ random_ uniform_", writes=first, random=True)


def _as_tensor(value: Any, like: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value.cast(like.dtype)
    return full((), through_double(value, like.dtype), like.dtype)


@pure_form("Tensor.fill_")
def fill(x: Tensor, value: Number) -> Tensor:
    return _as_tensor(value, x).broadcast(x.shape)


pure_form("Tensor.zero_")(functools.partial(fill, value=0))


@pure_form("Tensor.set_value")
def set_value(x: Tensor, value: Tensor) -> Tensor:
    return value.shaped(x.shape)


def _assignment(x: Tensor, subscript: Any, value: Any) -> Write:
    value = _as_tensor(value, x)
    if isinstance(subscript, Tensor) and subscript.dtype == "bool":
        check(value.ndim == 0 and 0 < subscript.ndim <= x.ndim, "its value has axes, or its mask has none")
        check(not value.needs_grad, "Paddle gives a value that is trained a wrong gradient")
        for axis in range(subscript.ndim):
            subscript = subscript.resized(axis, x.shape[axis])
        return Write(x, select(subscript.reshape([*subscript.shape, *[1] * (x.ndim - subscript.ndim)]), value, x))
    items = with_numbers(subscript, x, list(map(example, value.shape)))
    check(not any(item is None for item in items), "its subscript holds None")
    plain = tuple(slice(None) if isinstance(item, Tensor) else item for item in items)
    lengths = [run_of(item, size).length for item, size in zip(plain, x.shape)]
    if value.ndim == 0 and 0 in map(example, lengths) and 0 in lengths:
        return Write(x, _instead_of(value, x))
    check(value.ndim == 0 or all(length > 0 for length in lengths), "it writes a tensor into an empty slice")
    view = subscript_of(x, plain)
    while value.ndim > view.ndim:
        value = value.resized(0, 1).drop(0)
    kept = [item for item in items if isinstance(item, slice | Tensor)]
    axes = [axis for axis, item in enumerate(kept) if isinstance(item, Tensor)]
    return _at_indices(view, value, kept[axes[0]], *axes) if axes else Write(view, value.broadcast(view.shape))


def _at_indices(view: Tensor, value: Tensor, index: Any, axis: int, *others: int) -> Write:
    check(index.ndim == 1 and not others, "its subscript holds more than one vector of indices")
    check(not (view.needs_grad or value.needs_grad), "it has a gradient and a vector of indices")
    index = wrapped(index, view.shape[axis])
    require_in_range(index, view.shape[axis])
    return Write(view, value.broadcast(replaced(view.shape, axis, index.shape[0])), index.along(axis, view.ndim), axis)


def _subscript(x: Any, subscript: Any, value: Any) -> tuple[Any, ...]:
    return subscript_items(subscript)


define("operator.setitem", writes=first, fallible=True, written_part=_subscript, assignment=_assignment)


@pure_form("operator.setitem")
def setitem(x: Tensor, subscript: Any, value: Any) -> Tensor:
    write = _assignment(x, subscript, value)
    return _instead_of(x, write.value) if write.view is x and write.index is None else _overwritten(x, write)


def _instead_of(lost: Tensor, kept: Tensor) -> Tensor:
    """`kept`, with a gradient of zeros for `lost`. An optimizer would skip a weight that had None."""
    if not lost.requires_grad:
        return kept
    return with_gradient(variable(kept), (kept, lambda g: g), (lost, lambda g: zeros_like(lost)))


def _overwritten(x: Tensor, write: Write) -> Tensor:
    """`updated`, with its gradients."""

    def part(g: Tensor) -> Tensor:
        return retaken(write.view, x, g)

    def rest(g: Tensor) -> Tensor:
        return _overwritten(g, Write(part(g), zeros_like(write.value)))

    return with_gradient(updated(x, write), (x, rest), (write.value, part))


def _keeping_shape(twin: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The decomposition in place, where broadcasting cannot make the first operand grow."""
    return functools.wraps(twin)(lambda *args, **kwargs: twin(*args, **kwargs).shaped(first(args, kwargs)[0].shape))


def _in_place(namespace: str, stems: str, **facts: Any) -> None:
    """Add operations such as `add_`, which writes what `add` gives, and so is native if that is."""
    for stem in stems.split():
        twins = [f"{each}.{stem}" for each in (("F",) if namespace == "F" else ("paddle", "Tensor", "F"))]
        twin = next(filter(OPS.__contains__, twins), f"Tensor.{stem}")
        op = define(f"{namespace}.{stem}_", writes=first, out_of_place=twin, **facts)
        if twin in OPS and (decomposition := OPS[twin].decomposition):
            pure_form(op.name)(_keeping_shape(decomposition))


def _rows(x: Any, index: Any = None, *others: Any, **options: Any) -> tuple[Any, ...] | None:
    return (index,) if is_tensor(index) and "dim" not in options else None  # a number there is an axis


def _indices(x: Any, indices: Any = None, *others: Any, **options: Any) -> tuple[Any, ...] | None:
    return tuple(indices) if isinstance(indices, tuple | list) else None


def _slices(x: Any, index: Any = None, axis: Any = None, *others: Any, **options: Any) -> tuple[Any, ...] | None:
    if not (is_tensor(index) and isinstance(axis, int)):
        return None
    return (*[slice(None)] * range(len(x.tensor.shape))[axis], index)


def _elements(
    x: Any, indices: Any = None, values: Any = None, axis: Any = None, *others: Any, **options: Any
) -> tuple[Any, ...] | None:
    if not (is_tensor(indices) and isinstance(axis, int)):
        return None
    subscript: list[Any] = [EACH] * len(x.tensor.shape)
    subscript[axis] = indices
    return tuple(subscript)


def _scattered(x: Any, dim: Any = None, index: Any = None, *others: Any, **options: Any) -> tuple[Any, ...] | None:
    return _elements(x, index, axis=dim)


def _put(
    x: Tensor,
    indices: Tensor,
    values: Tensor,
    axis: int,
    reduce: Literal["assign"] = "assign",
    include_self: Literal[True] = True,
    broadcast: Literal[True] = True,
) -> Write:
    axis = axis_of(axis, x.ndim)
    check(not (x.needs_grad or values.needs_grad), "it has a gradient")
    check(values.dtype == x.dtype and indices.ndim == x.ndim, "its operands' dtypes or ranks differ")
    check(indices.shape[axis] <= x.shape[axis], "it has more indices than the axis has places")
    index, shape = arguments.indices(indices), replaced(x.shape, axis, indices.shape[axis])
    require_in_range(index, x.shape[axis])
    return Write(x, values.broadcast(shape), index, axis)


_in_place("Tensor", "put_along_axis", fallible=True, written_part=_elements, assignment=_put)
pure_form("Tensor.put_along_axis_")(
    functools.wraps(_put)(lambda x, *args, **kwargs: updated(x, _put(x, *args, **kwargs)))
)
_in_place(
    "paddle",
    """abs acos acosh add addmm asin asinh atan atanh baddbmm bitwise_and bitwise_invert bitwise_left_shift
    bitwise_not bitwise_or bitwise_right_shift bitwise_xor clip copysign cos cosh digamma erf expm1 frac gammaln
    hypot i0 ldexp lgamma log log10 log1p log2 logit masked_fill multigammaln multiply nan_to_num neg polygamma
    renorm scale sin sinc sinh square subtract tan tanh tril triu trunc""",
)
_in_place("paddle", "divide floor_divide gammainc gammaincc gcd lcm mod pow", fallible=True)
_in_place("paddle", "index_fill masked_scatter", fallible=True)
_in_place("paddle", "scatter_add", fallible=True, written_part=_scattered)
_in_place("paddle", "scatter", fallible=True, written_part=_rows)
_in_place("paddle", "index_put", fallible=True, written_part=_indices)
_in_place("paddle", "index_add", fallible=True, written_part=_slices)
_in_place("Tensor", "ceil erfinv exp fill_diagonal fill_diagonal_tensor floor lerp reciprocal round rsqrt sigmoid sqrt")
_in_place("F", "elu hardtanh leaky_relu relu softmax thresholded_relu")
