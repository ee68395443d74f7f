"""`copy.copy` and `copy.deepcopy`, for containers and for instances that are just their attributes."""

import copy
import types
from typing import Any

from astjit.runtime import kinds
from astjit.runtime.kinds import MISSING
from astjit.runtime.models import iteration
from astjit.runtime.models.dispatch import Action, call, given, model
from astjit.runtime.recording.context import HostWork
from astjit.runtime.recording.recorder import Recorder

_PROTOCOL = "__copy__ __deepcopy__ __reduce_ex__ __reduce__ __getstate__ __setstate__ __getnewargs__ __new__ __slots__"


@model(copy.copy)
def shallow(recorder: Recorder, _: Any, thing: Any, /) -> Action:
    if _is_atom(thing) or type(thing) in (list, dict, set, tuple):
        recorder.outside.expand(thing)
        return None
    _require_plain_instance(recorder, thing)
    return lambda: _filled(_blank(thing), call(vars, thing))


@model(copy.deepcopy)
def deep(recorder: Recorder, _: Any, thing: Any, /, memo: dict[int, Any] | None = None) -> Action:
    if recorder.outside.entry(memo):
        raise HostWork("AJ203", "`deepcopy` is given a memo from outside")
    copies = {} if memo is None else memo
    if _is_atom(thing) or id(thing) in copies:
        return given(copies.get(id(thing), thing))
    if type(thing) not in (list, dict, set, tuple):
        _require_plain_instance(recorder, thing)
    recorder.outside.use_as_keys(thing)  # what is one object stays one

    def of(part: Any) -> Any:
        return call(copy.deepcopy, part, copies)

    def action() -> Any:
        if type(thing) in (tuple, set):
            parts = [of(part) for part in iteration.iterable(thing)]
            is_kept = type(thing) is tuple and all(new is old for new, old in zip(parts, thing))
            return copies.setdefault(id(thing), thing if is_kept else call(type(thing), parts))
        made = copies[id(thing)] = type(thing)() if type(thing) in (list, dict) else _blank(thing)
        if type(thing) is list:
            made += [of(part) for part in iteration.iterable(thing)]
        elif type(thing) is dict:
            made |= {of(name): of(part) for name, part in iteration.pairs(thing)}
        else:
            _filled(made, of(call(vars, thing)))
        return made

    return action


def _is_atom(thing: Any) -> bool:
    return (kinds.is_constant(thing) and not kinds.is_a(thing, types.ModuleType)) or type(thing) is types.FunctionType


def _require_plain_instance(recorder: Recorder, thing: Any) -> None:
    if type(thing) is types.SimpleNamespace:
        return
    is_plain = not kinds.is_tensor_or_array(thing) and type(thing).__dictoffset__
    inherits = (recorder.classes.special(thing, name) is vars(object).get(name, MISSING) for name in _PROTOCOL.split())
    if not (is_plain and all(inherits)):
        raise HostWork("AJ203", f"a `{type(thing).__name__}` is copied in a way of its own")


def _blank(thing: Any) -> Any:
    return call(type(thing).__new__, type(thing))


def _filled(instance: Any, attributes: dict[str, Any]) -> Any:
    call(dict.update, call(vars, instance), attributes)
    return instance
