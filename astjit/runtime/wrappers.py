"""What `compile` gives for a function or another callable, made to pass for the original."""

from __future__ import annotations

import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import paddle
from paddle.nn import Layer

from astjit import pickles
from astjit.bridge.paddle_api import operation_of
from astjit.bridge.paddle_serving import runs_program
from astjit.front import is_set
from astjit.runtime import kinds
from astjit.runtime.declared import Declaration
from astjit.runtime.functions import CallPath
from astjit.runtime.recording.context import key_of
from astjit.runtime.recording.recorder import Options

_IDENTITY = "__name__ __qualname__ __self__ __func__ __code__ __defaults__ __kwdefaults__ __annotations__".split()
_A_TENSOR = paddle.Tensor()  # inference needs only the class

everything: weakref.WeakSet[Compiled] = weakref.WeakSet()


class Compiled:
    """A callable and all that was learned from its calls. It copies and pickles without the latter."""

    _dismantle: Callable[[], Any] | None = None
    _declaration: Declaration | None = None

    def __init__(self, target: Any, options: Options) -> None:
        self.target, self.options = target, options
        self.reset()
        everything.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        reduced = pickles.compiled_callable, (self.target, vars(self.options))
        owner = self.target.__self__ if type(self.target) is types.MethodType else None
        return keeping_weights(owner, *reduced) if self.options.freeze and isinstance(owner, Layer) else reduced

    def __setstate__(self, state: tuple[Any, Options]) -> None:
        """Load a pickle of release 0.1."""
        Compiled.__init__(self, *state)

    def reset(self) -> None:
        verify = self.options.verify or is_set("ASTJIT_VERIFY")
        self.root = CallPath(replace(self.options, verify=verify))
        if self._dismantle:
            self._dismantle()
        self._dismantle = weakref.finalize(self, self.root.dismantle)
        self.is_disabled = is_set("ASTJIT_DISABLE")

    def callable(self) -> Any:
        return self.target

    @property
    def __wrapped__(self) -> Any:
        return self.callable()

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.callable())

    def __getattr__(self, name: str) -> Any:
        if "options" not in vars(self) or (name.startswith("__") and name not in _IDENTITY):
            raise AttributeError(name)
        return getattr(self.callable(), name)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        binds = instance is not None and hasattr(type(self.target), "__get__")
        return types.MethodType(self, instance) if binds and type(self.target) is not types.MethodType else self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        target = self.callable()
        if self.is_disabled:
            return target(*args, **kwargs)
        if isinstance(self.options.dynamic, dict):
            self._declaration = self._declaration or Declaration(self.options.dynamic, target)
            return self._declaration.call(self.root.callee(target), args, kwargs)
        return self.root.callee(target)(*args, **kwargs)


def keeping_weights(layer: Layer, make: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """Extend a call in a pickle, so that `freeze` still knows this Layer's weights once it is loaded."""
    weights = [tensor for tensor in (*layer.parameters(), *layer.buffers()) if tensor.persistable]
    return pickles.with_weights, (weights, make, *args)


@contextmanager
def narrow_ones_disabled() -> Iterator[None]:
    """Meanwhile all that has a narrow precision runs as eager, for a result to compare another with."""
    narrow = [each for each in list(everything) if each.options.precision != "float32" and not each.is_disabled]
    try:
        for each in narrow:
            each.is_disabled = True
        yield
    finally:
        for each in narrow:
            each.is_disabled = False


def wrap(function: types.FunctionType, compiled: Compiled) -> Any:
    """The compiled function: a real one, so that it binds and pickles by name. Every call pays for what it does."""
    root: Any = None
    partition: Any = None
    twin: Any = None
    defaults: Any = None
    dynamic = compiled.options.dynamic
    declaration = Declaration(dynamic, function) if isinstance(dynamic, dict) else None

    def compiled_function(*args: Any, **kwargs: Any) -> Any:
        nonlocal root, partition, twin, defaults
        if compiled.is_disabled:
            return function(*args, **kwargs)
        if root is not compiled.root or function.__code__ is not partition.original:
            partition, twin = compiled.root.child(key_of(function.__code__)).partition(function), None
            root = compiled.root
        if not next(partition.path.countdown, False):
            partition.path.try_again()
        chosen = twin
        is_current = chosen is not None and not partition.is_stale and chosen.__code__ is partition.code
        is_current = is_current and function.__defaults__ is defaults
        if not is_current or function.__kwdefaults__ is not chosen.__kwdefaults__:
            chosen = twin = partition.instantiate(function, _arguments(function, args, kwargs))
            defaults = chosen.__defaults__
        return declaration.call(chosen, args, kwargs) if declaration else chosen(*args, **kwargs)

    return _like(function, compiled_function)


def _like(function: Any, wrapper: Any) -> Any:
    functools.update_wrapper(wrapper, function)
    if type(function) is types.FunctionType:  # `getfullargspec` does not follow `__wrapped__`
        wrapper.__signature__ = inspect.signature(function)
    return wrapper


class FunctionFacade:
    """Stands before `wrap`'s function where no real one will do.

    `inspect` knows a generator function only by its code, and `pickle` a function only by its name, which after
    `fast = compile(f)` is another's.
    """

    __slots__ = ("__call__", "__dict__", "__weakref__")  # a call goes straight to what the first holds
    __call__: Any

    def __init__(self, wrapper: Any) -> None:
        self.__call__ = wrapper
        functools.update_wrapper(self, wrapper.__wrapped__)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return types.FunctionType

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__call__.__wrapped__, name)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return repr(self.__call__)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self.__qualname__ if is_importable(self) else compiled_in(self.__call__).__reduce__()

    def __copy__(self, memo: object = None) -> FunctionFacade:
        return self

    __deepcopy__ = __copy__


def is_importable(function: Any) -> bool:
    """Whether the function is what its module holds under its name."""
    found = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return (found.__func__ if isinstance(found, staticmethod) else found) is function


def _arguments(function: types.FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments for inference: only Layers and that a tensor is one, since the next call may bring others."""
    code = function.__code__
    given = dict(zip(code.co_varnames[: code.co_argcount], args)) | kwargs
    layers = {name: value for name, value in given.items() if kinds.is_a(value, Layer)}
    return layers | {name: _A_TENSOR for name, value in given.items() if kinds.is_tensor(value)}


def never_compiled(function: Any) -> Any:
    def eager_function(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return _like(function, eager_function)


def _inner_code(function: Any) -> types.CodeType:
    return next(constant for constant in function.__code__.co_consts if isinstance(constant, types.CodeType))


WRAPPER, EAGER_WRAPPER = _inner_code(wrap), _inner_code(never_compiled)


def has_code(thing: Any, *codes: types.CodeType) -> bool:
    return type(thing) is types.FunctionType and thing.__code__ in codes


def is_own_python(target: Any) -> bool:
    if type(target) is not types.FunctionType:
        return False
    return not (operation_of(target) or runs_program(target) or has_code(target, WRAPPER, EAGER_WRAPPER))


def compiled_in(wrapper: types.FunctionType) -> Any:
    return (wrapper.__closure__ or ())[WRAPPER.co_freevars.index("compiled")].cell_contents
