"""Making objects: calls of classes, and the constructors that have no source."""

import collections
import dataclasses
import enum
import functools
import inspect
import operator
import sys
import types
from typing import Any

from astjit.runtime import kinds
from astjit.runtime.kinds import is_python
from astjit.runtime.models.dispatch import Action, call, later, model, modelled, pure, resolver, truth
from astjit.runtime.recording.context import HostWork
from astjit.runtime.recording.recorder import Recorder

_BASES = (object, dict, list, set, collections.defaultdict, types.SimpleNamespace, BaseException)


@resolver
def _class_call(recorder: Recorder, cls: Any) -> Any:
    if cls is super or cls is locals:
        return cls  # it reads its caller's frame, where everything is already followed
    if not kinds.is_a(cls, type):
        return None
    if issubclass(cls, enum.Enum):
        return modelled(pure, cls)
    if type(cls).__call__ is not type.__call__:
        return None
    if issubclass(cls, BaseException) and not is_python(cls.__init__) and not is_python(cls.__new__):
        return cls
    if hasattr(cls, "__del__"):
        raise HostWork("AJ208", f"a `{cls.__name__}` has a finalizer, which a graph would never run")
    new = recorder.classes.attribute(cls, "__new__")
    is_modelled = issubclass(cls, BaseException) or any(new is base.__new__ for base in (*_BASES, tuple))
    return functools.partial(_construct, cls) if is_modelled or type(new) is staticmethod else None


def _construct(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    made = call(call(getattr, cls, "__new__"), cls, *args, **kwargs)
    if isinstance(made, cls):
        result = call(call(getattr, type(made), "__init__"), made, *args, **kwargs)
        if result is not None:
            raise TypeError(f"__init__() should return None, not {type(result).__name__!r}")
    return made


@model(*(base.__new__ for base in _BASES))
def allocate(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Action:
    def action() -> Any:
        made = function(*args, **kwargs)
        if type(made) not in (dict, list, set, collections.OrderedDict):
            recorder.made.note(made)
        return made

    return action


@model(object.__init__, types.SimpleNamespace.__init__)
def initialise(recorder: Recorder, function: Any, made: Any, /, *args: Any, **kwargs: Any) -> None:
    if recorder.outside.entry(made) and function is not object.__init__:
        raise HostWork("AJ208", "an object from outside is initialised again")


@resolver
def _generated(recorder: Recorder, function: Any) -> Any:
    """Model the methods of exceptions, and those that `namedtuple` and `dataclass` write as text."""
    owner = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
    if isinstance(owner, type) and issubclass(owner, BaseException) and function.__name__ in ("__new__", "__init__"):
        return modelled(allocate if function.__name__ == "__new__" else initialise, function)
    if not is_python(function) or not function.__code__.co_filename.startswith("<"):
        return None
    if function.__name__ == "__new__" and "_tuple_new" in function.__globals__:
        return modelled(allocate, function)
    if function.__name__ in ("__init__", "__eq__") and function.__code__.co_filename == "<string>":
        return modelled(_initialise_fields if function.__name__ == "__init__" else _compare_fields, function)
    return None


def _compare_fields(recorder: Recorder, function: Any, left: Any, right: Any, /) -> Action:
    if type(left) is not type(right):
        return None
    names = [field.name for field in dataclasses.fields(_dataclass_of(left, function)) if field.compare]
    if sys.version_info >= (3, 13):
        return later(_compare_singly, left, right, names)
    return lambda: call(operator.eq, *(tuple(call(getattr, side, name) for name in names) for side in (left, right)))


def _compare_singly(left: Any, right: Any, names: list[str]) -> Any:
    """`a.x == b.x and a.y == b.y`. Unlike a comparison of tuples, it may give a tensor, and finds no NaN equal."""
    result = True
    for name in () if call(operator.is_, left, right) else names:
        if not truth(result):
            break
        result = call(operator.eq, call(getattr, left, name), call(getattr, right, name))
    return result


def _dataclass_of(instance: Any, method: Any) -> Any:
    for base in type(instance).__mro__:
        if vars(base).get(method.__name__) is method and "__dataclass_fields__" in vars(base):
            return base
    raise HostWork("AJ101", f"the `{method.__name__}` of `{type(instance).__name__}` has no source")


def _initialise_fields(recorder: Recorder, function: Any, made: Any, /, *args: Any, **kwargs: Any) -> Action:
    cls = _dataclass_of(made, function)
    try:
        given = inspect.signature(function).bind(made, *args, **kwargs).arguments
    except TypeError:
        return None
    declared, stored = cls.__dataclass_fields__.values(), dataclasses.fields(cls)
    store = object.__setattr__ if cls.__dataclass_params__.frozen else setattr
    for field in declared:
        for fallback in (field.default, field.default_factory):
            if fallback is not dataclasses.MISSING and not kinds.is_constant(fallback):
                recorder.outside.adopt(fallback, recorder.guards.constant(fallback, field.name))

    def value_of(field: dataclasses.Field[Any]) -> Any:
        if field.init and field.name in given:
            return given[field.name]
        return field.default if field.default_factory is dataclasses.MISSING else call(field.default_factory)

    def action() -> None:
        for field in stored:
            has_slot = "__slots__" in vars(cls) and field.default is not dataclasses.MISSING
            if field.init or has_slot or field.default_factory is not dataclasses.MISSING:
                call(store, made, field.name, value_of(field))
        if "__post_init__" in function.__code__.co_names:
            extra = [field for field in declared if field not in stored and field.name in function.__code__.co_varnames]
            call(call(getattr, made, "__post_init__"), *map(value_of, extra))

    return action
