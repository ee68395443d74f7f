"""Symbolic numbers and shapes, in which decompositions compute sizes.

Branching on a `Scalar` takes the way that the recording took, and makes the run exit if it would have gone the other.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from astjit.ir.sizes import Extent
from astjit.ops.builder import BUILDER, Refusal, check


def _scalar_method(name: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, Scalar | int | float):
            return NotImplemented
        return compute(name, other, self) if reflected else compute(name, self, other)

    return method


class Scalar:
    """A number that is known only at run time. Those that are certainly equal have equal `form`s."""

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


Number = float | Scalar
Size = int | Scalar
Shape = Sequence[Size]
product: Callable[[Iterable[Size]], Size] = math.prod


def compute(name: str, *operands: Any) -> Any:
    """Apply one of Python's functions of numbers, such as "min", to constants or `Scalar`s."""
    try:
        return BUILDER.get().compute(name, *operands)
    except (ArithmeticError, ValueError) as error:
        raise Refusal(f"a number is out of range: {error}") from None


def example(number: Any) -> Any:
    """The value that a number had when it was recorded."""
    return number.example if isinstance(number, Scalar) else number


def extent_of(size: Size) -> Extent:
    return size.form if isinstance(size, Scalar) else size


def pinned(number: Any) -> Any:
    """The constant that a number was when recorded. The run exits if it is another."""
    builder = BUILDER.get()
    number = builder.resolve(number)
    if isinstance(number, Scalar):
        builder.expect(number, number.example)
    return example(number)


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
    check(equal is not False, "its operands' sizes differ")
    builder.expect(equal, True)
    return builder.resolve(a)


def resolved(shape: Shape) -> tuple[Size, ...]:
    return tuple(map(BUILDER.get().resolve, shape) if Scalar in map(type, shape) else shape)


def replaced(shape: Shape, axis: int, *sizes: Size) -> tuple[Size, ...]:
    """The shape with these sizes, or with none, in place of one axis."""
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


def kind_of(number: Any) -> type:
    """The class of a number, at run time if it is a `Scalar`."""
    kind = number.kind if isinstance(number, Scalar) else type(number)
    check(issubclass(kind, int | float | np.integer | np.floating | np.bool_), "an argument is not a number")
    return kind


def python_number(number: Any) -> Any:
    """A NumPy number as the Python number of the same value."""
    kind = kind_of(number)
    if kind in (int, float, bool):
        return number
    name = "bool" if kind is np.bool_ else "int" if issubclass(kind, int | np.integer) else "float"
    return compute(name, number)


def single(number: Any) -> float:
    """A number as a constant, rounded to float32. Paddle keeps most attributes so, whatever the tensor's dtype."""
    number = float(pinned(python_number(number)))
    return math.copysign(math.inf, number) if abs(number) >= 2.0**128 - 2.0**103 else float(np.float32(number))
