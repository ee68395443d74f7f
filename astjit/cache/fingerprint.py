"""A hash of plain data that is the same in every process, for a graph of any depth."""

import dataclasses
import enum
import hashlib
import marshal
from contextlib import suppress
from functools import cache
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from astjit.diagnostics.diagnostic import Location
from astjit.ir.dtypes import DType

_ATOMS = frozenset({type(None), type(...), bool, int, float, complex, str, bytes})
_VALUE_CLASSES = frozenset({bool, int, float, complex, list, tuple, object})
_WITHOUT_SHARING = 2  # marshal's last format that does not tell which equal objects are one


class NotPlainError(TypeError):
    """An object is of a class that the cache cannot tell from others of its kind, or cannot make again."""


class Fingerprint:
    """Walks the data once, and parts it into three.

    `form` is the hash of all but the following. `examples` are the fields of that name, which hold what a varying size
    or number was when recorded. `outsiders` are the objects that stay this process's own: Paddle's constants, and
    source locations, of which only the pattern counts.
    """

    def __init__(self, data: Any) -> None:
        self.examples: list[Any] = []
        self.outsiders: list[Any] = []
        self.places: dict[int, int] = {}  # among the outsiders, by id
        self._held: list[Any] = []  # all that have a place, so that no other object comes to have their ids
        self._tokens: list[Any] = []
        self._numbers: dict[Any, int] = {}
        self._equals: dict[Any, int] = {}
        self._pending: list[Any] = []
        self._visit(data)
        for thing in self._pending:  # which grows meanwhile
            self._visit_fields(thing)
        self.form = hashlib.sha256(marshal.dumps(self._tokens, _WITHOUT_SHARING)).hexdigest()

    def _visit(self, thing: Any) -> None:
        kind: type = type(thing)
        if kind in _ATOMS:
            self._tokens.append(thing)
        elif _has_identity(kind):
            number = self._numbers.setdefault(thing, len(self._pending))
            if number == len(self._pending):
                self._pending.append(thing)
            self._tokens.append((number,))
        elif isinstance(thing, tuple | list):
            self._visit_items(kind, thing)
        elif kind is dict:
            self._visit_items(kind, [*thing, *thing.values()])
        elif kind is Location:
            self._set_aside(thing, (thing, thing.layer))
        elif _fields_of(kind) is not None:
            self._visit_fields(thing)
        else:
            self._visit_items(kind, self._parts(thing))

    def _visit_items(self, kind: type, items: Any) -> None:
        tokens = self._tokens
        tokens.append((_name_of(kind), len(items)))
        for item in items:
            if type(item) in _ATOMS:
                tokens.append(item)
            else:
                self._visit(item)

    def _visit_fields(self, thing: Any) -> None:
        kind: type = type(thing)
        self._visit_items(kind, [getattr(thing, name) for name in _fields_of(kind) or () if name != "example"])
        if hasattr(thing, "example"):
            self.examples.append(thing.example)

    def _parts(self, thing: Any) -> Any:
        """The plainer data that settles what a rarer object is."""
        if type(thing) is DType:
            return [str(thing)]
        if isinstance(thing, slice | range):
            return thing.start, thing.stop, thing.step
        if isinstance(thing, frozenset | set):
            return sorted(thing)
        if isinstance(thing, np.ndarray | np.generic) and is_numeric(thing.dtype):
            return thing.dtype.str, thing.shape, thing.tobytes()
        if isinstance(thing, np.dtype) and is_numeric(thing):
            return [thing.str]
        if is_value_class(thing) or (type(thing) is FunctionType and _is_own(thing) and not thing.__closure__):
            return [_name_of(thing)]
        if type(thing) is CodeType:
            with suppress(ValueError):  # rewritten code holds objects of the run time
                return [marshal.dumps(thing, _WITHOUT_SHARING)]
        if isinstance(thing, enum.Enum) and _is_own(type(thing)):
            return [thing.name]
        if _is_paddles_constant(type(thing)):
            self._set_aside(thing, (type(thing), repr(thing)))
            return [repr(thing)]
        raise NotPlainError(type(thing).__name__)

    def _set_aside(self, thing: Any, likeness: Any) -> None:
        place = self.places[id(thing)] = self._equals.setdefault(likeness, len(self.outsiders))
        if place == len(self.outsiders):
            self.outsiders.append(thing)
        self._held.append(thing)
        self._tokens.append([place])


def is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc"


def is_value_class(thing: Any) -> bool:
    """Whether it is a class that a `ScalarType` or an argument may name."""
    if not isinstance(thing, type):
        return False
    return thing in _VALUE_CLASSES or (thing.__module__ == "numpy" and issubclass(thing, np.generic))


def _is_paddles_constant(kind: type) -> bool:
    """Whether it is a class such as a dtype's or a place's, whose instances are known by their `repr`."""
    return kind.__module__.partition(".")[0] == "paddle" and type(kind).__name__ == "pybind11_type"


def _is_own(definition: Any) -> bool:
    return str(definition.__module__).startswith("astjit.")


@cache
def _name_of(definition: Any) -> str:
    return f"{definition.__module__}.{definition.__qualname__}"


@cache
def _fields_of(kind: type) -> tuple[str, ...] | None:
    is_plain = dataclasses.is_dataclass(kind) and _is_own(kind)
    return tuple(field.name for field in dataclasses.fields(kind)) if is_plain else None


@cache
def _has_identity(kind: type) -> bool:
    """Whether it matters which of its instances are one object, as for Values and blocks."""
    return _fields_of(kind) is not None and kind.__eq__ is object.__eq__
