"""Sorting Python objects into the kinds that the recorder treats alike."""

import collections
import enum
import gc
import marshal
import operator
import types
import typing
from typing import Any

import numpy as np
import paddle

from astjit.bridge import paddle_internals


class _Absent:
    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name


class Address(int):
    """An object's `id`. It differs in each call, so it is no constant, and can only be a key in a region's own dict."""


MISSING = _Absent("MISSING")  # no such attribute, key or cell content
UNBOUND = _Absent("UNBOUND")  # a local variable with no value

CONTAINERS = (list, dict, set, collections.deque)

# Paddle 3.3 has classes of its own for a shape, and for a count that can also be called. In 3.2 these stand unused.
_EMPTY = paddle.Tensor(np.zeros(0))
Shape = type(_EMPTY.shape)
Size: Any = type("Size", (list,), {}) if Shape is list else Shape
TensorSize: Any = type("TensorSize", (int,), {}) if type(_EMPTY.size) is int else type(_EMPTY.size)

_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9
_NUMBERS = frozenset({int, float, TensorSize, *(np.dtype(code).type for code in np.typecodes["AllInteger"] + "efd")})
_BY_VALUE = frozenset({*_NUMBERS, bool, complex, str, bytes, range, np.bool_, np.complex64, np.complex128})
_BY_REPR = (np.finfo, np.iinfo, type(paddle.finfo("float32")), type(paddle.iinfo("int32")), paddle_internals.Place)
_BY_EQUALITY = (np.dtype, paddle_internals.Device, *_BY_REPR, *paddle_internals.DTYPES)
_BY_IDENTITY = (
    *(operator.itemgetter, operator.attrgetter),
    *(type, types.ModuleType, types.CodeType, enum.Enum, np.ufunc, type(np.sum), _Absent),
    *(types.NoneType, types.EllipsisType, types.NotImplementedType, types.GenericAlias, type(typing.Sequence)),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType),
)


def is_a(value: Any, classes: Any) -> bool:
    """`isinstance`, without asking the object for its `__class__`, which may run the user's code."""
    return issubclass(type(value), classes)


def is_tensor(value: Any) -> bool:
    return issubclass(type(value), paddle.Tensor)


def is_array(value: Any) -> bool:
    return type(value) is np.ndarray


def is_tensor_or_array(value: Any) -> bool:
    return issubclass(type(value), paddle.Tensor) or type(value) is np.ndarray


def is_number(value: Any) -> bool:
    """Whether it is a number that may become a value of the graph. A bool never does: there are only two."""
    return type(value) in _NUMBERS


def has_value_semantics(value: Any) -> bool:
    return type(value) in _BY_VALUE or issubclass(type(value), _BY_EQUALITY)


def is_singleton(value: Any) -> bool:
    """Whether it lives as long as the program, so that compiled code may hold it and compare by identity."""
    if type(value) is types.BuiltinFunctionType:
        owner = value.__self__
        return owner is None or is_a(owner, types.ModuleType) or value.__name__ == "__new__" or _is_capsule(owner)
    return issubclass(type(value), _BY_IDENTITY)


def _is_capsule(owner: Any) -> bool:
    return type(owner).__name__ == "PyCapsule" or type(owner).__module__ == "pybind11_builtins"


def is_constant(value: Any) -> bool:
    return has_value_semantics(value) or is_singleton(value)


def same(first: Any, second: Any) -> bool:
    """Equality that tells 1 from 1.0 and 0.0 from -0.0, and finds NaN equal to itself."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, tuple | list):
        return len(first) == len(second) and all(map(same, first, second))
    if isinstance(first, dict):
        return same(list(first.items()), list(second.items()))
    if isinstance(first, slice):
        return same((first.start, first.stop, first.step), (second.start, second.stop, second.step))
    if isinstance(first, (float, complex, np.inexact, range, *_BY_REPR)):
        return repr(first) == repr(second)
    return has_value_semantics(first) and bool(first == second)


def distinct_copy(number: Any) -> Any:
    """An equal number of the same class that is a new object, so that the recorder can follow it by its id.

    CPython shares small ints, except those that `marshal` reads in its long format.
    """
    if type(number) is int and abs(number) < 2**15:
        digits = abs(number).to_bytes(2, "little") if number else b""
        return marshal.loads(b"l" + ((number > 0) - (number < 0)).to_bytes(4, "little", signed=True) + digits)
    if type(number) in (int, float):
        return marshal.loads(marshal.dumps(number))
    return np.array(number)[()] if isinstance(number, np.generic) else number


def lookup(cls: type, name: str) -> Any:
    """What a class holds under a name. No descriptor runs, and nothing is guarded."""
    for base in type.__getattribute__(cls, "__mro__"):
        namespace = type.__getattribute__(base, "__dict__")
        if name in namespace:
            return namespace[name]
    return MISSING


def is_mutable_class(cls: type) -> bool:
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def class_namespace(cls: type) -> dict[str, Any]:
    """The dict behind a class's read-only `__dict__`, which is much quicker to guard. It must never be written."""
    (namespace,) = gc.get_referents(type.__getattribute__(cls, "__dict__"))
    return namespace


def cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def read_stored(descriptor: Any, owner: Any) -> Any:
    """An attribute that C code keeps in the object, or MISSING."""
    try:
        return descriptor.__get__(owner)
    except AttributeError:
        return MISSING


def is_python(value: Any) -> bool:
    return type(value) is types.FunctionType


def is_cython(value: Any) -> bool:
    return type(value).__name__ == "cython_function_or_method"


def describe(value: Any) -> str:
    """A callable's name, or anything else's class, for a message."""
    named = is_a(value, (type, types.FunctionType, types.MethodType, types.BuiltinFunctionType, np.ufunc, type(np.sum)))
    if named or is_cython(value) or is_a(value, types.MethodDescriptorType | types.WrapperDescriptorType):
        return str(getattr(value, "__qualname__", value.__name__)).rpartition("<locals>.")[2]
    return type(value).__name__
