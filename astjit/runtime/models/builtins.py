"""Pure builtins, `math`, the methods of strings and numbers, and warnings."""

import cmath
import copy
import functools
import itertools
import math
import operator
import typing
import warnings
from typing import Any

import numpy as np
import paddle

from astjit.runtime import kinds
from astjit.runtime.models import iteration, tensors
from astjit.runtime.models.dispatch import (
    Step,
    call,
    given,
    later,
    model,
    modelled,
    plain,
    pure,
    resolver,
    unseen,
)
from astjit.runtime.recording import scalars
from astjit.runtime.recording.context import HostWork, frames
from astjit.runtime.recording.recorder import Recorder

model(str, repr, format, ascii, chr, ord, bin, hex, oct, round, divmod, complex, bytes, hash)(pure)
model(np.dtype, np.finfo, np.iinfo, np.issubdtype, np.result_type, np.isscalar, paddle.finfo, paddle.iinfo)(pure)
model(*(function for module in (math, cmath) for function in vars(module).values() if callable(function)))(pure)


@resolver
def _of_values(recorder: Recorder, function: Any) -> Any:
    """NumPy's number classes, and the methods of anything that is its value."""
    owner = function if kinds.is_a(function, type) else getattr(function, "__objclass__", None)
    is_value = isinstance(owner, type) and issubclass(owner, (np.generic, str, bytes, int, float, complex, range))
    is_builtin = is_value and owner.__module__ in ("builtins", "numpy")
    return modelled(pure, function) if is_builtin else None


@model(callable, slice, issubclass, object, typing.cast, paddle.is_tensor)
def by_class(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Step:
    """The guards on the arguments' classes decide these."""
    return None


@model(type)
def class_of(recorder: Recorder, _: Any, /, *args: Any, **kwargs: Any) -> Step:
    if len(args) != 1:
        raise HostWork("AJ102", "a class is made")
    return None


@model(isinstance)
def is_instance(recorder: Recorder, function: Any, thing: Any, classes: Any, /) -> Step:
    return later(unseen, recorder, function, thing, classes)


@model(int, float, operator.index)
def to_number(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Step:
    if len(args) == 1 and kinds.is_tensor_or_array(args[0]):
        return tensors.convert(recorder, function, args[0])
    if len(args) == 1 and type(args[0]) is (int if function is operator.index else function):
        return None
    return pure(recorder, function, *args, **kwargs)


@model(range)
def make_range(recorder: Recorder, _: Any, /, *bounds: Any) -> Step:
    if any(map(kinds.is_tensor, bounds)):
        return lambda: call(range, *(call(operator.index, bound) for bound in bounds))
    if not all(type(bound) in (int, kinds.TensorSize) for bound in bounds) or len(bounds) not in (1, 2, 3):
        plain(recorder, bounds)
        return None
    plain(recorder, bounds[2:])
    if not any(scalars.is_symbolic(recorder, bound) for bound in bounds) or bounds[2:] == (0,):
        return None
    made = range(*bounds)
    recorder.ranges[id(made)] = (made, *((0, bounds[0]) if len(bounds) == 1 else bounds[:2]), made.step)
    return given(made)


@model(math.prod)
def multiply_all(recorder: Recorder, _: Any, items: Any, /, *, start: Any = 1) -> Step:
    return later(call, functools.reduce, operator.mul, items, start)


@model(str.join)
def join(recorder: Recorder, function: Any, separator: str, parts: Any, /) -> Step:
    return lambda: function(separator, iteration.keys(parts))


@model(paddle.Size)
def make_size(recorder: Recorder, function: Any, /, *args: Any) -> Step:
    if len(args) == 1 and kinds.is_a(args[0], list | tuple):
        recorder.outside.expand(args[0])
        if all(type(size) is int for size in args[0]):
            return given(scalars.as_size(args[0]))
    return pure(recorder, function, *args)


@model(functools.partial)
def make_partial(recorder: Recorder, _: Any, function: Any, /, *args: Any, **kwargs: Any) -> Step:
    if type(function) is functools.partial:
        recorder.outside.expand(function.keywords)
    return None


@model(operator.itemgetter, operator.attrgetter)
def make_getter(recorder: Recorder, _: Any, /, *args: Any) -> Step:
    plain(recorder, args)
    return None


@resolver
def _getters(recorder: Recorder, getter: Any) -> Any:
    if type(getter) not in (operator.itemgetter, operator.attrgetter) or recorder.outside.entry(getter):
        return None

    def read(owner: Any, part: Any) -> Any:
        if type(getter) is operator.itemgetter:
            return call(operator.getitem, owner, part)
        return functools.reduce(functools.partial(call, getattr), part.split("."), owner)

    parts = getter.__reduce__()[1]
    return lambda owner: read(owner, parts[0]) if len(parts) == 1 else tuple(read(owner, part) for part in parts)


@model(copy.copy, copy.deepcopy)
def duplicate(recorder: Recorder, function: Any, thing: Any, /) -> Step:
    if function is copy.copy and type(thing) in (list, dict, set, tuple):
        recorder.outside.expand(thing)
        return None
    plain(recorder, [thing], "copies")
    return None


@model(warnings.warn)
def warn(
    recorder: Recorder, _: Any, /, message: Any, category: Any = None, stacklevel: int = 1, source: Any = None
) -> Step:
    frame = next(itertools.islice(frames(recorder.frame), max(stacklevel - 1, 0), None), None)
    if frame is None or type(message) is not str or source is not None:
        raise HostWork("AJ203", "this warning depends on the caller, or on an object")
    namespace = recorder.outside.root(frame.f_globals, "globals()").thing
    arguments = message, category or UserWarning, frame.f_code.co_filename, frame.f_lineno, namespace

    def step() -> None:
        unseen(recorder, _warn_at, *arguments)
        recorder.defer(_warn_at, *arguments)

    return step


def _warn_at(message: str, category: type[Warning], path: str, line: int, namespace: dict[str, Any]) -> None:
    registry = namespace.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, category, path, line, namespace.get("__name__", "<string>"), registry)
