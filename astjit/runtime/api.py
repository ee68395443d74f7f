"""`compile`, `eager`, `reset` and `source`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, overload

import paddle
from paddle.nn import Layer

from astjit.backends.frozen import forget_packed_weights
from astjit.graph.paddle_api import operation_of
from astjit.runtime import kinds, sources
from astjit.runtime.functions import CallPath, Partition
from astjit.runtime.models import dispatch
from astjit.runtime.recording.context import HostWork, key_of
from astjit.runtime.recording.recorder import Options, Recorder
from astjit.transformers import Unconvertible, unparse

Target = TypeVar("Target", bound=Callable[..., Any])

_IDENTITY = "__name__ __qualname__ __self__ __func__ __code__ __defaults__ __kwdefaults__ __annotations__".split()
_A_TENSOR = paddle.Tensor()  # inference needs only the class, and would keep the real one until a collection
_everything: weakref.WeakSet[Compiled] = weakref.WeakSet()


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() not in ("", "0", "false", "no", "off")


class Compiled:
    """A callable and all that was learned from its calls. It copies and pickles without the latter."""

    _dismantle: Callable[[], Any] | None = None

    def __init__(self, target: Any, options: Options) -> None:
        self.__setstate__((target, options))

    def __getstate__(self) -> tuple[Any, Options]:
        return self.target, self.options

    def __setstate__(self, state: tuple[Any, Options]) -> None:
        self.target, self.options = state
        self.reset()
        _everything.add(self)

    def reset(self) -> None:
        verify = self.options.verify or _is_set("ASTJIT_VERIFY")
        self.root = CallPath(Options(self.options.full_graph, self.options.freeze, verify))
        if self._dismantle:
            self._dismantle()
        self._dismantle = weakref.finalize(self, self.root.dismantle)
        self.is_disabled = _is_set("ASTJIT_DISABLE")

    def callable(self) -> Any:
        return self.target

    @property
    def __wrapped__(self) -> Any:
        return self.callable()

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.callable())

    def __getattr__(self, name: str) -> Any:
        if name in ("target", "options") or (name.startswith("__") and name not in _IDENTITY):
            raise AttributeError(name)
        return getattr(self.callable(), name)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        binds = instance is not None and hasattr(type(self.target), "__get__")
        return types.MethodType(self, instance) if binds and type(self.target) is not types.MethodType else self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        target = self.callable()
        return (target if self.is_disabled else self.root.callee(target))(*args, **kwargs)


class CompiledForward(Compiled):
    """Stands in a Layer's own `forward` attribute. Its target is the Layer and what stood there before, if anything."""

    _entrance: tuple[Any, Any] = (None, None)  # the class's `forward`, and its wrapper if it can have one

    def callable(self) -> Any:
        layer, own = self.target
        return own or _forward_of(layer)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        layer, own = self.target
        forward, wrapper = self._entrance
        if forward is not type(layer).forward:
            forward = type(layer).forward
            is_plain = own is None and _is_own_python(kinds.lookup(type(layer), "forward"))
            wrapper = _wrap(forward, self) if is_plain else None
            self._entrance = forward, wrapper
        return wrapper(layer, *args, **kwargs) if wrapper else super().__call__(*args, **kwargs)


def _forward_of(layer: Layer) -> Any:
    """Its class's `forward`, bound as Python would bind it."""
    forward = kinds.lookup(type(layer), "forward")
    return forward.__get__(layer, type(layer)) if hasattr(type(forward), "__get__") else forward


def _ignores_layer(layer_class: type) -> bool:
    return isinstance(kinds.lookup(layer_class, "forward"), staticmethod | classmethod)


def _is_own_python(target: Any) -> bool:
    is_function = type(target) is types.FunctionType
    return is_function and not operation_of(target) and target.__code__ not in (_WRAPPER, _EAGER_WRAPPER)


def _wrap(function: types.FunctionType, compiled: Compiled) -> Any:
    """A real function, so that it binds as a method and pickles by name. Every call pays for what is done here."""
    root: Any = None
    partition: Any = None
    twin: Any = None
    defaults: Any = None

    def compiled_function(*args: Any, **kwargs: Any) -> Any:
        nonlocal root, partition, twin, defaults
        if compiled.is_disabled:
            return function(*args, **kwargs)
        if root is not compiled.root or function.__code__ is not partition.original:
            partition, twin = _partition_of(compiled.root, function), None
            root = compiled.root
        is_current = twin is not None and not partition.is_stale and twin.__code__ is partition.code
        if (
            not is_current
            or function.__defaults__ is not defaults
            or function.__kwdefaults__ is not twin.__kwdefaults__
        ):
            defaults = function.__defaults__
            twin = partition.instantiate(function, _arguments(function, args, kwargs))
        return twin(*args, **kwargs)

    return functools.update_wrapper(compiled_function, function)


def _partition_of(root: CallPath, function: types.FunctionType) -> Partition:
    return root.child(key_of(function.__code__)).partition(function)


def _arguments(function: types.FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Real arguments sharpen inference, but the next call may bring others: only what rarely changes is passed on."""
    code = function.__code__
    given = dict(zip(code.co_varnames[: code.co_argcount], args)) | kwargs
    layers = {name: value for name, value in given.items() if kinds.is_a(value, Layer)}
    return layers | {name: _A_TENSOR for name, value in given.items() if kinds.is_tensor(value)}


def _never_compiled(function: Any) -> Any:
    def eager_function(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return functools.update_wrapper(eager_function, function)


def _inner_code(function: Any) -> types.CodeType:
    return next(constant for constant in function.__code__.co_consts if isinstance(constant, types.CodeType))


_WRAPPER, _EAGER_WRAPPER = _inner_code(_wrap), _inner_code(_never_compiled)


def compiled_of(target: Any) -> Compiled | None:
    if kinds.is_a(target, Layer):
        return compiled_of(vars(target).get("forward") or type(target).forward)
    if isinstance(target, types.MethodType):
        return compiled_of(target.__func__)
    if type(target) is types.FunctionType and target.__code__ is _WRAPPER:
        return dict(zip(_WRAPPER.co_freevars, target.__closure__ or ()))["compiled"].cell_contents
    return target if isinstance(target, Compiled) else None


@dispatch.resolver
def _see_through(recorder: Recorder, function: Any) -> Any:
    """In a recording, a compiled callee is inlined like any other."""
    if type(function) is types.FunctionType and function.__code__ is _EAGER_WRAPPER:
        raise HostWork("AJ209", f"`{kinds.describe(function)}` is marked with `astjit.eager`")
    compiled = None if kinds.is_a(function, Layer) else compiled_of(function)
    if compiled is None:
        return None
    entry = recorder.outside.entry(function)
    if entry is None:
        raise HostWork("AJ207", "a compiled function comes from a place that cannot be guarded")
    guards, label = recorder.guards, entry.slot.label
    if compiled is function:
        slot = guards.load(label, type(compiled).callable, entry.slot)
    else:
        slot = guards.attribute(guards.cell(entry.slot, _WRAPPER.co_freevars.index("function"), label), "cell_contents")
    return dispatch.resolve(recorder, recorder.outside.adopt(compiled.callable(), slot))


@overload
def compile(target: Target, *, full_graph: bool = False, freeze: bool = False, verify: bool = False) -> Target: ...
@overload
def compile(*, full_graph: bool = False, freeze: bool = False, verify: bool = False) -> Callable[[Target], Target]: ...


def compile(target: Any = None, *, full_graph: bool = False, freeze: bool = False, verify: bool = False) -> Any:
    """Compile a function, a method, a Layer or any other callable. A Layer is changed in place and returned.

    `full_graph` raises `GraphBreakError` where a statement would run as Python. `freeze` takes weights for constants
    until `reset`. `verify` compares every compiled run with eager, and raises `MismatchError` at a difference.
    """
    options = Options(full_graph, freeze, verify)
    for name, value in vars(options).items():
        if not isinstance(value, bool):
            raise TypeError(f"`{name}` must be True or False, not {value!r}")
    if target is None:
        return functools.partial(compile, **vars(options))
    if isinstance(target, staticmethod | classmethod):
        return type(target)(compile(target.__func__, **vars(options)))
    if not callable(target):
        raise TypeError(f"astjit.compile takes a function, a method or a Layer, not {type(target).__name__}")
    if not full_graph and (inspect.iscoroutinefunction(target) or inspect.isasyncgenfunction(target)):
        return target
    if isinstance(target, type) and issubclass(target, Layer):
        layer_class: Any = target
        forward = kinds.lookup(target, "forward") if _ignores_layer(target) else layer_class.forward
        layer_class.forward = compile(forward, **vars(options))
        return layer_class
    if isinstance(target, Layer):
        own = vars(target).get("forward")
        vars(target)["forward"] = CompiledForward(
            (target, own.target[1] if isinstance(own, CompiledForward) else own), options
        )
        return target
    if not isinstance(target, types.MethodType) and (already := compiled_of(target)):
        target = already.callable()
    compiled = Compiled(target, options)
    return _wrap(target, compiled) if _is_own_python(target) else compiled


def eager(function: Target) -> Target:
    """Never compile this function or Layer: a statement that calls it runs as Python, and so does all that it calls."""
    if not callable(function):
        raise TypeError(f"astjit.eager takes a function or a Layer, not {type(function).__name__}")
    if isinstance(function, Layer):
        forward = _never_compiled(type(function).forward)
        vars(function)["forward"] = forward if _ignores_layer(type(function)) else types.MethodType(forward, function)
        return function
    return _never_compiled(function)


def reset(target: Any = None) -> None:
    """Forget what was compiled, for one target or for all. This also makes `freeze=True` read the weights again."""
    if target is None:
        chosen = list(_everything)
    elif compiled := compiled_of(target):
        chosen = [compiled]
    else:
        raise TypeError("astjit.reset takes what astjit.compile returned")
    forget_packed_weights()
    for compiled in chosen:
        compiled.reset()


def source(target: Any) -> str:
    """The rewritten source of a function, a method or a Layer's `forward`, as its calls so far have partitioned it."""
    compiled = compiled_of(target)
    function = entry_function(target)
    if function is None:
        raise TypeError(f"astjit.source takes something written in Python, not {type(target).__name__}")
    path = (compiled.root if compiled else CallPath(Options())).child(key_of(function.__code__))
    try:
        return unparse(Partition(path, function).rewritten(function, {}).tree)
    except Unconvertible as reason:
        with contextlib.suppress(Unconvertible):
            return f"# Runs as it was written: {reason}\n{unparse(sources.original_of(function).tree())}"
        raise ValueError(f"`{kinds.describe(function)}` cannot be rewritten: {reason}") from None


def entry_function(target: Any) -> types.FunctionType | None:
    """The Python function that a call of the target reaches first."""
    if compiled := compiled_of(target):
        return entry_function(compiled.callable())
    if isinstance(target, Layer):
        return entry_function(target.forward)
    if isinstance(target, types.MethodType | functools.partial):
        return entry_function(target.func if isinstance(target, functools.partial) else target.__func__)
    function = target if type(target) is types.FunctionType else type(target).__call__
    return function if type(function) is types.FunctionType else None
