"""Where the elements of a view lie in the tensor that it was taken of, and writing them there."""

from typing import NamedTuple

from astjit.ir.sizes import dense_strides
from astjit.ops.builder import Refusal
from astjit.ops.scalars import Shape, Size, replaced, same, same_shape
from astjit.ops.tensors import Source, Tensor, emit


class Write(NamedTuple):
    """`view[...] = value`. An `index`, in range and broadcast to the value, gives each element its place on `axis`."""

    view: Tensor
    value: Tensor
    index: Tensor | None = None  # type: ignore[assignment]
    axis: int = 0


def updated(base: Tensor, write: Write) -> Tensor:
    """What a tensor holds after a write into a view of it."""
    view, value, index, axis = write
    place, distances = place_of(view, base), []
    if place is None:
        raise Refusal("it writes into what may be a copy")
    offset, strides = place
    if index is not None:
        distances = [(index * strides[axis]).broadcast(value.shape)]
        strides = replaced(strides, axis, 0)
    return emit("update", [base, value, *distances], base.dtype, base.shape, offset=offset, strides=tuple(strides))


def retaken(view: Tensor, base: Tensor, other: Tensor) -> Tensor:
    """The view of `other` that `view` is of `base`."""
    for (op, _, attributes), shape in _steps(view, base):
        other = emit(op, [other], other.dtype, shape, **attributes)
    return other


def place_of(view: Tensor, base: Tensor) -> tuple[Size, Shape] | None:
    """The offset and the strides of a view in its contiguous base. None if Paddle might have made a copy."""
    offset: Size = 0
    strides: Shape = dense_strides(base.shape)
    for (op, (x, *_), attributes), shape in _steps(view, base):
        if op == "slice":
            offset += sum(start * stride for start, stride in zip(attributes["starts"], strides))
            strides = [stride * step for stride, step in zip(strides, attributes["steps"])]
        elif op == "transpose":
            strides = [strides[axis] for axis in attributes["perm"]]
        elif op == "reshape" and same_shape(_long(x.shape, x.shape), _long(shape, shape)):
            kept = iter(_long(x.shape, strides))
            strides = [0 if same(size, 1) else next(kept) for size in shape]
        elif op == "reshape" and same_shape(_long(x.shape, strides), _long(x.shape, dense_strides(x.shape))):
            strides = dense_strides(shape)
        else:
            return None
    return offset, strides


def _steps(view: Tensor, base: Tensor) -> list[tuple[Source, Shape]]:
    """The primitives that lead from the base to the view, each with the shape of its result."""
    steps: list[tuple[Source, Shape]] = []
    while view is not base and view.source:
        steps.append((view.source, view.shape))
        view = view.source.operands[0]
    return steps[::-1]


def _long(shape: Shape, numbers: Shape) -> Shape:
    """Of one number for each axis, those of the axes whose size is not 1."""
    return [number for size, number in zip(shape, numbers) if not same(size, 1)]
