"""Seeing through a decorator's wrapper, so that reports speak of the function that the user wrote."""

import inspect
import re
import types
from dataclasses import dataclass

from astjit.bridge.paddle_api import layers_of
from astjit.diagnostics.diagnostic import Location
from astjit.runtime import kinds, sources
from astjit.runtime.recording.context import is_library
from astjit.transformers.base import RegionPlan

_ITEM = re.compile(r"(?<![\w.])\w+\[[^\]]+\]")


@dataclass(frozen=True)
class Wrapped:
    """The function that a region of its wrapper stands for."""

    location: Location  # of its first decorator
    lines: range  # of its body
    parameters: dict[str, str]  # by the wrapper's name for each, such as `args[0]`
    private: frozenset[str]  # the names in a library's wrapper, which mean nothing to the user

    def spell(self, label: str) -> str:
        """A guard's label with the wrapped function's names for the parameters."""
        return _ITEM.sub(lambda found: self.parameters.get(found[0], found[0]), label)

    def is_private(self, label: str) -> bool:
        return label == self.spell(label) and re.split(r"\W", label)[0] in self.private


def unwrapped(function: types.FunctionType) -> types.FunctionType:
    """The innermost function behind a wrapper, as `functools.wraps` tells; for any other function, itself."""
    return next(layer for layer in reversed(layers_of(function)) if kinds.is_python(layer))


def wrapped_by(function: types.FunctionType, plan: RegionPlan) -> Wrapped | None:
    """What a region stands for, if its function is a wrapper and it has a part in calling the wrapped one."""
    inner = unwrapped(function)
    cells = dict(zip(function.__code__.co_freevars, map(kinds.cell_contents, function.__closure__ or ())))
    calls_on = inner is not function and any(callable(cells.get(name)) for name in plan.cells)
    if not calls_on or (source := sources.original_of(inner).found) is None:
        return None
    code, body = inner.__code__, source.definition.body
    location = Location(code.co_filename, code.co_firstlineno, function=code.co_name)
    lines, parameters = range(body[0].lineno, (body[-1].end_lineno or 0) + 1), _parameters(function, code)
    private = (*plan.inputs, *plan.cells) if is_library(function.__code__.co_filename) else ()
    return Wrapped(location, lines, parameters, frozenset(private))


def _parameters(wrapper: types.FunctionType, inner: types.CodeType) -> dict[str, str]:
    """Only Paddle's and Python's own wrappers are trusted to pass their arguments on in order."""
    *wrappers, _ = filter(kinds.is_python, layers_of(wrapper))
    own = inspect.getargs(wrapper.__code__)
    if own.args or not all(is_library(each.__code__.co_filename) for each in wrappers):
        return {}
    names = inner.co_varnames[: inner.co_argcount + inner.co_kwonlyargcount]
    by_position = {f"{own.varargs}[{at}]": name for at, name in enumerate(names[: inner.co_argcount])}
    return by_position | {f"{own.varkw}[{name!r}]": name for name in names}
