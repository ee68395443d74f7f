"""Pure builtins, `math`, the methods of strings and numbers, and warnings."""

import abc
import bisect
import cmath
import functools
import itertools
import math
import operator
import types
import typing
import warnings
from typing import Any

import numpy as np
import paddle

from astjit.runtime import kinds
from astjit.runtime.models import dispatch, iteration, tensors
from astjit.runtime.models.dispatch import Action, by_special, call, given, later, model, plain, pure, then, unseen
from astjit.runtime.recording import scalars
from astjit.runtime.recording.context import HostWork, frames
from astjit.runtime.recording.recorder import Recorder

_TAKE_A_FLOAT = (math.isfinite, math.isinf, math.isnan, math.sqrt, math.exp, math.log, math.floor, math.ceil)

model(ascii, chr, ord, bin, hex, oct, complex, bytes)(pure)
model(np.dtype, np.finfo, np.iinfo, np.issubdtype, np.result_type, np.isscalar, paddle.finfo, paddle.iinfo)(pure)
model(paddle.broadcast_shape, slice.indices, bisect.bisect_left, bisect.bisect_right)(pure)


@model(*(function for module in (math, cmath) for function in vars(module).values() if callable(function)))
def mathematical(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Action:
    if len(args) == 1 and kinds.is_tensor(args[0]) and function in _TAKE_A_FLOAT:
        return lambda: call(function, call(float, args[0]))
    return pure(recorder, function, *args, **kwargs)


@dispatch.resolver
def _of_values(recorder: Recorder, function: Any) -> Any:
    """Treat as pure NumPy's number classes, and the methods of anything that is its value."""
    owner = function if kinds.is_a(function, type) else getattr(function, "__objclass__", None)
    is_value = isinstance(owner, type) and issubclass(owner, (np.generic, str, bytes, int, float, complex, range))
    is_builtin = is_value and owner.__module__ in ("builtins", "numpy")
    return dispatch.modelled(pure, function) if is_builtin else None


@model(str, repr, format, round, divmod, hash)
def by_method(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Action:
    """Follow a class's own method for one of these. `format` falls back on `str`, and `str` on `repr`."""
    names = {format: ("format", "str", "repr"), str: ("str", "repr")}.get(function, (function.__name__,))
    for name in names if args and not kwargs else ():
        if method := recorder.classes.overload(args[0], f"__{name}__"):
            if function in (round, divmod):
                return later(call, method, *args)
            if name == function.__name__:
                return by_special(function, method, *args, *[""] * (function is format and len(args) == 1))
            if args[1:] in ((), ("",)) and not kinds.is_constant(args[0]):
                return by_special(str, method, args[0])
            raise HostWork("AJ203", f"Python's own code calls `{method.__qualname__}`")
        if getattr(type(args[0]), f"__{name}__", None) is not getattr(object, f"__{name}__", None):
            break
    return pure(recorder, function, *args, **kwargs)


@model(callable)
def is_callable(recorder: Recorder, _: Any, thing: Any, /) -> None:
    recorder.classes.overload(thing, "__call__")


@model(types.MethodType, slice, issubclass, object, typing.cast, paddle.is_tensor)
def by_class(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> None:
    """Add nothing, since the guards on the arguments' classes decide these calls."""


@model(type)
def class_of(recorder: Recorder, _: Any, /, *args: Any, **kwargs: Any) -> None:
    if len(args) != 1:
        raise HostWork("AJ102", "a class is made")


@model(isinstance)
def is_instance(recorder: Recorder, function: Any, thing: Any, classes: Any, /) -> Action:
    answer = later(unseen, recorder, function, thing, classes)
    entry = recorder.outside.entry(thing)
    if entry is None or not (_has_own_test(classes) or type(kinds.lookup(type(thing), "__class__")) is property):
        return answer

    def guard(result: bool) -> bool:
        slot = recorder.guards.load(entry.slot.label, isinstance, entry.slot, classes)
        recorder.guards.test_same(slot, result, "the class of")
        return result

    return then(recorder, lambda: function(thing, classes), guard)


def _has_own_test(classes: Any) -> bool:
    """Whether the answer may change while the object's class does not, as for a protocol."""
    return any(map(_has_own_test, classes)) if type(classes) is tuple else isinstance(classes, abc.ABCMeta)


@model(int, float, operator.index)
def to_number(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Action:
    if len(args) == 1 and kinds.is_tensor_or_array(args[0]):
        return tensors.convert(recorder, function, args[0])
    if len(args) == 1 and (method := recorder.classes.overload(args[0], f"__{function.__name__}__")):
        return by_special(function, method, *args)
    if len(args) == 1 and type(args[0]) is (int if function is operator.index else function):
        return None
    return pure(recorder, function, *args, **kwargs)


@model(range)
def make_range(recorder: Recorder, _: Any, /, *bounds: Any) -> Action:
    if any(map(kinds.is_tensor, bounds)):
        return lambda: call(range, *(call(operator.index, bound) for bound in bounds))
    if not all(type(bound) in (int, kinds.TensorSize) for bound in bounds) or len(bounds) not in (1, 2, 3):
        plain(recorder, bounds)
        return None
    plain(recorder, bounds[2:])
    if not any(scalars.is_symbolic(recorder, bound) for bound in bounds) or bounds[2:] == (0,):
        return None
    made = range(*bounds)
    recorder.made.note(made, *((0, bounds[0]) if len(bounds) == 1 else bounds[:2]), made.step)
    return given(made)


@model(math.prod)
def multiply_all(recorder: Recorder, _: Any, items: Any, /, *, start: Any = 1) -> Action:
    return later(call, functools.reduce, operator.mul, items, start)


@model(str.join)
def join(recorder: Recorder, function: Any, separator: str, parts: Any, /) -> Action:
    return lambda: function(separator, iteration.keys(parts))


@model(kinds.Size)
def make_size(recorder: Recorder, function: Any, /, *args: Any) -> Action:
    if len(args) == 1 and kinds.is_a(args[0], list | tuple):
        recorder.outside.expand(args[0])
        if all(type(size) is int for size in args[0]):
            return given(scalars.as_size(args[0]))
    return pure(recorder, function, *args)


@model(functools.partial)
def make_partial(recorder: Recorder, _: Any, function: Any, /, *args: Any, **kwargs: Any) -> None:
    if type(function) is functools.partial:
        recorder.outside.expand(function.keywords)


@model(operator.itemgetter, operator.attrgetter)
def make_getter(recorder: Recorder, _: Any, /, *args: Any) -> None:
    plain(recorder, args)


@dispatch.resolver
def _getters(recorder: Recorder, getter: Any) -> Any:
    if type(getter) not in (operator.itemgetter, operator.attrgetter):
        return None

    def read(owner: Any, part: Any) -> Any:
        if type(getter) is operator.itemgetter:
            return call(operator.getitem, owner, part)
        return functools.reduce(functools.partial(call, getattr), part.split("."), owner)

    parts = getter.__reduce__()[1]
    return lambda owner: read(owner, parts[0]) if len(parts) == 1 else tuple(read(owner, part) for part in parts)


@model(warnings.warn)
def warn(
    recorder: Recorder, _: Any, /, message: Any, category: Any = None, stacklevel: int = 1, source: Any = None
) -> Action:
    frame = next(itertools.islice(frames(recorder.position.frame), max(stacklevel - 1, 0), None), None)
    if frame is None or type(message) is not str or source is not None:
        raise HostWork("AJ203", "this warning depends on the caller, or on an object")
    category = category or UserWarning
    recorder.guard_query("the warning filters", _strict_filters, category)
    namespace = recorder.outside.root(frame.f_globals, "globals()").thing
    return dispatch.deferred(recorder, _warn_at, message, category, frame.f_code.co_filename, frame.f_lineno, namespace)


def _strict_filters(category: type[Warning]) -> list[Any]:
    """The filters, if they may raise this warning. Only one that is not raised can wait for the region's end."""
    may_raise = any(action == "error" and issubclass(category, kind) for action, _, kind, *_ in warnings.filters)
    return list(warnings.filters) if may_raise else []


def _warn_at(message: str, category: type[Warning], path: str, line: int, namespace: dict[str, Any]) -> None:
    registry = namespace.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, category, path, line, namespace.get("__name__", "<string>"), registry)
