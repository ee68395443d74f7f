"""Stand-ins for calls that would split a region, but that a model which is recorded once and for all can hold.

A region has to answer for later calls, in which the machine or an array may differ. A model's constants never do.
"""

import functools
import itertools
import operator
import types
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer

from astjit.bridge.paddle_internals import HAS_DEVICES, LAYER_HOOKS
from astjit.export.refusals import refusal
from astjit.ops import OPS
from astjit.ops.registry import Kind, OpDef
from astjit.runtime import kinds
from astjit.runtime.models import dispatch, iteration, layers
from astjit.runtime.recording.context import HostWork
from astjit.runtime.recording.recorder import Recorder

# NumPy's functions that write to an argument, call back, or touch files or settings.
_IMPURE = """
    apply_along_axis apply_over_axes copyto empty empty_like fill_diagonal from_dlpack frombuffer fromfile fromfunction
    fromiter frompyfunc fromregex fromstring genfromtxt load loadtxt piecewise place put put_along_axis putmask save
    savetxt savez savez_compressed set_printoptions setbufsize seterr seterrcall
""".split()
_hook_keys = itertools.count(-1, -1)  # Paddle's own count upwards


def stand_in(recorder: Recorder, function: Any) -> Any:
    """What to call in place of `function`, or None."""
    if function is np.__getattr__:  # it loads submodules
        return functools.partial(dispatch.unseen, recorder, function)
    if function is paddle.amp.auto_cast and not HAS_DEVICES:
        return lambda *args, **kwargs: dispatch.call(layers.Idle)
    if function is Layer.register_forward_pre_hook or function is Layer.register_forward_post_hook:
        return functools.partial(_register_hook, function)
    if function is np.ndarray.tolist or function is paddle.tolist:
        return dispatch.modelled(_to_list, function)
    if _is_pure_numpy(function) and not dispatch.is_known(function):
        op = OpDef("numpy", function.__name__, Kind.NUMPY, sized_by_values=True)  # exported if it is given constants
        return dispatch.modelled(functools.partial(dispatch.operate, OPS.setdefault(op.name, op)), function)
    return None


def _register_hook(function: Any, layer: Any, hook: Any, *options: Any, **keywords: Any) -> Any:
    """Register a hook for the length of a call. Paddle's own handle counts in a global, and holds a weak reference."""
    if any((*options, *keywords.values())):
        raise refusal(None, "a hook with options cannot be registered within the call", "register it beforehand")
    table = dispatch.call(getattr, layer, LAYER_HOOKS[function is Layer.register_forward_post_hook])
    key = next(_hook_keys)
    dispatch.call(operator.setitem, table, key, hook)
    return dispatch.call(
        types.SimpleNamespace, remove=dispatch.call(functools.partial, type(table).pop, table, key, None)
    )


def _is_pure_numpy(function: Any) -> bool:
    name = getattr(function, "__name__", "") if kinds.is_singleton(function) or kinds.is_python(function) else ""
    is_public = name in np.__all__ and getattr(np, name) is function and not isinstance(function, type)
    return is_public and name not in _IMPURE


def _to_list(recorder: Recorder, function: Any, tensor: Any) -> Any:
    if kinds.is_tensor(tensor) and not recorder.value_of(tensor).tensor.is_static:
        raise HostWork("AJ205", "`tolist` makes a list whose length is known only at run time")
    return dispatch.later(_listed, tensor)


def _listed(tensor: Any) -> Any:
    if tensor.ndim:
        return [_listed(row) for row in iteration.iterable(tensor)]
    if kinds.is_tensor_or_array(tensor):
        return dispatch.call(tensor.item)
    return dispatch.call(type(tensor.item()), tensor)
