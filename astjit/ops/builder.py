"""Symbolic tensors and numbers, in which decompositions are written as ordinary Python.

Arithmetic on a `Tensor` adds primitives to the graph being built; it broadcasts, and gives numbers the tensor's dtype.
A `Scalar` is a number known only at run time. Branching on one takes the way that the recording took, and makes the
run exit if it would have gone the other way.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from astjit.ops.primitives import COMPARISONS
from astjit.ops.table import TABLE

Function = TypeVar("Function", bound=Callable[..., Any])


class Unsupported(Exception):
    """The decomposition does not cover this call, which therefore stays as it is."""


class Builder(Protocol):
    """What `astjit.graph.lower` provides while a decomposition runs."""

    dtype: str  # of the call's first recorded result
    shape: tuple[int, ...]  # likewise, as it was when recorded
    differentiable: bool  # whether a recorded result requires a gradient

    def emit(
        self, op: str, args: Sequence[Any], attributes: dict[str, Any], dtype: str, shape: Shape, detach: bool = False
    ) -> Tensor:
        """Add a primitive that gives a tensor."""

    def item(self, x: Tensor, example: Any) -> Scalar:
        """The one element of a tensor."""

    def scan(self, step: Callable[[Scalar, Tensor], Tensor], initial: Tensor, count: Size) -> Tensor:
        """`initial`, and each of the `count` states that `step(index, state)` makes of the one before, stacked."""

    def compute(self, name: str, *operands: Any) -> Any:
        """Apply the primitive `scalar.<name>`."""

    def resolve(self, number: Any) -> Any:
        """The simplest form of a number, given what has been assumed so far."""

    def expect(self, number: Any, constant: Any) -> None:
        """Exit unless they are equal."""


BUILDER: ContextVar[Builder] = ContextVar("builder")

# Also holds the pure forms of in-place operations, which are no rows of the table.
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}


def decomposes(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for name in names:
            assert name not in DECOMPOSITIONS, f"{name} is decomposed twice"
            DECOMPOSITIONS[name] = function
            if name in TABLE:
                TABLE[name].decompose = function
        return function

    return register


def _scalar_method(name: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Scalar, other: Any) -> Any:
        if not isinstance(other, Scalar | int | float):
            return NotImplemented
        return compute(name, other, self) if reflected else compute(name, self, other)

    return method


class Scalar:
    """`form` is the builder's canonical expression, equal for scalars that are certainly equal."""

    __slots__ = ("example", "form", "kind", "simplest_in")

    def __init__(self, kind: type, form: Any, example: Any) -> None:
        self.kind = kind
        self.form = form
        self.example = example
        self.simplest_in = -1  # the builder's epoch in which it last found no simpler form

    __add__, __radd__ = _scalar_method("add"), _scalar_method("add", reflected=True)
    __sub__, __rsub__ = _scalar_method("sub"), _scalar_method("sub", reflected=True)
    __mul__, __rmul__ = _scalar_method("mul"), _scalar_method("mul", reflected=True)
    __truediv__, __rtruediv__ = _scalar_method("truediv"), _scalar_method("truediv", reflected=True)
    __floordiv__, __rfloordiv__ = _scalar_method("floordiv"), _scalar_method("floordiv", reflected=True)
    __mod__, __rmod__ = _scalar_method("mod"), _scalar_method("mod", reflected=True)
    __pow__ = _scalar_method("pow")
    __eq__, __ne__ = _scalar_method("eq"), _scalar_method("ne")
    __lt__, __le__ = _scalar_method("lt"), _scalar_method("le")
    __gt__, __ge__ = _scalar_method("gt"), _scalar_method("ge")

    def __neg__(self) -> Any:
        return compute("neg", self)

    def __abs__(self) -> Any:
        return compute("abs", self)

    def __bool__(self) -> bool:
        return bool(pinned(compute("bool", self)))


Size = int | Scalar
Shape = Sequence[Size]


def compute(name: str, *operands: Any) -> Any:
    return BUILDER.get().compute(name, *operands)


def example(number: Any) -> Any:
    return number.example if isinstance(number, Scalar) else number


def pinned(number: Any) -> Any:
    """The constant that a number was when recorded. The run exits if it is another."""
    builder = BUILDER.get()
    number = builder.resolve(number)
    if isinstance(number, Scalar):
        builder.expect(number, number.example)
    return example(number)


def check(condition: Any) -> None:
    """Cover only the calls, and the runs, in which the condition holds."""
    if not condition:
        raise Unsupported


def same(a: Size, b: Size) -> bool:
    """Whether two sizes are known to be equal, with no further assumption."""
    if a is b:
        return True
    if isinstance(a, Scalar) and isinstance(b, Scalar):
        return bool(a.form == b.form)
    return not isinstance(a, Scalar) and not isinstance(b, Scalar) and a == b


def same_shape(a: Shape, b: Shape) -> bool:
    return a is b or (len(a) == len(b) and all(map(same, a, b)))


def unify(a: Size, b: Size) -> Size:
    """The one size of two that eager requires to be equal."""
    if same(a, b):
        return a
    builder = BUILDER.get()
    equal = builder.compute("eq", a, b)
    check(equal is not False)
    builder.expect(equal, True)
    return builder.resolve(a)


def resolved(shape: Shape) -> tuple[Size, ...]:
    return tuple(map(BUILDER.get().resolve, shape) if Scalar in map(type, shape) else shape)


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def replaced(shape: Shape, axis: int, *sizes: Size) -> tuple[Size, ...]:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def broadcast_shapes(*shapes: Shape) -> tuple[Size, ...]:
    if all(same_shape(shape, shapes[0]) for shape in shapes[1:]):
        return resolved(shapes[0])
    rank = max(map(len, shapes))
    result: list[Size] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            result[axis] = _broadcast_sizes(result[axis], size)
    return resolved(result)


def _broadcast_sizes(a: Size, b: Size) -> Size:
    for small, large in ((a, b), (b, a)):
        if same(small, 1):
            return large
    for small, large in ((a, b), (b, a)):
        if example(large) != 1 and example(small) == 1:
            unify(small, 1)
            return large
    return unify(a, b)


def _tensor_method(op: str, reflected: bool = False) -> Callable[[Any, Any], Tensor]:
    return (lambda x, y: elementwise(op, y, x)) if reflected else (lambda x, y: elementwise(op, x, y))


class Source(NamedTuple):
    """The primitive that made a tensor, which differentiation retraces."""

    op: str
    operands: Sequence[Any]
    attributes: dict[str, Any]


class Tensor:
    """`value` is the builder's handle. Axes given to these methods are not negative."""

    __slots__ = ("_is_static", "_shape", "dtype", "elements", "requires_grad", "source", "value")
    __array_ufunc__ = None  # a NumPy number on the left defers to the reflected method

    def __init__(self, value: Any, dtype: str, shape: Shape, requires_grad: bool) -> None:
        self.value = value
        self.dtype = dtype
        self._shape = tuple(shape)
        self._is_static = Scalar not in map(type, shape)
        self.requires_grad = requires_grad
        self.elements: tuple[Size, ...] | None = None  # known for the small integer tensors that hold sizes
        self.source: Source | None = None

    @property
    def shape(self) -> tuple[Size, ...]:
        return self._shape if self._is_static else resolved(self._shape)

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    @property
    def needs_grad(self) -> bool:
        """Where it does not, a decomposition may choose a cheaper form whose gradient would be wrong."""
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
        raise Unsupported

    def apply(self, op: str) -> Tensor:
        return emit(op, [self], self.dtype, self.shape)

    def cast(self, dtype: str) -> Tensor:
        return self if dtype == self.dtype else emit("cast", [self], dtype, self.shape)

    def detach(self) -> Tensor:
        if not self.needs_grad:
            return self
        return BUILDER.get().emit("reshape", [self], {}, self.dtype, self.shape, detach=True)

    def reshape(self, shape: Shape) -> Tensor:
        """The caller knows that the number of elements stays the same."""
        shape = resolved(shape)
        return self if same_shape(shape, self.shape) else emit("reshape", [self], self.dtype, shape)

    def unsqueeze(self, axis: int) -> Tensor:
        return self.reshape((*self.shape[:axis], 1, *self.shape[axis:]))

    def drop(self, *axes: int) -> Tensor:
        """Without these axes, whose size is 1."""
        return self.reshape([size for axis, size in enumerate(self.shape) if axis not in axes])

    def along(self, axis: int, rank: int) -> Tensor:
        """A vector, laid along one axis of so many."""
        return self.reshape(replaced([1] * rank, axis, self.size))

    def transpose(self, perm: Iterable[int]) -> Tensor:
        perm, shape = tuple(perm), self.shape
        check(sorted(perm) == list(range(self.ndim)))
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
        check(len(shape) >= self.ndim)
        x = self.reshape((1,) * (len(shape) - self.ndim) + self.shape)
        for axis, size in enumerate(shape):
            own = x.shape[axis]
            if not (same(own, 1) or same(own, size)):
                x = x.resized(axis, 1 if example(own) == 1 and example(size) != 1 else size)
        shape = resolved(shape)
        return x if same_shape(x.shape, shape) else emit("broadcast", [x], x.dtype, shape)

    def resized(self, axis: int, size: Size) -> Tensor:
        """The same tensor, whose type says `size` for an axis that eager requires to have it."""
        size = unify(size, self.shape[axis])
        return self.reshape(replaced(self.shape, axis, size))

    def slice(self, axis: int, start: Size, length: Size, step: int = 1) -> Tensor:
        """The caller knows that it is in range."""
        if step == 1 and same(length, self.shape[axis]):
            return self
        starts = replaced([0] * self.ndim, axis, start)
        steps = replaced([1] * self.ndim, axis, step)
        return emit("slice", [self], self.dtype, replaced(self.shape, axis, length), starts=starts, steps=steps)

    def gather(self, index: Tensor, axis: int) -> Tensor:
        """`index` has this tensor's rank, and is broadcast on the other axes."""
        index = index.broadcast(replaced(self.shape, axis, index.shape[axis]))
        return emit("gather", [self, index], self.dtype, index.shape, axis=axis)

    def take(self, index: Tensor, axis: int) -> Tensor:
        """The axis is replaced by those of `index`."""
        return self.gather(index.along(axis, self.ndim), axis).reshape(replaced(self.shape, axis, *index.shape))

    def reduce(self, op: str, axes: Iterable[int]) -> Tensor:
        """Reduced axes stay, with size 1."""
        axes, shape = tuple(sorted(axes)), self.shape
        if not axes:
            return self
        if op != "reduce_sum":
            check(all(shape[axis] > 0 for axis in axes))
        dtype = "int64" if op in ("argmax", "argmin") else self.dtype
        return emit(op, [self], dtype, [1 if axis in axes else size for axis, size in enumerate(shape)], axes=axes)

    def sum(self, axes: Iterable[int]) -> Tensor:
        return self.reduce("reduce_sum", axes)

    def mean(self, axes: Iterable[int]) -> Tensor:
        axes = tuple(axes)
        return self.sum(axes) / product(self.shape[axis] for axis in axes)


def emit(op: str, args: Sequence[Any], dtype: str, shape: Shape, **attributes: Any) -> Tensor:
    return BUILDER.get().emit(op, args, attributes, dtype, shape)


def recorded_dtype() -> str:
    """The dtype that eager gave, which settles promotion, `dtype=` and the default dtype."""
    return BUILDER.get().dtype


def kind_of(number: Any) -> type:
    kind = number.kind if isinstance(number, Scalar) else type(number)
    check(issubclass(kind, int | float | np.integer | np.floating | np.bool_))
    return kind


def python_number(number: Any) -> Any:
    """A NumPy number as the Python number of the same value."""
    kind = kind_of(number)
    if kind in (int, float, bool):
        return number
    name = "bool" if kind is np.bool_ else "int" if issubclass(kind, int | np.integer) else "float"
    return compute(name, number)


def full(shape: Shape, number: Any, dtype: str) -> Tensor:
    number = python_number(number)
    if dtype == "bool":
        number = compute("bool", number)
    elif dtype.startswith("int"):
        number = compute("int", number)
        limit = 2**31 if dtype == "int32" else 2**63
        check((dtype == "int64" and isinstance(number, Scalar)) or -limit <= number < limit)
    elif not isinstance(number, Scalar):
        number = single(number) if dtype == "float32" else float(number)
    return emit("full", [number], dtype, shape)


def single(number: Any) -> float:
    """Rounded to float32, as Paddle keeps most attributes whatever the tensor's dtype."""
    number = float(pinned(number))
    return math.copysign(math.inf, number) if abs(number) >= 2.0**128 - 2.0**103 else float(np.float32(number))


def iota(shape: Shape, axis: int = 0, dtype: str = "int64") -> Tensor:
    return emit("iota", [], "int64", shape, axis=axis).cast(dtype)


def constant(array: np.ndarray) -> Tensor:
    return emit("constant", [array], array.dtype.name, array.shape)


def _aligned(operands: Sequence[Any], shape: Shape) -> list[Tensor]:
    dtypes = {x.dtype for x in operands if isinstance(x, Tensor)}
    check(len(dtypes) == 1)
    dtype = dtypes.pop()
    return [x.broadcast(shape) if isinstance(x, Tensor) else full(shape, x, dtype) for x in operands]


def elementwise(op: str, x: Any, y: Any) -> Tensor:
    shape = broadcast_shapes(*(operand.shape for operand in (x, y) if isinstance(operand, Tensor)))
    x, y = _aligned((x, y), shape)
    return emit(op, [x, y], "bool" if op in COMPARISONS else x.dtype, shape)


def select(condition: Tensor, x: Any, y: Any) -> Tensor:
    check(condition.dtype == "bool")
    shape = broadcast_shapes(*(operand.shape for operand in (condition, x, y) if isinstance(operand, Tensor)))
    x, y = _aligned((x, y), shape)
    return emit("select", [condition.broadcast(shape), x, y], x.dtype, shape)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    parts = [part for part in parts if not same(part.shape[axis], 0)]
    check(parts and all(part.dtype == parts[0].dtype and part.ndim == parts[0].ndim for part in parts))
    if len(parts) == 1:
        return parts[0]
    for other in range(parts[0].ndim):
        if other != axis:
            parts = [part.resized(other, parts[0].shape[other]) for part in parts]
    length = sum(part.shape[axis] for part in parts)
    return emit("concat", parts, parts[0].dtype, replaced(parts[0].shape, axis, length), axis=axis)


def with_gradient(y: Tensor, *rules: tuple[Tensor, Callable[[Tensor], Tensor]]) -> Tensor:
    """Differentiate `y`, which was just computed, by rules that take its gradient to those of other tensors.

    This is for gradients that are cheaper or more stable than the derived ones, or that eager defines in its own way.
    """
    y.source = Source("custom", [x for x, _ in rules], {"rules": [rule for _, rule in rules]})
    return y


def require(condition: Tensor) -> None:
    """Exit unless every element is true."""
    builder = BUILDER.get()
    builder.expect(builder.item(condition.reduce("reduce_min", range(condition.ndim)), True), True)
