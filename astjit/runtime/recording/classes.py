"""Looking up the attributes and special methods of classes, under guards."""

import enum
from typing import Any

from astjit.runtime import kinds
from astjit.runtime.kinds import MISSING
from astjit.runtime.recording.context import GiveUp, HostWork, is_standard
from astjit.runtime.recording.outside import Outside
from astjit.runtime.recording.sharing import is_setting
from astjit.runtime.recording.values import OwnObjects


class Classes:
    def __init__(self, outside: Outside, made: OwnObjects) -> None:
        self._outside = outside
        self._made = made
        self._found: dict[tuple[int, str, type | None], Any] = {}  # by the class's id

    def attribute(self, cls: type, name: str, after: type | None = None) -> Any:
        """What a class, or the part of its bases that `super(after)` sees, holds under a name; or MISSING."""
        key = id(cls), name, after
        if key not in self._found:
            self._found[key] = self._find(cls, name, after)
        elif is_setting(found := self._found[key]):
            self._outside.sharing.read_setting()
            if after is None and not kinds.same(kinds.lookup(cls, name), found):
                raise GiveUp  # another thread has changed it
        return self._found[key]

    def _find(self, cls: type, name: str, after: type | None) -> Any:
        bases, outside = cls.__mro__, self._outside
        if kinds.is_mutable_class(cls):
            outside.test_attribute(outside.root(cls, cls.__name__), "__mro__", "a base of")
        for base in bases[bases.index(after) + 1 :] if after else bases:
            if not kinds.is_mutable_class(base):
                found = vars(base).get(name, MISSING)
            else:
                namespace = outside.root(kinds.class_namespace(base), base.__name__).thing
                found = outside.read_key(namespace, name, f"{base.__name__}.{name}", may_replace=False)
            if found is not MISSING:
                return found
        return MISSING

    def special(self, thing: Any, name: str) -> Any:
        """A special method of an object's class, or MISSING."""
        self.require_known(thing)
        return self.attribute(type(thing), name)

    def overload(self, thing: Any, name: str) -> Any:
        """The special method, if the user wrote one in Python. Even an enum's member or a class may have one."""
        if kinds.is_tensor_or_array(thing) or (kinds.is_constant(thing) and not kinds.is_a(thing, enum.Enum | type)):
            return None
        if kinds.is_constant(thing):
            method = kinds.lookup(type(thing), name)
            if not kinds.is_python(method) or is_standard(method.__code__.co_filename):
                return None
        return method if kinds.is_python(method := self.special(thing, name)) else None

    def require_known(self, thing: Any) -> None:
        """Raise HostWork for an instance that the recording neither adopted nor made, since no guard covers it."""
        cls = type(thing)
        is_builtin = cls.__module__ in ("builtins", "collections", "_collections", "itertools", "functools", "operator")
        if is_builtin or kinds.is_constant(thing) or kinds.is_tensor_or_array(thing) or self._outside.entry(thing):
            return
        if not (thing in self._made or kinds.is_a(thing, (tuple, list, BaseException))):
            raise HostWork("AJ207", f"a `{cls.__name__}` comes from a place that cannot be guarded")

    def clear(self) -> None:
        self._found.clear()
