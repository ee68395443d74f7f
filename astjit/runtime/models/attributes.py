"""Reading, writing and deleting attributes, by Python's own rules of lookup."""

import collections
import enum
import functools
import threading
import types
from typing import Any

from astjit.runtime import kinds
from astjit.runtime.kinds import MISSING, is_python
from astjit.runtime.models import tensors
from astjit.runtime.models.dispatch import Action, call, given, later, model, plain
from astjit.runtime.recording.context import HostWork
from astjit.runtime.recording.recorder import Recorder

# The C classes whose attribute lookup is `object`'s.
_ORDINARY = frozenset(
    {object, str, int, float, dict, list, tuple, set, frozenset, collections.defaultdict, collections.deque, property}
    | {slice, BaseException, threading.local, functools.partial}
    | {types.SimpleNamespace, types.ModuleType, types.CellType}
)
_BINDS_PURELY = (
    *(types.FunctionType, staticmethod, classmethod),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
)
_VALUES: type = type({}.values())
_STORED = (types.MemberDescriptorType, types.GetSetDescriptorType)  # as for `__slots__`, or a function's name


@model(getattr)
def get(recorder: Recorder, _: Any, owner: Any, name: str, default: Any = MISSING, /) -> Action:
    if type(name) is not str:
        raise HostWork("AJ203", "an attribute's name is no plain string")
    if default is not MISSING:
        return later(_get_or, owner, name, default)
    if kinds.is_tensor_or_array(owner):
        return tensors.attribute(recorder, owner, name)
    if kinds.is_a(owner, type):
        return _of_class(recorder, owner, name)
    if type(owner) is super:
        return _of_super(recorder, owner, name)
    if _is_settled(recorder, owner, name):
        return None
    if is_python(custom := kinds.lookup(type(owner), "__getattribute__")):
        action = later(call, recorder.classes.special(owner, "__getattribute__"), owner, name)
    elif custom.__objclass__ in _ORDINARY and custom.__name__ == "__getattribute__":
        action, may_raise = _find(recorder, owner, name)
        if not may_raise:
            return action
    else:
        raise HostWork("AJ203", f"the attributes of a `{type(owner).__name__}` cannot be guarded")
    fallback = recorder.classes.special(owner, "__getattr__")
    if kinds.is_a(owner, types.ModuleType) and action is None:
        hook = recorder.outside.read_key(namespace_of(recorder, owner), "__getattr__")
        return None if hook is MISSING else later(call, hook, name)
    if fallback is MISSING:
        return action
    return later(call, fallback, owner, name) if action is None else later(_or_else, action, fallback, owner, name)


def _is_settled(recorder: Recorder, owner: Any, name: str) -> bool:
    """Whether the guards on an object already decide its attribute."""
    if kinds.is_a(owner, enum.Enum):
        is_field = name in ("name", "value")
        plain(recorder, [owner._value_] if is_field else [])
        return is_field
    if kinds.is_constant(owner) and not kinds.is_a(owner, types.ModuleType):
        plain(recorder, [] if callable(kinds.lookup(type(owner), name)) else [owner])
        return True
    if type(owner) in (types.MethodType, types.BuiltinMethodType):
        return name in ("__func__", "__self__", "__name__", "__doc__", "__qualname__")
    if name == "mapping" and kinds.is_a(owner, _VALUES):
        raise HostWork("AJ203", "`mapping` leads from a dict's values to its keys, which may not be guarded")
    is_builtin = type(owner).__module__ in ("builtins", "itertools") and not kinds.is_a(owner, types.ModuleType)
    return is_builtin and not recorder.outside.entry(owner)


@model(object.__getattribute__)
def get_generically(recorder: Recorder, _: Any, owner: Any, name: str, /) -> Action:
    return _find(recorder, owner, name)[0]


def _find(recorder: Recorder, owner: Any, name: str) -> tuple[Action, bool]:
    """`object.__getattribute__`: the action, or None if there is no such attribute, and whether it may yet fail."""
    has_namespace = type(owner).__dictoffset__ or kinds.is_a(owner, threading.local)
    if name == "__dict__" and has_namespace:
        return given(namespace_of(recorder, owner)), False
    found = recorder.classes.special(owner, name)
    may_be_own = has_namespace and not hasattr(type(found), "__set__")
    if may_be_own and (own := own_attribute(recorder, owner, name)) is not MISSING:
        return given(own), False
    if found is MISSING:
        return None, True
    return _bind(recorder, found, owner, type(owner), name), not isinstance(found, _BINDS_PURELY)


def own_attribute(recorder: Recorder, owner: Any, name: str, table: Any = None) -> Any:
    """What the object's `__dict__`, or another table of its attributes, holds under the name; or MISSING."""
    table = namespace_of(recorder, owner) if table is None else table
    entry = recorder.outside.entry(owner)
    return recorder.outside.read_key(table, name, f"{entry.slot.label}.{name}" if entry else None)


def namespace_of(recorder: Recorder, owner: Any) -> dict[str, Any]:
    base: Any = threading.local if kinds.is_a(owner, threading.local) else object
    namespace, outside = base.__getattribute__(owner, "__dict__"), recorder.outside
    if kinds.is_a(owner, types.ModuleType | enum.Enum):
        label = outside.root(owner, namespace.get("__name__") or type(owner).__name__).slot.label
        outside.root(namespace, f"vars({label})")
    elif (entry := outside.entry(owner)) and entry.namespace is not namespace:
        entry.namespace = namespace
        read = base.__getattribute__ if is_python(kinds.lookup(type(owner), "__getattribute__")) else getattr
        slot = recorder.guards.load(f"vars({entry.slot.label})", read, entry.slot, "__dict__")
        outside.adopt_namespace(namespace, slot)
    return namespace


def _bind(recorder: Recorder, found: Any, owner: Any, cls: type, name: str) -> Action:
    """What a class's attribute gives when it is read from an instance, or from the class if `owner` is None."""
    kind = type(found)
    if not hasattr(kind, "__get__"):
        return given(found)
    if kind in _BINDS_PURELY or kind.__name__ in ("_tuplegetter", "instancemethod"):
        return later(found.__get__, owner, cls)
    if owner is None and not is_python(kind.__get__):
        return given(found)
    if kind is property:
        return later(call, found.fget, owner) if found.fget else later(found.__get__, owner, cls)
    if kind is functools.cached_property and owner is not None:
        return later(_cache, found, owner, name)
    if kind in _STORED:
        stored = recorder.outside.read_stored(owner, found, name)
        return later(found.__get__, owner) if stored is MISSING else given(stored)
    if is_python(kind.__get__):
        return later(call, recorder.classes.special(found, "__get__"), found, owner, cls)
    raise HostWork("AJ203", f"`{cls.__name__}.{name}` is a descriptor that is not modelled")


def _of_super(recorder: Recorder, view: Any, name: str) -> Action:
    cls = view.__self_class__
    found = recorder.classes.attribute(cls, name, view.__thisclass__)
    instance = None if view.__self__ is cls else view.__self__
    return None if found is MISSING else _bind(recorder, found, instance, cls, name)


def _of_class(recorder: Recorder, cls: type, name: str) -> Action:
    if name in ("__name__", "__qualname__", "__module__", "__mro__", "__class__", "__doc__", "__bases__"):
        return None
    if issubclass(cls, enum.Enum) and name in cls.__members__:
        return None
    if name != "__dict__" and (found := recorder.classes.attribute(cls, name)) is not MISSING:
        return _bind(recorder, found, None, cls, name)
    if name != "__dict__" and (found := recorder.classes.attribute(type(cls), name)) is not MISSING:
        return _bind(recorder, found, cls, type(cls), name)
    if name == "__dict__" or hasattr(type(cls), "__getattr__"):
        raise HostWork("AJ203", f"`{cls.__name__}.{name}` cannot be guarded")
    return None


def _get_or(owner: Any, name: str, default: Any) -> Any:
    try:
        return call(getattr, owner, name)
    except AttributeError:
        return default


def _or_else(action: Any, fallback: Any, owner: Any, name: str) -> Any:
    try:
        return action()
    except AttributeError:
        pass
    return call(fallback, owner, name)


def _cache(descriptor: Any, owner: Any, name: str) -> Any:
    value = call(call(getattr, descriptor, "func"), owner)
    call(dict.__setitem__, call(getattr, owner, "__dict__"), name, value)
    return value


@model(hasattr)
def has(recorder: Recorder, _: Any, owner: Any, name: str, /) -> Action:
    absent = object()
    return lambda: _get_or(owner, name, absent) is not absent


@model(vars)
def variables(recorder: Recorder, _: Any, owner: Any = MISSING, /) -> Action:
    if owner is MISSING or not type(owner).__dictoffset__:
        raise HostWork("AJ102", "`vars` reads a frame")
    return later(call, getattr, owner, "__dict__")


@model(setattr, delattr)
def change(recorder: Recorder, function: Any, owner: Any, name: str, /, *value: Any) -> Action:
    if kinds.is_tensor_or_array(owner):
        return tensors.set_attribute(recorder, owner, name, *value)
    if kinds.is_a(owner, type):
        if is_python(type(owner).__setattr__):
            raise HostWork("AJ208", f"the metaclass of `{owner.__name__}` sees its attributes change")
        recorder.classes.clear()
        namespace = recorder.outside.root(kinds.class_namespace(owner), owner.__name__).thing
        return write(recorder, namespace, name, function, (owner, name, *value))
    method = recorder.classes.special(owner, label := f"__{function.__name__}__")
    if is_python(method) or getattr(method, "__name__", None) != label:  # as in `__setattr__ = dict.__setitem__`
        return later(call, method, owner, name, *value)
    if method.__objclass__ not in _ORDINARY or kinds.is_a(owner, threading.local):
        raise HostWork("AJ208", f"the attributes of a `{type(owner).__name__}` cannot be changed later")
    return change_generically(recorder, function, owner, name, *value)


@model(object.__setattr__, object.__delattr__)
def change_generically(recorder: Recorder, function: Any, owner: Any, name: str, /, *value: Any) -> Action:
    found = recorder.classes.special(owner, name)
    if type(found) is property:
        accessor = found.fset if value else found.fdel
        return later(call, accessor, owner, *value) if accessor else None
    if (method := getattr(type(found), "__set__" if value else "__delete__", None)) is not None:
        if is_python(method):
            return later(call, recorder.classes.special(found, method.__name__), found, owner, *value)
        if type(found) not in _STORED or name in ("__class__", "__dict__", "__code__", "__defaults__"):
            raise HostWork("AJ208", f"a change of `{name}` cannot be made later")
        return write(recorder, owner, name, method, (found, owner, *value))
    if not type(owner).__dictoffset__:
        return None
    namespace = namespace_of(recorder, owner)
    if value:
        return later(call, dict.__setitem__, namespace, name, *value)
    is_there = recorder.outside.read_key(namespace, name) is not MISSING
    return later(call, dict.__delitem__, namespace, name) if is_there else None


def write(recorder: Recorder, target: Any, key: Any, function: Any, args: tuple[Any, ...]) -> Action:
    """An action that changes `target`, at one key or (MISSING) as a whole, and defers the change if it is outside."""
    recorder.classes.require_known(target)
    if not recorder.outside.will_write(target, key):
        recorder.changes.note(target)
        return later(function, *args)

    def action() -> Any:
        result = function(*args)
        recorder.changes.defer(function, *args)
        return result

    return action
