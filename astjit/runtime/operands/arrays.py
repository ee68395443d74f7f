"""NumPy arrays given where Paddle's C++ wants a number.

The bindings take any object whose type is named "numpy..." for a number, and convert it with `float(array)` or
`array[0]` without looking at the outcome; when NumPy refuses, they follow a null pointer. No signature says which
parameters end up there. So each array goes in as a view that behaves like it everywhere else, and notes those two
conversions when they fail.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import paddle

from astjit.runtime.operands.refusal import Refusal

_HARMLESS = frozenset({paddle.Tensor, int, float, bool, str, type(None)})


def holds_array(arguments: Iterable[Any]) -> bool:
    for argument in arguments:
        kind = type(argument)
        if kind in _HARMLESS:
            continue
        if kind is np.ndarray or ((kind is list or kind is tuple) and holds_array(argument)):
            return True
    return False


class _Watched(np.ndarray):
    original: np.ndarray
    parameter: str
    failures: list[_Watched]

    def __array_finalize__(self, source: Any) -> None:
        self.__dict__.update(getattr(source, "__dict__", {}))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else super().__array_wrap__(array, context, False)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.view(np.ndarray)) if self.ndim < 2 else (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        return repr(self.view(np.ndarray))

    def __float__(self) -> float:
        try:
            return super().__float__()
        except (TypeError, ValueError):
            self.failures.append(self)
            return 1.0  # the caller cannot be stopped, so its result is thrown away

    def __getitem__(self, index: Any) -> Any:
        try:
            return super().__getitem__(index)
        except IndexError:
            caller = sys._getframe(1)
            if "CALL" not in dis.opname[caller.f_code.co_code[caller.f_lasti]]:
                raise  # a subscript in Python code, which copes
            self.failures.append(self)
            return "no number"  # the bindings do reject this


_Watched.__name__ = "numpy.ndarray"  # the name by which the bindings know an array
_Watched.__module__, _Watched.__qualname__ = "numpy", "ndarray"  # ... and the one that Paddle's messages show


def call_with_arrays(function: Callable[..., Any], names: Sequence[str], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call `function`. Where C++ fails to read a number from an array, a 0-d one gives its number; others raise."""
    failures: list[_Watched] = []

    def watch(array: np.ndarray, parameter: str) -> _Watched:
        watched = array.view(_Watched)
        watched.original, watched.parameter, watched.failures = array, parameter, failures
        return watched

    try:
        watched_args, watched_kwargs = _replace_arrays(watch, names, args, kwargs)
        result = function(*watched_args, **watched_kwargs)
    except Exception:
        if not failures:
            raise
    else:
        if not failures:
            return _unwatched(result)

    failed = failures[0]
    culprit = failed.original
    if culprit.ndim or culprit.dtype.kind not in "biufc":
        problem = f"must be a number, not a NumPy array of shape {culprit.shape} and dtype {culprit.dtype}"
        raise Refusal(TypeError, failed.parameter, problem)

    def unwrap(array: np.ndarray, parameter: str) -> Any:
        return array.item() if array is culprit and parameter == failed.parameter else array

    raise Retry(*_replace_arrays(unwrap, names, args, kwargs))


class Retry(Exception):
    """The call is to be checked and made again, with these positional and keyword arguments."""


def _replace_arrays(
    replace: Callable[[np.ndarray, str], Any], names: Sequence[str], args: Any, kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    def visit(argument: Any, parameter: str) -> Any:
        if type(argument) in (list, tuple) and holds_array(argument):
            return type(argument)(visit(item, parameter) for item in argument)
        return replace(argument, parameter) if type(argument) is np.ndarray else argument

    positional = [visit(value, names[at] if at < len(names) else f"#{at + 1}") for at, value in enumerate(args)]
    return positional, {name: visit(value, name) for name, value in kwargs.items()}


def _unwatched(result: Any) -> Any:
    if isinstance(result, _Watched):
        same = result.__array_interface__ == result.original.__array_interface__
        return result.original if same else result.view(np.ndarray)
    return type(result)(map(_unwatched, result)) if type(result) in (list, tuple) else result
