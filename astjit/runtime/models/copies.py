"""`copy.copy` and `copy.deepcopy`. Their own source is followed, so these are the models of the C that it calls."""

import copy
import copyreg
import operator
import types
from collections import OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
import paddle

from astjit.bridge.paddle_api import own_methods
from astjit.runtime import kinds
from astjit.runtime.kinds import MISSING
from astjit.runtime.models import attributes
from astjit.runtime.models.dispatch import Action, call, given, host_call, inline, later, model, truth
from astjit.runtime.recording.context import HostWork, frames
from astjit.runtime.recording.recorder import Recorder

_REDUCED_IN_C = (set, frozenset, slice, types.SimpleNamespace, OrderedDict, defaultdict, deque)
_CALLED_FROM_C = ("__getstate__", "__getattribute__", "__iter__", "items")  # by the `__reduce__` of those
_ABSENT = object()


@model(copy.copy, copy.deepcopy)
def duplicate(recorder: Recorder, function: Any, /, x: Any, *args: Any, **kwargs: Any) -> Action:
    """Let a constant be its own copy, which keeps a symbolic number what it is."""
    is_own = recorder.classes.overload(x, f"__{function.__name__}__")
    if kinds.is_constant(x) and not kinds.is_a(x, types.ModuleType) and not is_own:
        return given(x)
    return later(inline(recorder, function), x, *args, **kwargs)


@model(id)
def address(recorder: Recorder, function: Any, thing: Any, /) -> Action:
    """The key of an object in `deepcopy`'s memo. What is one object stays one, and two stay two."""
    caller = next(frames())
    if caller.f_globals is not vars(copy) and caller.f_code.co_name != "__deepcopy__":
        raise host_call(function)
    recorder.lineage.claim(recorder.values.get(thing))
    recorder.outside.use_as_keys(thing)
    return given(kinds.Address(id(thing)))


@model(object.__reduce_ex__)
def reduce_object(recorder: Recorder, function: Any, thing: Any, protocol: Any, /) -> Action:
    """How to make an instance anew: its class, what `__new__` takes, its state, its items and its pairs."""
    cls = type(thing)
    if recorder.classes.special(thing, "__reduce__") is not object.__reduce__:
        return lambda: call(call(getattr, thing, "__reduce__"))
    base = next(base for base in cls.__mro__ if type(vars(base).get("__new__")) is types.BuiltinFunctionType)
    takes_keywords = recorder.classes.special(thing, "__getnewargs_ex__") is not MISSING
    if base not in (object, list, dict, tuple) or takes_keywords or protocol not in range(2, 6):
        raise HostWork("AJ203", f"a `{cls.__name__}` is copied in a way that is not modelled")
    new_arguments = recorder.classes.special(thing, "__getnewargs__")

    def action() -> Any:
        arguments = () if new_arguments is MISSING else call(new_arguments, thing)
        if not kinds.is_a(arguments, tuple):
            raise TypeError(f"__getnewargs__ should return a tuple, not {type(arguments).__name__!r}")
        get_state = call(getattr, thing, "__getstate__", None)  # before Python 3.11, `object` has none
        state = _state_of(thing) if get_state is None else call(get_state)
        items = call(iter, thing) if base is list else None
        pairs = call(iter, call(call(getattr, thing, "items"))) if base is dict else None
        return copyreg.__newobj__, (cls, *arguments), state, items, pairs  # type: ignore[attr-defined]

    return action


@model(*filter(None, [vars(object).get("__getstate__")]))
def default_state(recorder: Recorder, _: Any, thing: Any, /) -> Action:
    return later(_state_of, thing)


def _state_of(thing: Any) -> Any:
    """An instance's `__dict__`, with its `__slots__` if any is set."""
    own = call(object.__getattribute__, thing, "__dict__") if type(thing).__dictoffset__ else None
    own = own if truth(own) else None
    slots = {name: call(getattr, thing, name, _ABSENT) for name in _slot_names(thing)}
    slots = {name: value for name, value in slots.items() if value is not _ABSENT}
    return (own, slots) if slots else own


def _slot_names(thing: Any) -> list[str]:
    return copyreg._slotnames(type(thing))  # type: ignore[attr-defined]


@model(*(cls.__reduce__ for cls in _REDUCED_IN_C))
def reduce_container(recorder: Recorder, _: Any, thing: Any, /) -> None:
    """Guard all that the container holds, and let C take it apart."""
    if _slot_names(thing) or any(recorder.classes.overload(thing, name) for name in _CALLED_FROM_C):
        raise HostWork("AJ203", f"a `{type(thing).__name__}` is copied in a way that is not modelled")
    if kinds.is_a(thing, (*kinds.CONTAINERS, frozenset)):
        recorder.outside.expand(thing)
    if type(thing).__dictoffset__:
        recorder.outside.expand(attributes.namespace_of(recorder, thing))
    if kinds.is_a(thing, defaultdict):
        recorder.outside.read_stored(thing, vars(defaultdict)["default_factory"], "default_factory")


@model(defaultdict.__copy__)
def copy_defaults(recorder: Recorder, _: Any, table: Any, /) -> Action:
    return lambda: call(type(table), call(getattr, table, "default_factory"), table)


@model(deque.__copy__)
def copy_queue(recorder: Recorder, _: Any, queue: Any, /) -> Action:
    return later(call, type(queue), queue, *[queue.maxlen] * (queue.maxlen is not None))


@model(np.ndarray.__copy__, np.ndarray.__deepcopy__)
def copy_array(recorder: Recorder, function: Any, array: Any, /, *memo: Any) -> Action:
    if not kinds.is_array(array) or array.dtype.hasobject:  # `np.copy` would drop a subclass, and share the objects
        raise host_call(function)
    return later(call, np.copy, array)


@model(paddle.Tensor.__deepcopy__)
def copy_tensor(recorder: Recorder, _: Any, tensor: Any, memo: Any, /) -> Action:
    """A new leaf with the same values. Paddle would also pass on `persistable`, which no operation does."""
    stops = not recorder.value_of(tensor).tensor.requires_grad
    if tensor.persistable:
        raise HostWork("AJ203", "a persistable tensor is copied, so the graph is split here")
    if entry := recorder.outside.entry(tensor):
        recorder.outside.test_attribute(entry, "persistable", "`persistable` of")
    recorder.outside.use_as_keys(tensor)

    def action() -> Any:
        made = call(own_methods.clone, call(own_methods.detach, tensor))
        call(setattr, made, "stop_gradient", stops)
        call(operator.setitem, memo, kinds.Address(id(tensor)), made)
        return made

    return action
