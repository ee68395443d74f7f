"""The rules of the operand check. Each is one test on the named arguments of some Paddle functions."""

import enum
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle

from astjit.bridge.paddle_api import PADDLE_FOLDER, Index, callable_named, own_methods
from astjit.runtime.recording.context import frames

Call = Any  # has each argument as an attribute, under its parameter's name, and as given in `args` and `kwargs`
Test = Callable[[Call], Any]

# What a check may raise on arguments that make no sense. Those are Paddle's to reject, in its own words.
MALFORMED = (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class FatalOperand(Exception):
    """An argument that Paddle would not survive. It never leaves this package: the user gets a `kind`."""

    def __init__(self, kind: type[Exception], parameter: str, problem: str) -> None:
        self.kind = kind
        self.parameter = parameter
        self.problem = problem

    def as_error(self, function: str) -> Exception:
        own = (frame for frame in frames() if not frame.f_code.co_filename.startswith((PADDLE_FOLDER, "<astjit")))
        line = next((f"{frame.f_code.co_filename}:{frame.f_lineno}" for frame in own), "<unknown>")
        return self.kind(f"{line}: argument `{self.parameter}` of {function} {self.problem}")


def values_of(operand: Any) -> np.ndarray:
    """The contents of a tensor, an array, a number or a nest of them."""
    return own_methods.numpy(operand) if isinstance(operand, paddle.Tensor) else np.asarray(operand)


class Reads(enum.IntEnum):
    """The most that a verdict depends on. A replay skips the rules whose verdict cannot have changed."""

    NUMBERS = enum.auto()
    SHAPES = enum.auto()
    VALUES = enum.auto()


class Rule(NamedTuple):
    check: Test
    reads: Reads
    needs: str = ""  # a parameter without which every call passes


_ANY_NUMBER = 2**20
_ALIASES = {"input": "x", "other": "y", "exponent": "y", "dim": "axis", "dims": "axis", "size": "shape"}


class Parameters(NamedTuple):
    positional: Sequence[str]
    defaults: Mapping[str, Any]
    tensors: Sequence[str]  # those that take nothing else

    @classmethod
    def of(cls, function: Any) -> "Parameters":
        try:
            parameters = inspect.signature(function).parameters.values()
        except ValueError:  # a kernel
            return cls((), {}, ())
        return cls(
            [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)],
            {each.name: each.default for each in parameters if each.default is not each.empty},
            [each.name for each in parameters if each.annotation == "Tensor"],
        )


def most_unchecked(rules: Sequence[Rule], parameters: Parameters) -> int:
    """How many positional arguments a call with no keywords may have, and be sure to pass the rules."""
    names = parameters.positional
    return min((names.index(rule.needs) if rule.needs in names else -1 for rule in rules), default=_ANY_NUMBER)


class _Arguments:
    """A `Call`. Its `__dict__` is given whole, which is several times quicker than filling a `SimpleNamespace`."""


def check_call(rules: Sequence[Rule], parameters: Parameters, args: Any, kwargs: Mapping[str, Any]) -> None:
    """Raise FatalOperand if a rule forbids the call, unless Paddle would reject it for lack of a tensor."""
    call = _Arguments()
    call.__dict__ = given = {"args": args, "kwargs": kwargs, **parameters.defaults}
    given.update(zip(parameters.positional, args))
    for keyword, value in kwargs.items():
        given[keyword if keyword in parameters.positional else _ALIASES.get(keyword, keyword)] = value
    for rule in rules:
        try:
            rule.check(call)
        except FatalOperand:
            if all(isinstance(given.get(name), paddle.Tensor) for name in parameters.tensors):
                raise
        except MALFORMED:
            continue


_RULES: list[tuple[str, Rule]] = []


def add(names: str, reads: Reads, check: Test, needs: str = "") -> None:
    """Add a rule for these functions. They are named as operations are, except that "paddle." is understood."""
    _RULES.extend((name, Rule(check, reads, needs)) for name in names.split())


def forbid(
    names: str,
    parameter: str,
    problem: str,
    reads: Reads,
    is_fatal: Test,
    kind: type[Exception] = ValueError,
    *,
    only_if_given: bool = False,
) -> None:
    """Add a rule that raises `kind` for the calls of which `is_fatal` is true."""

    def check(call: Call) -> None:
        if is_fatal(call):
            raise FatalOperand(kind, parameter, problem)

    add(names, reads, check, parameter if only_if_given else "")


def rules_of(function: Any) -> list[Rule]:
    return _index().find(function)


@functools.cache
def _index() -> Index[Rule]:
    return Index((name if callable_named(name) else f"paddle.{name}", rule) for name, rule in _RULES)
