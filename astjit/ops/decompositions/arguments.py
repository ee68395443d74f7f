"""Reading arguments as users write them. What is not understood raises `Unsupported`."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from astjit.ops.builder import Scalar, Size, Tensor, check, kind_of, pinned, python_number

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


def canonical_keywords(keywords: Mapping[str, Any], parameters: Container[str]) -> dict[str, Any]:
    return {
        name if name in parameters else _ALIASES.get(name, name): argument
        for name, argument in keywords.items()
        if name != "name" and not (name in ("out", "device") and argument is None)
    }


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


def tensors(argument: Any) -> list[Tensor]:
    check(isinstance(argument, tuple | list) and argument and all(isinstance(item, Tensor) for item in argument))
    return list(argument)


def is_constant(argument: Any, *candidates: Any) -> bool:
    """Whether it is one of these numbers whatever the run."""
    return not isinstance(argument, Scalar | Tensor) and argument in candidates
