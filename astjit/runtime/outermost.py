"""Compiling the outermost Layers of an unchanged script, for `astjit run --compile`.

What is compiled is kept beside each Layer and not in it, so the script's copies, pickles and saved models are eager's.
"""

import weakref
from collections import Counter
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

from paddle.nn import Layer

from astjit.bridge.paddle_internals import runs_forward_only
from astjit.bridge.paddle_serving import runs_program
from astjit.runtime import api, kinds, sources
from astjit.runtime.interception import LAYER_CALL
from astjit.runtime.recording.recorder import Options
from astjit.runtime.wrappers import is_own_python

MAX_WAIT = 128  # calls, after which any Layer is compiled


@dataclass
class _History:
    calls: int = 0
    is_chosen: bool = False
    compiled: dict[Any, Any] = field(default_factory=dict)  # by the function that a call of the Layer comes to


_histories: dict[int, _History] = {}  # by id, since a Layer may define `__eq__`
_chosen: Counter[str] = Counter()  # how many Layers of each class were chosen


def function_for(layer: Layer) -> Any:
    """What to call with an outermost Layer and its arguments."""
    history = _histories.get(id(layer)) or _meet(layer)
    own = vars(layer).get("forward")
    forward = kinds.lookup(type(layer), "forward") if own is None else own
    if not _is_plain(forward) or not (history.is_chosen or _choose(layer, history)):
        return LAYER_CALL
    function = forward if own is None and is_own_python(forward) and runs_forward_only(layer) else LAYER_CALL
    return history.compiled.get(function) or history.compiled.setdefault(function, api.compile(function, Options()))


def _meet(layer: Layer) -> _History:
    weakref.finalize(layer, _histories.pop, id(layer), None)
    return _histories.setdefault(id(layer), _History())


def _is_plain(forward: Any) -> bool:
    """Whether it is a loaded program or ordinary Python, not compiled, converted or marked as eager by the script."""
    function = forward.__func__ if kinds.is_a(forward, MethodType | staticmethod | classmethod) else forward
    return runs_program(function) or (is_own_python(function) and sources.can_record(function))


def _choose(layer: Layer, history: _History) -> bool:
    """Count a call, and tell whether the Layer is compiled from here on.

    A Layer that is made in a loop is dropped before compiling has paid. So each one that is chosen doubles the calls
    that the next of its class must wait for.
    """
    history.calls += 1
    kind = f"{type(layer).__module__}.{type(layer).__qualname__}"  # the class, too, may be made in the loop
    if history.calls >= min(2 ** _chosen[kind], MAX_WAIT):
        if any(map(_has_options, layer.sublayers())):  # compiled as a part of this Layer, it would lose them
            history.calls = -MAX_WAIT
        else:
            history.is_chosen = True
            _chosen[kind] += 1
    return history.is_chosen


def _has_options(layer: Layer) -> bool:
    compiled = api.compiled_of(layer)
    return compiled is not None and compiled.options != Options()
