"""Reads a call's arguments as users write them, and refuses the forms that it does not understand.

A parameter's annotation chooses its reader, so a decomposition gets just the type that it names. `Any` is not read.
"""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, get_args, get_origin

import numpy as np

from astjit.ops.builder import BUILDER, Refusal, check, recorded_dtype
from astjit.ops.scalars import Number, Scalar, Size, example, kind_of, pinned, python_number
from astjit.ops.tensors import Tensor, require

Reader = Callable[[Any], Any]

CHECKED = "checked"  # the keyword that has an array form exit at a result that is not finite

# Eager accepted the call, so a keyword that the decomposition lacks can only be one of these other names.
_ALIASES = {
    **dict.fromkeys(("input", "tensors", "a"), "x"),
    **dict.fromkeys(("other", "exponent", "mat2"), "y"),
    **dict.fromkeys(("dim", "dims"), "axis"),
    "keepdims": "keepdim",
    "size": "shape",
    "eps": "epsilon",
    "target": "label",
    "ord": "p",
    "start_dim": "start_axis",
    "end_dim": "stop_axis",
    "chunks": "num_or_sections",
    "shift": "shifts",
    "k": "diagonal",
    "reps": "repeat_times",
}


def call(decomposition: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Apply a decomposition to a call's arguments. It needs no parameter for `name`, nor a second name for any."""
    keywords = {
        name: given
        for name, given in kwargs.items()
        if name not in ("name", CHECKED) and not (name in ("out", "device") and given is None)
    }
    by_position, by_keyword = _bind(decomposition, len(args), bool(args) and args[-1] is None, tuple(keywords))
    result = decomposition(
        *[_read(name, reader, given) for (name, reader), given in zip(by_position, args)],
        **{name: _read(name, reader, given) for (name, reader), given in zip(by_keyword, keywords.values())},
    )
    if CHECKED in kwargs:
        require(abs(result) < math.inf)
    return result


@functools.cache
def _bind(function: Any, count: int, ends_in_none: bool, keywords: tuple[str, ...]) -> list[list[tuple[str, Reader]]]:
    """The parameters that a call's positional arguments go to, and those of its keywords, each with its reader."""
    parameters = inspect.signature(function).parameters
    spreading = [each for each in parameters.values() if each.kind is each.VAR_POSITIONAL]
    positional = [each for each in parameters.values() if each.kind is each.POSITIONAL_OR_KEYWORD] + spreading * count
    check(count - ends_in_none <= len(positional), "it is given further arguments")  # layers pass `name` by position
    by_position, by_keyword = positional[:count], []
    free = {name: each for name, each in parameters.items() if each not in (*by_position, *spreading)}
    for keyword in keywords:
        name = keyword if keyword in parameters else _ALIASES.get(keyword, keyword)
        check(name in free, f"`{keyword}` is given")
        by_keyword.append(free.pop(name))
    for each in free.values():
        check(each.default is not each.empty, f"`{each.name}` is not given")
    return [[(each.name, _reader_of(each.annotation)) for each in group] for group in (by_position, by_keyword)]


def _reader_of(annotation: Any) -> Reader:
    if get_origin(annotation) is Annotated:
        return get_args(annotation)[1]
    if get_origin(annotation) is Literal or annotation is None:
        return functools.partial(_one_of, get_args(annotation) or (None,))
    if annotation in _OPTIONAL:
        return lambda argument: None if argument is None else _OPTIONAL[annotation](argument)
    return _READERS[annotation]


def _read(name: str, reader: Reader, argument: Any) -> Any:
    try:
        return reader(argument)
    except Refusal as refusal:
        raise Refusal(refusal.reason.replace("an argument", f"`{name}`")) from None


def _one_of(choices: tuple[Any, ...], argument: Any) -> Any:
    check(is_constant(argument, *choices), f"an argument is not {' or '.join(map(repr, choices))}")
    return argument


def _text(argument: Any) -> str:
    check(isinstance(argument, str), "an argument is not a string")
    return argument


def tensor(argument: Any) -> Tensor:
    """A tensor that is not empty, so that a decomposition may divide by its sizes."""
    check(isinstance(argument, Tensor), "an argument is not a tensor")
    check(all(map(example, argument.shape)), "an argument is empty")
    return argument


def floating(argument: Any) -> Tensor:
    check(tensor(argument).is_float, "an argument does not hold floats")
    return argument


def numeric(argument: Any) -> Tensor:
    check(tensor(argument).dtype != "bool", "an argument holds bools")
    return argument


def indices(argument: Any) -> Tensor:
    """A tensor of integers, as int64."""
    check(tensor(argument).dtype.is_int, "an argument does not hold integers")
    return argument.cast("int64")


def tensors(argument: Any) -> list[Tensor]:
    is_list = isinstance(argument, tuple | list) and argument
    check(is_list and all(isinstance(item, Tensor) for item in argument), "an argument is not a list of tensors")
    return list(argument)


def integer(argument: Any) -> Size:
    """An integer of Python's or NumPy's, or a tensor that holds one known size."""
    if isinstance(argument, Tensor):
        check(len(sizes := argument.elements or ()) == 1, "an argument is a tensor and not an integer")
        return sizes[0]
    kind = kind_of(argument)
    check(kind is int or issubclass(kind, np.integer), "an argument is not an integer")
    return python_number(argument)


def fixed(argument: Any) -> int:
    """An integer that shapes the graph itself. The run exits if it changes."""
    return pinned(integer(argument))


def integers(argument: Any) -> list[Size]:
    """One integer, a sequence of them, or a tensor of known sizes."""
    if isinstance(argument, Tensor) and argument.elements is not None:
        return list(argument.elements)
    return [integer(item) for item in (argument if isinstance(argument, tuple | list) else [argument])]


Off = Literal[False, None]  # a flag that must not be set
Floats = Annotated[Tensor, floating]
Numeric = Annotated[Tensor, numeric]
Converted = Annotated[Tensor, lambda x: tensor(x).cast(recorded_dtype())]  # to the dtype of the call's result
Real = Annotated[Tensor, lambda x: floating(tensor(x).cast(recorded_dtype()))]  # likewise, which is one of floats

_READERS: dict[Any, Reader] = {
    **dict.fromkeys((Any, inspect.Parameter.empty), lambda argument: argument),
    Tensor: tensor,
    list[Tensor]: tensors,
    Size: integer,
    list[Size]: integers,
    Number: python_number,
    int: fixed,
    float: lambda argument: pinned(python_number(argument)),
    bool: lambda argument: argument is not None and bool(python_number(argument)),
    str: _text,
}
_OPTIONAL = {kind | None: _READERS[kind] for kind in (Tensor, Size, Number, int, bool, str)}


def spread(arguments: Sequence[Any], keyword: Any = None) -> list[Size]:
    """The integers of `f(2, 3)`, `f([2, 3])` or `f(shape=[2, 3])`."""
    if keyword is not None:
        check(not arguments, "sizes are given both by position and by keyword")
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


def axis_of(argument: Any, rank: int) -> int:
    """An axis of so many, counted from the start."""
    axis = fixed(argument)
    check(-rank <= axis < rank, f"a tensor with {rank} axes has no axis {axis}")
    return axis % rank


def flat_unless(x: Tensor, axis: Any) -> tuple[Tensor, int]:
    """The operand and the axis of a call that flattens its operand unless it is given an axis."""
    return (x.reshape([x.size]), 0) if axis is None else (x, axis_of(axis, x.ndim))


def axes_of(argument: Any, rank: int) -> tuple[int, ...]:
    """The axes of a reduction, where none means all."""
    given = [] if argument is None else integers(argument)
    axes = {axis_of(axis, max(rank, 1)) for axis in given}
    check(len(axes) == len(given), "an axis is given twice")
    return tuple(sorted(axes) if axes and rank else range(rank))


def is_constant(argument: Any, *candidates: Any) -> bool:
    """Whether it is one of these values whatever the run."""
    return not isinstance(argument, Scalar | Tensor) and argument in candidates
