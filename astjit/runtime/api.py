"""The run time's side of `compile`, `eager` and `reset`; and `source`."""

import contextlib
import functools
import inspect
import linecache
import types
from collections.abc import Callable
from typing import Any

from paddle.nn import Layer

from astjit import worker
from astjit.bridge import paddle_internals
from astjit.compiler.frozen import forget_packed_weights
from astjit.loading import LOADED_MODEL
from astjit.runtime import kinds, sources, wrappers
from astjit.runtime.decorators import unwrapped
from astjit.runtime.functions import CallPath, Partition
from astjit.runtime.layers import CompiledForward, compile_layer
from astjit.runtime.models import dispatch, programs
from astjit.runtime.recording.context import HostWork, current, key_of
from astjit.runtime.recording.recorder import Options, Recorder
from astjit.runtime.recording.storage import attributes
from astjit.runtime.wrappers import EAGER_WRAPPER, WRAPPER, Compiled, FunctionFacade, has_code
from astjit.transformers import Unconvertible, unparse

# The pickles of release 0.1 look for `Compiled` and `CompiledForward` in this module.
__all__ = ["Compiled", "CompiledForward", "Options", "compile", "compiled_of", "eager", "reset", "source"]


def compiled_of(target: Any) -> Compiled | None:
    """The `Compiled` behind whatever `compile` returned, or None for anything else."""
    if kinds.is_a(target, Layer):
        return compiled_of(vars(target).get("forward") or type(target).forward)
    if type(target) is types.MethodType:
        return compiled_of(target.__func__)
    if type(target) is FunctionFacade:
        return compiled_of(target.__call__)
    if has_code(target, WRAPPER):
        return wrappers.compiled_in(target)
    return target if kinds.is_a(target, Compiled) else None


@dispatch.resolver
def _see_through(recorder: Recorder, function: Any) -> Any:
    """Inline a compiled callee like any other, and refuse one that is marked as eager."""
    if function is FunctionFacade.__get__:  # it only makes a bound method
        return function
    if has_code(function, EAGER_WRAPPER):
        raise HostWork("AJ209", f"`{kinds.describe(function)}` is marked with `astjit.eager`")
    compiled = None if kinds.is_a(function, Layer) else compiled_of(function)
    if compiled is None:
        return None
    entry = recorder.outside.entry(function)
    if entry is None:
        raise HostWork("AJ207", "a compiled function comes from a place that cannot be guarded")
    guards, label = recorder.guards, entry.slot.label
    if type(function) is FunctionFacade:
        return dispatch.resolve(recorder, recorder.outside.attribute(entry, "__call__"))
    if compiled is function:
        slot = guards.load(label, type(compiled).callable, entry.slot)
    else:
        slot = guards.attribute(guards.cell(entry.slot, WRAPPER.co_freevars.index("function"), label), "cell_contents")
    _note_target(recorder, compiled)
    return dispatch.resolve(recorder, recorder.outside.adopt(compiled.callable(), slot))


def _note_target(recorder: Recorder, compiled: Compiled) -> None:
    """Have the callee learn from this recording too, unless it is to raise where it meets host work."""
    function = target.__func__ if type(target := compiled.callable()) is types.MethodType else target
    path = recorder.may_divide and current.path and current.path()
    if path and type(function) is types.FunctionType and not compiled.options.full_graph:
        path.note_target(recorder.position.stack(), key_of(function.__code__), compiled.root)


def compile(target: Any, options: Options) -> Any:
    if paddle_internals.in_to_static_mode():  # which runs a function's decorators again, on code of its own
        return target
    if isinstance(target, staticmethod | classmethod):
        return type(target)(compile(target.__func__, options))
    if not options.full_graph and (inspect.iscoroutinefunction(target) or inspect.isasyncgenfunction(target)):
        return target
    if isinstance(target, type) and issubclass(target, Layer):
        return _mark_forward(target, functools.partial(compile, options=options))
    if isinstance(target, Layer):
        compile_layer(target, options)
        return target
    if type(target) is not types.MethodType and (already := compiled_of(target)):
        target = already.callable()
    compiled = Compiled(target, options)
    if not wrappers.is_own_python(target):
        return compiled
    wrapper = wrappers.wrap(target, compiled)
    return FunctionFacade(wrapper) if inspect.isgeneratorfunction(target) or wrappers.is_importable(target) else wrapper


def _forward_of(layer_class: Any) -> Any:
    """A class's `forward`, in a form that binds as the class's own does."""
    stored = kinds.lookup(layer_class, "forward")
    return stored if isinstance(stored, staticmethod | classmethod) else layer_class.forward


def _mark_forward(layer_class: Any, mark: Callable[[Any], Any]) -> Any:
    layer_class.forward = mark(_forward_of(layer_class))
    return layer_class


def eager(target: Any) -> Any:
    if isinstance(target, staticmethod | classmethod):
        return type(target)(eager(target.__func__))
    if isinstance(target, type) and issubclass(target, Layer):
        return _mark_forward(target, eager)
    if isinstance(target, Layer):
        vars(target)["forward"] = _eager_forward(target)
        return target
    return wrappers.never_compiled(target)


def _eager_forward(layer: Layer) -> Any:
    """What the Layer calls, marked as eager. A method stays one, so that a deep copy of the Layer binds it anew."""
    own = vars(layer).get("forward")
    if type(own) is CompiledForward:
        own = own.callable() if own.own_name else None
    if own is None:
        return eager(_forward_of(type(layer))).__get__(layer, type(layer))
    if type(own) is types.MethodType:
        return types.MethodType(wrappers.never_compiled(own.__func__), own.__self__)
    return wrappers.never_compiled(own)


def reset(target: Any) -> bool:
    """Forget what was compiled for a target, or for all if it is None. Tell whether there was any."""
    chosen = list(wrappers.everything) if target is None else list(filter(None, [compiled_of(target)]))
    forget_packed_weights()
    for compiled in chosen:
        compiled.reset()
    return bool(chosen)


def source(target: Any) -> str:
    """The rewritten source of a function, a method or a Layer's `forward`, as its calls so far have partitioned it."""
    compiled = compiled_of(target)
    function = entry_function(target)
    if function is None:
        raise TypeError(f"astjit.source takes something written in Python, not {type(target).__name__}")
    if function.__code__.co_filename.startswith(LOADED_MODEL):  # whose Python the user has not seen
        return str(function.__globals__["__source__"])
    root, key = compiled.root if compiled else CallPath(Options()), key_of(function.__code__)
    path = next((path for path in root.walk() if path.key == key), None) or CallPath(root.options, key)
    lines = linecache.getlines(key[0], function.__globals__)
    try:
        tree = Partition(path, function).rewritten(function, {}).tree
        blamed = {line: why for line, why in path.python_lines.items() if not isinstance(why, str)}
        notes = {line: f"line {line}: {why.code} {why.message}" for line, why in blamed.items()}
        return worker.run(unparse, tree, lines, notes)  # a deep tree needs a whole stack
    except Unconvertible as reason:
        with contextlib.suppress(Unconvertible):
            return f"# Runs as it was written: {reason}\n{unparse(sources.original_of(function).tree(), lines)}"
        raise ValueError(f"`{kinds.describe(function)}` cannot be rewritten: {reason}") from None


def entry_function(target: Any) -> types.FunctionType | None:
    """The Python function that a call of the target reaches first, not counting decorators' wrappers."""
    if compiled := compiled_of(target):
        return entry_function(compiled.callable())
    if isinstance(target, Layer):
        return entry_function(target.forward)
    if type(target) is types.MethodType and (in_python := programs.in_place_of(target)):
        return entry_function(in_python)
    if isinstance(target, types.MethodType | functools.partial):
        return entry_function(target.func if isinstance(target, functools.partial) else target.__func__)
    function: Any = target if kinds.is_python(target) else attributes(target).get("__wrapped__")
    function = function if kinds.is_python(function) else type(target).__call__
    return unwrapped(function) if kinds.is_python(function) else None
