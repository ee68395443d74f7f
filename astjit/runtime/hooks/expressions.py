"""The hooks for the operators that no view can take, and for values that Python compares, tests or formats."""

import functools
import operator
from typing import Any

from paddle import Tensor

from astjit.runtime.models import operators
from astjit.runtime.models.dispatch import call, perform
from astjit.runtime.operands import checked
from astjit.runtime.recording.context import RECORDERS, current


def _dangerous(function: Any, modeller: Any) -> Any:
    """The hook for an operator that can be fatal. Eager statements call it too, so it takes the shortest way."""
    safe = checked(function)

    def hook(left: Any, right: Any) -> Any:
        if RECORDERS and current.recorder:
            return perform(modeller, function, left, right)
        return (safe if isinstance(left, Tensor) or isinstance(right, Tensor) else function)(left, right)

    return hook


OPERATORS = {
    **{function.__name__: functools.partial(perform, operators.in_place, function) for function in operators.IN_PLACE},
    **{name: _dangerous(getattr(operator, name), operators.binary) for name in ("floordiv", "mod", "pow")},
    **{name: _dangerous(getattr(operator, name), operators.in_place) for name in ("ifloordiv", "imod", "ipow")},
    "is_": functools.partial(perform, operators.identity, operator.is_),
    "is_not": functools.partial(perform, operators.identity, operator.is_not),
}


def chosen(thing: Any) -> Any:
    """The value of an `and`, an `or` or a chain of comparisons, without its `Tested`."""
    return thing.value if type(thing) is operators.Tested else thing


class _Formatted:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __format__(self, specification: str) -> str:
        return call(format, self.value, specification)

    def __str__(self) -> str:
        return call(str, self.value)

    def __repr__(self) -> str:
        return call(repr, self.value)


def formatted(thing: Any) -> Any:
    return _Formatted(thing) if current.recorder else thing
