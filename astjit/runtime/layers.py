"""What `compile` puts into a Layer, which still copies, pickles, exports and is freed as before."""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any, cast

from paddle.nn import Layer

from astjit import pickles
from astjit.runtime import kinds
from astjit.runtime.recording.recorder import Options
from astjit.runtime.wrappers import Compiled, is_own_python, wrap

_OWN_FORWARD = "_astjit_own_forward"  # what stood in the Layer's own `forward` attribute before, if anything


class CompiledForward(Compiled):
    """Stands in a Layer's own `forward` attribute, and passes for a bound method, which `paddle.jit.save` needs.

    It holds the Layer weakly, or the two would be a cycle and keep the weights until the next collection. But like a
    bound method it may outlive every other reference, so it holds the Layer's `__dict__`, and leaves that when the
    Layer dies.
    """

    _entrance: tuple[Any, Any] = (None, None)  # the class's `forward`, and its wrapper if it can have one

    def __init__(self, layer: Layer, options: Options) -> None:
        self._namespace, self._class = vars(layer), type(layer)
        self._layer = _reference(layer, functools.partial(self._namespace.pop, "forward"))
        super().__init__(None, options)
        own = self._namespace.get("forward")
        if own is not None and type(own) is not CompiledForward:
            self._namespace[_OWN_FORWARD] = own
        self._namespace.update(forward=self, __reduce_ex__=_Reducer(layer))

    def __setstate__(self, state: tuple[Any, Options]) -> None:
        """For the pickles of release 0.1."""
        (layer, own), options = state
        if own is not None:
            vars(layer)["forward"] = own
        CompiledForward.__init__(self, layer, options)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles.compiled_forward, (self.layer(), vars(self.options))

    def layer(self) -> Any:
        layer = self._layer()
        if layer is None:  # only this object is left of it
            layer = object.__new__(self._class)
            object.__setattr__(layer, "__dict__", self._namespace)
            self._namespace.pop("__reduce_ex__", None)
            self._layer = lambda: layer
        return layer

    def callable(self) -> Any:
        if (own := self._namespace.get(_OWN_FORWARD)) is not None:
            return own
        layer = self.layer()
        forward = kinds.lookup(type(layer), "forward")
        return forward.__get__(layer, type(layer)) if hasattr(type(forward), "__get__") else forward

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return types.MethodType if type(self.callable()) is types.MethodType else CompiledForward

    @property
    def __func__(self) -> Any:
        """Not the class's own function, or `to_static` would take this attribute for one that it may delete."""
        function = self.callable().__func__
        return wrap(function, self) if is_own_python(function) else function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        layer = self._layer()
        forward, wrapper = self._entrance
        if layer is None or forward is not type(layer).forward:
            layer = self.layer()
            forward = type(layer).forward
            is_plain = _OWN_FORWARD not in self._namespace and is_own_python(kinds.lookup(type(layer), "forward"))
            wrapper = wrap(forward, cast(Compiled, weakref.proxy(self))) if is_plain else None
            self._entrance = forward, wrapper
        return wrapper(layer, *args, **kwargs) if wrapper else super().__call__(*args, **kwargs)


def _reference(layer: Layer, on_death: Callable[..., Any]) -> Callable[[], Any]:
    """Weak, unless there is more to the Layer than its `__dict__`."""
    cls = type(layer)
    if hasattr(cls, "__del__") or cls.__basicsize__ != Layer.__basicsize__:
        return lambda: layer
    return weakref.ref(layer, on_death)


class _Reducer:
    """Stands in the Layer's own `__reduce_ex__`. `copy.copy` would otherwise give the copy the original's `forward`."""

    def __init__(self, layer: Any) -> None:
        self._layer = weakref.ref(layer)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._layer(), "__reduce_ex__")

    def __call__(self, protocol: int) -> Any:
        layer: Any = self._layer()
        reduced = kinds.lookup(type(layer), "__reduce_ex__")(layer, max(protocol, 2))
        if isinstance(reduced, str) or len(reduced) < 3 or not isinstance(reduced[2], dict):
            return reduced
        make, args, state, *items = reduced
        state = {name: value for name, value in state.items() if name != "__reduce_ex__"}
        if type(state.get("forward")) is not CompiledForward:
            return make, args, state, *items
        return pickles.compiled_layer, (vars(state.pop("forward").options), make, *args), state, *items
