"""Finding the callable that an operation's name stands for, and the operation that a callable is.

A library may have put a function of its own under any such name, even before astjit was imported. So an operation is
only a callable that is Paddle's or NumPy's and has the operation's name, wherever that callable is kept.
"""

import functools
import os
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np
import paddle
from numpy import _core

from astjit.ops import CALLS
from astjit.ops.registry import OpDef

T = TypeVar("T")

_NAMESPACES = {
    "paddle": paddle,
    "F": paddle.nn.functional,
    "tensor": sys.modules["paddle.tensor"],  # Paddle's own layers call these, some of which `paddle` wraps again
    "Tensor": paddle.Tensor,
    "_C_ops": paddle._C_ops,
    "_legacy_C_ops": paddle._legacy_C_ops,
    "numpy": np,
    "ndarray": np.ndarray,
}

_PREFIXES = {"paddle": "paddle", "paddle.nn.functional": "F", "paddle._C_ops": "_C_ops"}

# These methods share a name with a NumPy function, but work in place or take their arguments in another order.
_UNLIKE_THEIR_FUNCTIONS = frozenset({"ndarray.sort", "ndarray.partition", "ndarray.resize", "ndarray.compress"})

PADDLE_FOLDER = os.path.dirname(paddle.__file__) + os.sep
_FOLDERS = (PADDLE_FOLDER, os.path.dirname(np.__file__) + os.sep)
_IN_C = (
    *(types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(types.ClassMethodDescriptorType, np.ufunc, type(_core.dot)),
)
_CACHED = type(functools.cache(int))
_HARMLESS_CLASSES = frozenset({"paddle", "numpy", "typing", "typing_extensions", "types", "collections"})

# Where the functions of each namespace are defined, and the decorators that they are defined with.
_KERNELS = ("paddle.base.libpaddle.", "paddle.base.dygraph.")
_ON_TENSORS = (*_KERNELS, "paddle.tensor.")
_HOMES = {
    "paddle": (*_ON_TENSORS, "paddle.audio.functional.", "paddle.nn.functional.distance"),
    "F": (*_KERNELS, "paddle.nn.functional."),
    **dict.fromkeys(["tensor", "Tensor", "paddle.linalg", "tensor.linalg"], _ON_TENSORS),
    **dict.fromkeys(["numpy", "numpy.linalg", "ndarray"], ("numpy",)),
    "F.conv": ("paddle.nn.functional.conv",),
    "_C_ops": ("paddle.base.libpaddle.pir.ops", "paddle.base.libpaddle.eager.ops"),
    "_legacy_C_ops": ("paddle.base.libpaddle.eager.ops.legacy",),
}
# Where the functions live that hand their arguments to kernels.
API_MODULES = (
    *("paddle.tensor.", "paddle.nn.functional.", "paddle.fft", "paddle.signal", "paddle.vision.ops", "paddle.compat"),
    *("paddle.geometric.", "paddle.sparse.", "paddle.audio.functional.", "paddle.incubate.nn.functional."),
    *("paddle.incubate.operators.", "paddle.incubate.tensor.", "paddle.base.libpaddle.pir.ops"),
    *("paddle.base.libpaddle.eager.ops", "paddle.base.dygraph.generated_tensor", "paddle.base.dygraph.math_op_patch"),
)
_WATCHER = "astjit.bridge.paddle_watch"  # its wrappers change nothing
_DECORATORS = (_WATCHER, "paddle.base.wrapped_decorator", "paddle.utils.decorator_utils", "paddle.utils.deprecated")
_DEFINED_AS = {
    **{"greater": "gt", "as_tensor": "tensor", "mod": "remainder", "mod_": "remainder_"},
    **{"abs": "absolute", "bitwise_not": "invert", "true_divide": "divide", "__pos__": "positive"},
    **{"__and__": "bitwise_and", "__or__": "bitwise_or", "__xor__": "bitwise_xor", "__invert__": "bitwise_not"},
}


def callable_named(name: str) -> Any:
    """What an operation's name stands for at present, or None if that is no callable in the installed versions."""
    namespace, *path = name.split(".")
    found = _NAMESPACES.get(namespace)
    for attribute in path:
        found = getattr(found, attribute, None)
    return found if callable(found) else None


def operation_name(module: str, name: str) -> str:
    """The name of the operation or the kernel that a module's attribute is. For anything else it is empty."""
    path = f"{_PREFIXES.get(module)}.{name}"
    return path if path in CALLS or (module == "paddle._C_ops" and not name.startswith("_")) else ""


def layers_of(function: Any) -> list[Any]:
    """A function and those that its decorators wrap, outermost first."""
    layers = [function]
    while type(layers[-1]) is types.FunctionType and (inner := vars(layers[-1]).get("__wrapped__")) is not None:
        if any(inner is layer for layer in layers):
            break
        layers.append(inner)
    return layers


def is_replacement(thing: Any) -> bool:
    """Whether it runs code that came with neither Paddle, NumPy nor Python, whatever `functools.wraps` says of it."""
    if type(thing) is property:
        return is_replacement(thing.fget) or is_replacement(thing.fset)
    return any(map(_is_foreign, layers_of(thing)))


def _is_foreign(thing: Any) -> bool:
    kind = type(thing)
    if kind is types.FunctionType:
        package = str(thing.__globals__.get("__name__")).partition(".")[0]
        is_standard = (package in sys.stdlib_module_names and package != "unittest") or package == "typing_extensions"
        is_watcher = thing.__globals__.get("__name__") == _WATCHER
        return not (is_standard or is_watcher or thing.__code__.co_filename.startswith(_FOLDERS))
    if kind is _CACHED:
        return _is_foreign(thing.__wrapped__)
    if issubclass(kind, (type, *_IN_C)) or kind.__module__.partition(".")[0] in _HARMLESS_CLASSES:
        return False
    return callable(thing) or (hasattr(kind, "__get__") and kind.__module__ != "builtins")


def home_of(function: Any) -> str:
    """The module that defines one of Paddle's or NumPy's own callables. For anything else it is empty."""
    *decorators, inner = layers_of(function)
    if is_replacement(function) or not all(each.__globals__["__name__"] in _DECORATORS for each in decorators):
        return ""
    if type(inner) is types.FunctionType:
        return str(inner.__globals__.get("__name__"))
    if type(inner) is types.MethodDescriptorType:
        return {paddle.Tensor: "paddle.tensor.methods", np.ndarray: "numpy"}.get(inner.__objclass__, "")
    return str(getattr(inner, "__module__", "numpy")) if type(inner) in _IN_C else ""


def is_original(function: Any, name: str) -> bool:
    """Whether it is the callable that Paddle or NumPy put under this name."""
    namespace, _, last = name.rpartition(".")
    if not home_of(function).startswith(_HOMES.get(namespace, namespace)):
        return False
    if (namespace == "ndarray") != (getattr(function, "__objclass__", None) is np.ndarray):
        return False
    spellings = (last, f"_{last}", f"_{last}_", _DEFINED_AS.get(last), last[1:-1] if last.startswith("__") else None)
    return function.__name__ in spellings


def original(name: str) -> Any:
    """Paddle's own callable of a name. If that was replaced, the module that defines it still has it."""
    if (current := callable_named(name)) is None or is_original(current, name):
        return current
    namespace, _, last = name.rpartition(".")
    homes = [module for path, module in list(sys.modules.items()) if path.startswith(_HOMES.get(namespace, namespace))]
    candidates = (layer for held in (current, *(vars(home).get(last) for home in homes)) for layer in layers_of(held))
    return next((candidate for candidate in candidates if is_original(candidate, name)), current)


class Originals:
    """Stands for a namespace in astjit's own code, which must not call what a library has put there."""

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace

    def __getattr__(self, name: str) -> Any:
        found = getattr(_NAMESPACES[self._namespace], name)
        if callable(found) and not is_replacement(found := original(f"{self._namespace}.{name}")):
            setattr(self, name, found)
        return found


own_paddle, own_functional, own_methods = map(Originals, ("paddle", "F", "Tensor"))


class Index(Generic[T]):
    """Finds what was filed under a name by the callable that the name stands for."""

    def __init__(self, named: Iterable[tuple[str, T]]) -> None:
        self._by_identity: dict[int, tuple[Any, list[T]]] = {}  # holds each callable, so that its id stays its own
        self._replaced: list[tuple[str, T]] = []
        for name, item in named:
            if (function := callable_named(name)) is None:
                continue
            if is_original(function, name):
                self._by_identity.setdefault(id(function), (function, []))[1].append(item)
            else:
                self._replaced.append((name, item))

    def find(self, function: Any) -> list[T]:
        if entry := self._by_identity.get(id(function)):
            return entry[1]
        if not self._replaced or not home_of(function):
            return []
        return [item for name, item in self._replaced if is_original(function, name)]


def operation_of(function: Any) -> OpDef | None:
    """The operation that a function or an unbound method is, under whichever alias it was reached."""
    found = _operations().find(function)
    return found[0] if found else None


@functools.cache
def _operations() -> Index[OpDef]:
    return Index((*CALLS.items(), *_methods_served_by_functions()))


def _methods_served_by_functions() -> Iterator[tuple[str, OpDef]]:
    owners = {"paddle": "Tensor", "numpy": "ndarray"}
    for op in CALLS.values():
        namespace, _, attribute = op.name.partition(".")
        if namespace in owners and (method := f"{owners[namespace]}.{attribute}") not in _UNLIKE_THEIR_FUNCTIONS:
            yield method, op
        if namespace == "paddle":
            yield f"tensor.{attribute}", op
