"""Reading arguments as users write them. What is not understood is refused."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any

import numpy as np

from astjit.ops.builder import BUILDER, Refusal, check
from astjit.ops.scalars import Scalar, Size, kind_of, pinned, python_number
from astjit.ops.tensors import Tensor

# Eager accepted the call, so a keyword that the decomposition lacks can only be one of these other names.
_ALIASES = {
    "input": "x",
    "tensors": "x",
    "a": "x",
    "other": "y",
    "exponent": "y",
    "mat2": "y",
    "dim": "axis",
    "dims": "axis",
    "keepdims": "keepdim",
    "size": "shape",
    "eps": "epsilon",
    "target": "label",
    "ord": "p",
    "start_dim": "start_axis",
    "end_dim": "stop_axis",
}


# What a decomposition may take for granted of a parameter with one of these annotations.
_ANNOTATED = (Tensor, Tensor | None, str, str | None)
CHECKED = "checked"  # the keyword that has an array form exit at a result that is not finite


@functools.cache
def _signature(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(function, eval_str=True)


def call(decomposition: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Apply a decomposition to a call's arguments, unless they do not fit its signature.

    It knows one name for each parameter, and has none for what changes nothing.
    """
    signature = _signature(decomposition)
    kinds = [parameter.kind for parameter in signature.parameters.values()]
    positions = None if Parameter.VAR_POSITIONAL in kinds else kinds.count(Parameter.POSITIONAL_OR_KEYWORD)
    if len(args) - 1 == positions and args[-1] is None:  # layers pass their `name` by position
        args = args[:-1]
    keywords = {
        name if name in signature.parameters else _ALIASES.get(name, name): argument
        for name, argument in kwargs.items()
        if name != "name" and not (name in ("out", "device") and argument is None)
    }
    try:
        bound = signature.bind(*args, **{name: keywords[name] for name in keywords if name != CHECKED})
    except TypeError as error:
        raise Refusal(f"an argument is not covered: {error}") from None
    for name, given in bound.arguments.items():
        parameter = signature.parameters[name]
        if parameter.kind is not Parameter.VAR_POSITIONAL and parameter.annotation in _ANNOTATED:
            check(isinstance(given, parameter.annotation), f"`{name}` is given as a `{type(given).__name__}`")
    return decomposition(*args, **keywords)


def integer(argument: Any) -> Size:
    if isinstance(argument, Tensor):
        check(argument.elements is not None and len(argument.elements) == 1)
        assert argument.elements is not None
        return argument.elements[0]
    kind = kind_of(argument)
    check(kind is int or issubclass(kind, np.integer))
    return python_number(argument)


def fixed(argument: Any) -> int:
    """An integer that shapes the graph itself."""
    return pinned(integer(argument))


def integers(argument: Any) -> list[Size]:
    """One integer, a sequence of them, or a tensor of known sizes."""
    if isinstance(argument, Tensor) and argument.elements is not None:
        return list(argument.elements)
    return [integer(item) for item in (argument if isinstance(argument, tuple | list) else [argument])]


def spread(arguments: Sequence[Any], keyword: Any = None) -> list[Size]:
    """The integers of `f(2, 3)`, `f([2, 3])` or `f(shape=[2, 3])`."""
    if keyword is not None:
        check(not arguments)
        return integers(keyword)
    return integers(arguments[0] if len(arguments) == 1 else arguments)


def result_sizes(arguments: Sequence[Any], keyword: Any = None) -> list[Size]:
    """Like `spread`, for the shape of the call's result, whose sizes may also be read from tensors at run time."""
    given = keyword if keyword is not None else arguments[0] if len(arguments) == 1 else arguments
    builder = BUILDER.get()
    if isinstance(given, Tensor) and given.elements is None and given.ndim == 1:
        given = [given.slice(0, index, 1) for index in range(pinned(given.shape[0]))]
    if not isinstance(given, tuple | list) or len(given) != len(builder.shape):
        return spread(arguments, keyword)
    sizes = []
    for size, seen in zip(given, builder.shape):
        is_read = isinstance(size, Tensor) and size.elements is None and size.dtype.is_int and size.size == 1
        sizes.append(builder.item(size, seen) if is_read else integer(size))
    return sizes


def repeated(argument: Any, count: int) -> tuple[int, ...]:
    """One constant for each of so many axes, given once for all or for each."""
    items = tuple(map(pinned, integers(argument)))
    check(len(items) in (1, count))
    return items if len(items) == count else items * count


def axis_of(argument: Any, rank: int) -> int:
    axis = fixed(argument)
    check(-rank <= axis < rank)
    return axis % rank


def axes_of(argument: Any, rank: int) -> tuple[int, ...]:
    """The axes of a reduction, where none means all."""
    given = [] if argument is None else integers(argument)
    if not given or rank == 0:
        check(all(pinned(axis) in (0, -1) for axis in given))
        return tuple(range(rank))
    axes = {axis_of(axis, rank) for axis in given}
    check(len(axes) == len(given))
    return tuple(sorted(axes))


def floating(x: Any) -> Tensor:
    check(isinstance(x, Tensor) and x.is_float)
    return x


def shaped_like(other: Tensor, x: Tensor) -> Tensor:
    """An operand of a kernel that does not broadcast."""
    check(other.ndim == x.ndim)
    for axis, size in enumerate(x.shape):
        other = other.resized(axis, size)
    return other


def tensors(argument: Any) -> list[Tensor]:
    check(isinstance(argument, tuple | list) and argument and all(isinstance(item, Tensor) for item in argument))
    return list(argument)


def is_constant(argument: Any, *candidates: Any) -> bool:
    """Whether it is one of these numbers whatever the run."""
    return not isinstance(argument, Scalar | Tensor) and argument in candidates
