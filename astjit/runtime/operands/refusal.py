"""How a check says no, and how that reaches the user."""

import os
import sys
from types import FrameType
from typing import Any

import numpy as np
import paddle

import astjit
from astjit.bridge.paddle_api import own_methods

_LIBRARIES = tuple(os.path.dirname(package.__file__ or "") + os.sep for package in (astjit, paddle))

# What a check may raise on arguments that make no sense. Those are Paddle's to reject, in its own words.
MALFORMED = (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class Refusal(Exception):
    """An argument that Paddle would not survive. It never leaves this package: the user gets a `kind`."""

    def __init__(self, kind: type[Exception], parameter: str, problem: str) -> None:
        self.kind = kind
        self.parameter = parameter
        self.problem = problem

    def as_error(self, function: str, where: object = None) -> Exception:
        return self.kind(f"{where or _users_line()}: argument `{self.parameter}` of {function} {self.problem}")


def _users_line() -> str:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        path = frame.f_code.co_filename
        if not path.startswith((*_LIBRARIES, "<astjit")):
            return f"{path}:{frame.f_lineno}"
        frame = frame.f_back
    return "<unknown>"


def values_of(operand: Any) -> np.ndarray:
    """The contents of a tensor, an array, a number or a nest of them."""
    return own_methods.numpy(operand) if isinstance(operand, paddle.Tensor) else np.asarray(operand)


def extremes(values: np.ndarray) -> tuple[Any, Any]:
    """The least and the greatest of at least one value."""
    if values.size > 64:
        return values.min().item(), values.max().item()
    few = values.ravel().tolist()  # a NumPy reduction takes microseconds to start
    return min(few), max(few)
