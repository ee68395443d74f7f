"""A rule is one check on the named arguments of some Paddle functions."""

import enum
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import paddle

from astjit.bridge.paddle_api import Index, callable_named
from astjit.runtime.operands.refusal import MALFORMED, Refusal

Call = Any  # has each argument as an attribute, under its parameter's name, and the positional ones in `args`


class Reads(enum.IntEnum):
    """The most that a verdict depends on. A replay skips the rules whose verdict cannot have changed."""

    NUMBERS = enum.auto()
    SHAPES = enum.auto()
    VALUES = enum.auto()


@dataclass(frozen=True)
class Rule:
    check: Callable[[Call], None]
    reads: Reads


_ALIASES = {"input": "x", "other": "y", "exponent": "y", "dim": "axis", "dims": "axis", "size": "shape"}


@dataclass(frozen=True)
class Parameters:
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


def check_call(rules: Sequence[Rule], parameters: Parameters, args: Any, kwargs: Mapping[str, Any]) -> None:
    call = SimpleNamespace(args=args, **parameters.defaults)
    given = vars(call)
    given.update(zip(parameters.positional, args))
    for keyword, value in kwargs.items():
        given[keyword if keyword in parameters.positional else _ALIASES.get(keyword, keyword)] = value
    for rule in rules:
        try:
            rule.check(call)
        except Refusal:
            if all(isinstance(given.get(name), paddle.Tensor) for name in parameters.tensors):
                raise
        except MALFORMED:
            continue


_RULES: list[tuple[str, Rule]] = []


def add(names: str, reads: Reads, check: Callable[[Call], None]) -> None:
    """Names are spelt as in the operation table, except that "paddle." is understood."""
    _RULES.extend((name, Rule(check, reads)) for name in names.split())


def forbid(
    names: str,
    parameter: str,
    problem: str,
    reads: Reads,
    is_fatal: Callable[[Call], Any],
    kind: type[Exception] = ValueError,
) -> None:
    def check(call: Call) -> None:
        if is_fatal(call):
            raise Refusal(kind, parameter, problem)

    add(names, reads, check)


def rules_of(function: Any) -> list[Rule]:
    return _index().find(function)


@functools.cache
def _index() -> Index[Rule]:
    return Index((name if callable_named(name) else f"paddle.{name}", rule) for name, rule in _RULES)
