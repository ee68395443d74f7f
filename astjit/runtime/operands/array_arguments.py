"""Catching NumPy arrays that are given where Paddle's C++ wants a number.

The bindings take any object whose type is named "numpy..." for a number or a list of numbers, and convert it with
`float(array)`, `len(array)` or `array[0]` without looking at the outcome; when NumPy refuses, they follow a null
pointer. No signature says which parameters end up there. So each array goes in as a view that behaves like it
everywhere else, and notes those conversions when they fail.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np
import paddle

from astjit.bridge.paddle_internals import Parameter
from astjit.runtime.operands.call_rules import FatalOperand
from astjit.signals import is_interruption

HARMLESS = frozenset({paddle.Tensor, Parameter, int, float, bool, str, type(None)})


def holds_array(arguments: Iterable[Any]) -> bool:
    for argument in arguments:
        kind = type(argument)
        if kind in HARMLESS:
            continue
        if kind is np.ndarray or ((kind is list or kind is tuple) and holds_array(argument)):
            return True
    return False


@dataclass
class _Origin:
    array: np.ndarray
    parameter: str
    failures: list[_Origin]


class _Watched(np.ndarray):
    __slots__ = ("origin",)
    origin: _Origin

    def __array_finalize__(self, source: Any) -> None:
        if isinstance(source, _Watched):
            self.origin = source.origin

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else super().__array_wrap__(array, context, False)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.view(np.ndarray)) if self.ndim < 2 else (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        return repr(self.view(np.ndarray))

    # A binding cannot be stopped, so each of these hands it something harmless, and its result is thrown away.

    def __float__(self) -> float:
        return self._convert(np.ndarray.__float__, harmless=1.0)

    def __index__(self) -> int:
        return self._convert(np.ndarray.__index__, harmless=0)

    def __len__(self) -> int:
        return self._convert(np.ndarray.__len__, harmless=1)

    def __getitem__(self, index: Any) -> Any:
        return self._convert(np.ndarray.__getitem__, index, harmless="no number")

    def _convert(self, conversion: Callable[..., Any], *args: Any, harmless: Any) -> Any:
        try:
            return conversion(self, *args)
        except (IndexError, TypeError, ValueError):
            if not _is_calling_a_binding(sys._getframe(2)):
                raise  # Python code and NumPy cope
            self.origin.failures.append(self.origin)
            return harmless


def _is_calling_a_binding(frame: FrameType) -> bool:
    if frame.f_code is call_with_arrays.__code__:
        return True
    line = [range(start, end) for start, end, number in frame.f_code.co_lines() if number == frame.f_lineno]
    on_line = [each for each in dis.get_instructions(frame.f_code) if any(each.offset in span for span in line)]
    is_in_call = "CALL" in dis.opname[frame.f_code.co_code[frame.f_lasti]]
    return is_in_call and any(str(each.argval).endswith("_C_ops") for each in on_line)


_Watched.__name__ = "numpy.ndarray"  # the name by which the bindings know an array
_Watched.__module__, _Watched.__qualname__ = "numpy", "ndarray"  # ... and the one that Paddle's messages show


def call_with_arrays(function: Any, retry: Any, names: Sequence[str], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call `function`. If C++ fails to read a number from an array, `retry` gets a 0-d one's number; others raise."""
    failures: list[_Origin] = []

    def watch(array: np.ndarray, parameter: str) -> _Watched:
        watched = array.view(_Watched)
        watched.origin = _Origin(array, parameter, failures)
        return watched

    try:
        watched_args, watched_kwargs = _replace_arrays(watch, names, args, kwargs)
        result = function(*watched_args, **watched_kwargs)
    except Exception as error:
        if not failures or is_interruption(error):
            raise
    else:
        if not failures:
            return _unwatched(result)

    failed = failures[0]
    culprit = failed.array
    if culprit.ndim or culprit.dtype.kind not in "biufc":
        problem = f"must be a number, not a NumPy array of shape {culprit.shape} and dtype {culprit.dtype}"
        raise FatalOperand(TypeError, failed.parameter, problem)

    def unwrap(array: np.ndarray, parameter: str) -> Any:
        return array.item() if array is culprit and parameter == failed.parameter else array

    args, kwargs = _replace_arrays(unwrap, names, args, kwargs)
    return retry(*args, **kwargs)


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
        same = result.__array_interface__ == result.origin.array.__array_interface__
        return result.origin.array if same else result.view(np.ndarray)
    return type(result)(map(_unwatched, result)) if type(result) in (list, tuple) else result
