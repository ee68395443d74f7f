"""Symbolic tensors, in which decompositions are written as ordinary Python.

Arithmetic on a `Tensor` adds primitives to the graph being built; it broadcasts, and gives numbers the tensor's dtype.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from astjit.ir.dtypes import dtype_named
from astjit.ir.primitives import COMPARISONS
from astjit.ops import scalars
from astjit.ops.builder import BUILDER, Refusal, check
from astjit.ops.scalars import Scalar, Shape, Size, broadcast_shapes, product, replaced, resolved, same, same_shape


def _tensor_method(op: str, reflected: bool = False) -> Callable[[Any, Any], Tensor]:
    return (lambda x, y: elementwise(op, y, x)) if reflected else (lambda x, y: elementwise(op, x, y))


class Source(NamedTuple):
    """The primitive that made a tensor, which differentiation retraces."""

    op: str
    operands: Sequence[Any]
    attributes: dict[str, Any]


class Tensor:
    """A symbolic tensor, of which `value` is the builder's handle. Its methods take no negative axes."""

    __slots__ = ("_epoch", "_shape", "_simplest", "dtype", "elements", "location", "requires_grad", "source", "value")
    __array_ufunc__ = None  # a NumPy number on the left defers to the reflected method

    def __init__(self, value: Any, dtype: str, shape: Shape, requires_grad: bool) -> None:
        self.value = value
        self.dtype = dtype_named(dtype)
        self.location = BUILDER.get().location
        self._shape = tuple(shape)
        self._epoch = -1 if Scalar in map(type, shape) else None  # of the numbers when `_simplest` was found
        self._simplest = self._shape
        self.requires_grad = requires_grad
        self.elements: tuple[Size, ...] | None = None  # known for the small integer tensors that hold sizes
        self.source: Source | None = None

    @property
    def shape(self) -> tuple[Size, ...]:
        if self._epoch is not None and self._epoch != (epoch := BUILDER.get().numbers.epoch):
            self._epoch, self._simplest = epoch, resolved(self._shape)
        return self._simplest

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.is_float

    @property
    def needs_grad(self) -> bool:
        """Whether a gradient may flow into it. If not, a decomposition may choose a form whose gradient is wrong."""
        return self.requires_grad and BUILDER.get().differentiable

    __add__, __radd__ = _tensor_method("add"), _tensor_method("add", reflected=True)
    __sub__, __rsub__ = _tensor_method("sub"), _tensor_method("sub", reflected=True)
    __mul__, __rmul__ = _tensor_method("mul"), _tensor_method("mul", reflected=True)
    __truediv__, __rtruediv__ = _tensor_method("div"), _tensor_method("div", reflected=True)
    __floordiv__, __mod__ = _tensor_method("floordiv"), _tensor_method("mod")
    __and__, __or__, __xor__ = _tensor_method("and"), _tensor_method("or"), _tensor_method("xor")
    __lt__, __le__ = _tensor_method("lt"), _tensor_method("le")
    __gt__, __ge__ = _tensor_method("gt"), _tensor_method("ge")
    eq, ne = _tensor_method("eq"), _tensor_method("ne")

    def __neg__(self) -> Tensor:
        return self.apply("neg")

    def __abs__(self) -> Tensor:
        return self.apply("abs")

    def __invert__(self) -> Tensor:
        return self.apply("not")

    def __bool__(self) -> bool:
        raise Refusal("a tensor is given for a flag")

    def apply(self, op: str) -> Tensor:
        """Apply a unary primitive."""
        return emit(op, [self], self.dtype, self.shape)

    def cast(self, dtype: str) -> Tensor:
        return self if dtype == self.dtype else emit("cast", [self], dtype, self.shape)

    def detach(self) -> Tensor:
        if not self.needs_grad:
            return self
        return BUILDER.get().emit("reshape", [self], {}, self.dtype, self.shape, detach=True)

    def reshape(self, shape: Shape) -> Tensor:
        """The same elements in another shape. The caller makes sure that their number stays the same."""
        shape = resolved(shape)
        return self if same_shape(shape, self.shape) else emit("reshape", [self], self.dtype, shape)

    def unsqueeze(self, axis: int) -> Tensor:
        return self.reshape((*self.shape[:axis], 1, *self.shape[axis:]))

    def drop(self, *axes: int) -> Tensor:
        """The same elements without these axes, whose size is 1."""
        return self.reshape([size for axis, size in enumerate(self.shape) if axis not in axes])

    def along(self, axis: int, rank: int) -> Tensor:
        """A vector, laid along one axis of so many."""
        return self.reshape(replaced([1] * rank, axis, self.size))

    def transpose(self, perm: Iterable[int]) -> Tensor:
        perm, shape = tuple(perm), self.shape
        check(sorted(perm) == list(range(self.ndim)), "its axes are no permutation of its operand's")
        if perm == tuple(range(self.ndim)):
            return self
        return emit("transpose", [self], self.dtype, [shape[axis] for axis in perm], perm=perm)

    def move(self, source: int, destination: int) -> Tensor:
        perm = [axis for axis in range(self.ndim) if axis != source]
        perm.insert(destination, source)
        return self.transpose(perm)

    def broadcast(self, shape: Shape) -> Tensor:
        if same_shape(self.shape, shape):
            return self
        check(len(shape) >= self.ndim, "an operand has more axes than the shape that it must take")
        x = self.reshape((1,) * (len(shape) - self.ndim) + self.shape)
        for axis, size in enumerate(shape):
            own = x.shape[axis]
            if not (same(own, 1) or same(own, size)):
                x = x.resized(axis, 1 if scalars.example(own) == 1 and scalars.example(size) != 1 else size)
        shape = resolved(shape)
        return x if same_shape(x.shape, shape) else emit("broadcast", [x], x.dtype, shape)

    def resized(self, axis: int, size: Size) -> Tensor:
        """The same tensor, whose type says `size` for an axis that eager requires to have it."""
        size = scalars.unify(size, self.shape[axis])
        return self.reshape(replaced(self.shape, axis, size))

    def shaped(self, shape: Shape) -> Tensor:
        """The same tensor, whose type says the shape that eager requires it to have."""
        check(self.ndim == len(shape), "its operands' ranks differ")
        for axis, size in enumerate(shape):
            self = self.resized(axis, size)
        return self

    def slice(self, axis: int, start: Size, length: Size, step: int = 1) -> Tensor:
        """A run of positions on one axis. The caller makes sure that it is in range."""
        if step == 1 and same(length, self.shape[axis]):
            return self
        starts = replaced([0] * self.ndim, axis, start)
        steps = replaced([1] * self.ndim, axis, step)
        return emit("slice", [self], self.dtype, replaced(self.shape, axis, length), starts=starts, steps=steps)

    def flip(self, axis: int) -> Tensor:
        return self.slice(axis, self.shape[axis] - 1, self.shape[axis], -1)

    def gather(self, index: Tensor, axis: int) -> Tensor:
        """Pick along an axis by an `index` that has this tensor's rank, and is broadcast on the other axes."""
        index = index.broadcast(replaced(self.shape, axis, index.shape[axis]))
        return emit("gather", [self, index], self.dtype, index.shape, axis=axis)

    def take(self, index: Tensor, axis: int) -> Tensor:
        """Pick whole slices along an axis, which is replaced by the axes of `index`."""
        return self.gather(index.along(axis, self.ndim), axis).reshape(replaced(self.shape, axis, *index.shape))

    def reduce(self, op: str, axes: Iterable[int]) -> Tensor:
        """Apply a reducing primitive. The axes stay, with size 1."""
        axes, shape = tuple(sorted(axes)), self.shape
        if not axes:
            return self
        if op != "reduce_sum":
            check(all(shape[axis] > 0 for axis in axes), "an axis that it reduces is empty")
        dtype = "int64" if op in ("argmax", "argmin") else self.dtype
        return emit(op, [self], dtype, [1 if axis in axes else size for axis, size in enumerate(shape)], axes=axes)

    def sum(self, axes: Iterable[int]) -> Tensor:
        return self.reduce("reduce_sum", axes)

    def mean(self, axes: Iterable[int]) -> Tensor:
        axes = tuple(axes)
        return self.sum(axes) / product(self.shape[axis] for axis in axes)


def emit(op: str, args: Sequence[Any], dtype: str, shape: Shape, **attributes: Any) -> Tensor:
    """Add one primitive of `astjit.ir.primitives`, whose result has this dtype and shape."""
    return BUILDER.get().emit(op, args, attributes, dtype, shape)


def full(shape: Shape, number: Any, dtype: str) -> Tensor:
    number = scalars.python_number(number)
    if dtype == "bool":
        number = scalars.compute("bool", number)
    elif dtype_named(dtype).is_int:
        number = scalars.compute("int", number)
        limit = 2**31 if dtype == "int32" else 2**63
        fits = (dtype == "int64" and isinstance(number, Scalar)) or -limit <= number < limit
        check(fits, f"a number does not fit {dtype}")
    elif not isinstance(number, Scalar):
        number = scalars.single(number) if dtype == "float32" else float(number)
    return emit("full", [number], dtype, shape)


def iota(shape: Shape, axis: int = 0, dtype: str = "int64") -> Tensor:
    """A tensor in which each element is its own index along the axis."""
    return emit("iota", [], "int64", shape, axis=axis).cast(dtype)


def constant(array: np.ndarray) -> Tensor:
    return emit("constant", [array], array.dtype.name, array.shape)


def _aligned(operands: Sequence[Any], shape: Shape) -> list[Tensor]:
    dtypes = {x.dtype for x in operands if isinstance(x, Tensor)}
    check(len(dtypes) == 1, "its operands' dtypes differ")
    dtype = dtypes.pop()
    return [x.broadcast(shape) if isinstance(x, Tensor) else full(shape, x, dtype) for x in operands]


def elementwise(op: str, x: Any, y: Any) -> Tensor:
    """Apply a binary primitive to tensors of one dtype, or to a tensor and a number."""
    shape = broadcast_shapes(*(operand.shape for operand in (x, y) if isinstance(operand, Tensor)))
    x, y = _aligned((x, y), shape)
    return emit(op, [x, y], "bool" if op in COMPARISONS else x.dtype, shape)


def select(condition: Tensor, x: Any, y: Any) -> Tensor:
    check(condition.dtype == "bool", "its condition does not hold bools")
    shape = broadcast_shapes(*(operand.shape for operand in (condition, x, y) if isinstance(operand, Tensor)))
    x, y = _aligned((x, y), shape)
    return emit("select", [condition.broadcast(shape), x, y], x.dtype, shape)


def gated(x: Tensor, condition: Tensor) -> Tensor:
    """`x` times 1 or 0, which is how most of Paddle's kernels mask. Unlike a `select`, it makes NaN of an infinity."""
    return x * select(condition, full((), 1, x.dtype), 0)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    parts = [part for part in parts if not same(part.shape[axis], 0)]
    check(parts, "its operands are empty")
    check(len({(part.dtype, part.ndim) for part in parts}) == 1, "its operands' dtypes or ranks differ")
    if len(parts) == 1:
        return parts[0]
    parts = [part.shaped(replaced(parts[0].shape, axis, part.shape[axis])) for part in parts]
    length = sum(part.shape[axis] for part in parts)
    return emit("concat", parts, parts[0].dtype, replaced(parts[0].shape, axis, length), axis=axis)


def scan(step: Callable[[Scalar, Tensor], Tensor], initial: Tensor, count: Size, *read: Tensor) -> Tensor:
    """`initial` and the `count` states after it, stacked. `read` is what else they depend on, for differentiation."""
    states = BUILDER.get().scan(step, initial, count)
    states.source = Source("scan", [initial, *read], {})
    return states


def with_gradient(y: Tensor, *rules: tuple[Tensor, Callable[[Tensor], Tensor]]) -> Tensor:
    """Differentiate `y`, which was just computed, by rules that take its gradient to those of other tensors.

    A derived gradient equals eager's on paper, but not where a factor is zero or infinite. So what Paddle
    differentiates in one kernel states that kernel's formula.
    """
    y.source = Source("custom", [x for x, _ in rules], {"rules": [rule for _, rule in rules]})
    return y


def with_slope(y: Tensor, x: Tensor, slope: Callable[[], Any]) -> Tensor:
    """`with_gradient`, for a function of each element whose gradient is one product."""
    return with_gradient(y, (x, lambda g: g * slope()))


def require(condition: Tensor) -> None:
    """Make the run exit unless every element is true."""
    builder = BUILDER.get()
    builder.expect(builder.item(condition.reduce("reduce_min", range(condition.ndim)), True), True)


def require_in_range(index: Tensor, size: Size) -> None:
    """Make the run exit unless every index is a position on an axis of this size, counted from the start."""
    require((index >= 0) & (index < size))
