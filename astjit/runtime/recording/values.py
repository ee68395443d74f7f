"""What a recording knows of real objects: the Value that each stands for and its type, or else its parts."""

import sys
import weakref
from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from astjit.bridge import paddle_internals
from astjit.ir.graph import ListType, ScalarType, TensorType, Value, Varying
from astjit.runtime import kinds


class Values:
    """Follows objects by identity. Tensors are held weakly, so a recording needs no more memory than eager."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[Any, Value, int]] = {}
        self.clock = 0
        self._swept = 0
        self._expired: list[tuple[int, int]] = []  # spans of the clock, in order

    def bind(self, thing: Any, value: Value) -> None:
        self.clock += 1
        key, entries = id(thing), self._entries
        # A callback written in Python could run a signal handler, whose exception would be lost.
        holder = thing if kinds.is_number(thing) else weakref.ref(thing, partial(entries.pop, key))
        entries[key] = (holder, value, self.clock)

    def get(self, thing: Any) -> Value | None:
        entry = self._entries.get(id(thing))
        return entry and entry[1]

    def forget(self, thing: Any) -> None:
        self._entries.pop(id(thing), None)

    def bound_since(self, thing: Any, clock: int) -> bool:
        entry = self._entries.get(id(thing))
        return entry is not None and entry[2] > clock

    def expire(self, clock: int) -> None:
        """Note that the Values bound since `clock` have gone out of scope, as a round or an arm has ended."""
        while self._expired and self._expired[-1][0] >= clock:
            self._expired.pop()
        self._expired.append((clock, self.clock))

    def current(self, thing: Any) -> Value | None:
        """As `get`, for a tensor in a list, which may have outlived its Value."""
        entry = self._entries.get(id(thing))
        return entry[1] if entry and not any(start < entry[2] <= end for start, end in self._expired) else None

    def forget_unused_numbers(self, clock: int) -> None:
        """Drop the numbers bound since `clock` that nothing else refers to, or a long loop would keep them all."""
        if self.clock - self._swept < 4096:
            return
        self._swept = self.clock
        for key, entry in list(self._entries.items()):
            if entry[2] > clock and kinds.is_number(entry[0]) and sys.getrefcount(entry[0]) <= 2:
                del self._entries[key]

    def clear(self) -> None:
        self._entries.clear()


class OwnObjects:
    """The instances that a recording made. A range with symbolic bounds has those as parts, and a `size` its tensor."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[Any, ...]] = {}

    def __contains__(self, thing: Any) -> bool:
        return id(thing) in self._entries

    def note(self, thing: Any, *parts: Any) -> None:
        self._entries[id(thing)] = thing, *parts

    def parts(self, thing: Any) -> tuple[Any, ...]:
        return self._entries.get(id(thing), ())[1:]

    def forget(self, thing: Any) -> None:
        self._entries.pop(id(thing), None)

    def clear(self) -> None:
        self._entries.clear()


def type_of(thing: Any, varying: Collection[int] = ()) -> TensorType | ScalarType:
    if not kinds.is_tensor_or_array(thing):
        return ScalarType(int if type(thing) is kinds.TensorSize else type(thing))
    shape = tuple(Varying(size) if axis in varying else size for axis, size in enumerate(thing.shape))
    if kinds.is_array(thing):
        return TensorType(thing.dtype.name if thing.dtype.isnative else thing.dtype.str, shape, device="numpy")
    on_cpu = not paddle_internals.HAS_DEVICES or thing.place.is_cpu_place()
    return TensorType(_name_of(thing.dtype), shape, not thing.stop_gradient, "cpu" if on_cpu else str(thing.place))


@lru_cache(typed=True)
def _name_of(dtype: Any) -> str:
    """Paddle searches all its dtypes for a name, which takes longer than a small operation."""
    return str(dtype.name.lower())


def without_examples(kind: Any) -> Any:
    """A type that equals another whatever their varying sizes were when recorded."""
    if isinstance(kind, ListType):
        return replace(kind, item=without_examples(kind.item))
    if not isinstance(kind, TensorType) or kind.is_static:
        return kind
    return replace(kind, shape=tuple(Varying(0) if isinstance(size, Varying) else size for size in kind.shape))


def admits(parameter: Any, kind: Any) -> bool:
    """Whether a parameter of one type may be given a value of another."""
    if isinstance(parameter, TensorType) and isinstance(kind, TensorType) and len(parameter.shape) == len(kind.shape):
        widened = tuple(old if isinstance(old, Varying) else new for old, new in zip(parameter.shape, kind.shape))
        kind = replace(kind, shape=widened)
    return bool(without_examples(parameter) == without_examples(kind))


def of_any_size(kind: TensorType) -> TensorType:
    return replace(kind, shape=tuple(map(Varying, kind.example_shape)))
