"""What `compile` puts into a Layer, which still copies, pickles, exports and is freed as before."""

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any, cast

from paddle.nn import Layer

from astjit import pickles
from astjit.runtime import kinds
from astjit.runtime.recording.recorder import Options
from astjit.runtime.wrappers import Compiled, is_own_python, keeping_weights, never_compiled, wrap


def compile_layer(layer: Layer, options: Options) -> None:
    """Compile a Layer in place. A `forward` of its own moves to another attribute, to be copied with the rest."""
    namespace = vars(layer)
    own, name = namespace.get("forward"), None
    if type(own) is CompiledForward:
        name = own.own_name
    elif own is not None:
        name = f"_astjit_forward_{len(namespace)}"
        namespace[name] = own
    CompiledForward(layer, options, name).install()


class CompiledForward(Compiled):
    """Stands in a Layer's own `forward` attribute, and passes for a bound method, which `paddle.jit.save` needs.

    It holds the Layer weakly, or the two would be a cycle and keep the weights until the next collection. But like a
    bound method it may outlive every other reference, so it holds the Layer's `__dict__`, and leaves that when the
    Layer dies.
    """

    _entrance: tuple[Any, Any] = (None, None)  # the class's `forward`, and its wrapper if it can have one

    def __init__(self, layer: Layer, options: Options, own_name: str | None) -> None:
        self.own_name = own_name  # of the attribute to call, if not the class's `forward`
        self._namespace, self._class = vars(layer), type(layer)
        self._layer = _reference(layer, functools.partial(self._namespace.pop, "forward"))
        super().__init__(None, options)
        self.__doc__, self.__module__ = type(layer).forward.__doc__, type(layer).__module__

    def install(self) -> None:
        self._namespace.update(forward=self, __reduce_ex__=Reducer(self.layer()))
        _follow_copies(self._class)

    def __setstate__(self, state: tuple[Any, Options]) -> None:
        """Load a pickle of release 0.1."""
        (layer, own), options = state
        if own is not None:
            vars(layer)["_astjit_forward"] = own
        CompiledForward.__init__(self, layer, options, None if own is None else "_astjit_forward")
        self.install()

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles.compiled_forward, (self.layer(), vars(self.options), self.own_name)

    def layer(self) -> Any:
        layer = self._layer()
        if layer is None:  # only this object is left of it
            layer = object.__new__(self._class)
            object.__setattr__(layer, "__dict__", self._namespace)
            self._namespace.pop("__reduce_ex__", None)
            self._layer = lambda: layer
        return layer

    def callable(self) -> Any:
        if self.own_name:
            return self._namespace[self.own_name]
        layer = self.layer()
        forward = kinds.lookup(type(layer), "forward")
        return forward.__get__(layer, type(layer)) if hasattr(type(forward), "__get__") else forward

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return types.MethodType if type(self.callable()) is types.MethodType else CompiledForward

    @property
    def __func__(self) -> Any:
        """A wrapper of the class's function. Given that itself, `to_static` would delete this attribute."""
        return never_compiled(self.callable().__func__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        layer = self._layer()
        forward, wrapper = self._entrance
        if layer is None or forward is not type(layer).forward:
            layer = self.layer()
            forward = type(layer).forward
            is_plain = not self.own_name and is_own_python(kinds.lookup(type(layer), "forward"))
            wrapper = wrap(forward, cast(Compiled, weakref.proxy(self))) if is_plain else None
            self._entrance = forward, wrapper
        return wrapper(layer, *args, **kwargs) if wrapper else super().__call__(*args, **kwargs)


def _reference(layer: Layer, on_death: Callable[..., Any]) -> Callable[[], Any]:
    """A reference to the Layer, which is weak unless there is more to it than its `__dict__`."""
    cls = type(layer)
    if hasattr(cls, "__del__") or cls.__basicsize__ != Layer.__basicsize__:
        return lambda: layer
    return weakref.ref(layer, on_death)


def _follow_copies(cls: type) -> None:
    """Wrap a class's own `__copy__`, which may hand the original's `forward` on, so that it compiles the copy."""
    copy_layer = getattr(cls, "__copy__", None)
    if copy_layer is None or hasattr(copy_layer, "follows_copies"):
        return

    @functools.wraps(copy_layer)
    def __copy__(layer: Any) -> Any:
        twin = copy_layer(layer)
        forward = vars(layer).get("forward")
        if twin is not layer and type(forward) is CompiledForward and vars(twin).get("forward") is forward:
            compile_layer(twin, forward.options)
        return twin

    vars(__copy__)["follows_copies"] = True
    cls.__copy__ = __copy__  # type: ignore[attr-defined]


class Reducer:
    """Stands in the Layer's own `__reduce_ex__`. `copy.copy` would otherwise give the copy the original's `forward`."""

    def __init__(self, layer: Any) -> None:
        self._layer = weakref.ref(layer)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles.layer_reducer, (self._layer(),)

    def __call__(self, protocol: int) -> Any:
        layer: Any = self._layer()
        reduced = kinds.lookup(type(layer), "__reduce_ex__")(layer, max(protocol, 2))
        if isinstance(reduced, str) or len(reduced) < 3 or not isinstance(reduced[2], dict):
            return reduced
        make, args, state, *items = reduced
        state = {name: value for name, value in state.items() if name != "__reduce_ex__"}
        if type(state.get("forward")) is not CompiledForward:
            return make, args, state, *items
        forward = state.pop("forward")
        if forward.options.freeze:
            make, args = keeping_weights(layer, make, args)
        return pickles.compiled_layer, (vars(forward.options), forward.own_name, make, *args), state, *items
