"""The objects that were there before the region began, and the guards on what it reads from them.

Every such object is *adopted* as it is reached, with the slot that leads to it; whatever a recording meets that was
not adopted, it made itself. Guards describe the state on entry, so nothing that the recording has already written is
guarded when it is read back.
"""

import collections
import functools
import operator
import re
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from astjit.bridge import paddle_internals
from astjit.bridge.paddle_api import operation_of
from astjit.compiler.frozen import forms_of, seems_coarse
from astjit.ir.graph import Value
from astjit.runtime import kinds
from astjit.runtime.guards import Guards, Slot, Varied
from astjit.runtime.kinds import MISSING
from astjit.runtime.recording import storage
from astjit.runtime.recording.context import GiveUp, HostWork
from astjit.runtime.recording.position import Position
from astjit.runtime.recording.sharing import Sharing
from astjit.runtime.recording.values import Values, type_of
from astjit.targets import checks

MAX_ITEMS = 20_000

# These stand in a `Varied` in place of an axis, for what a container has proved to have.
SHARED = -1  # other references than its holder's
_KEYS = -2  # other keys, or the same in another order
LENGTH = -3  # other lengths

# Immutable objects are adopted with their parts, after which Python may take them apart unseen.
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__name__", "__self__"),
    types.MethodWrapperType: ("__name__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    slice: ("start", "stop", "step"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    collections.deque: ("maxlen",),
    property: ("fget", "fset", "fdel"),
}


@dataclass
class Entry:
    """An adopted object, and what the recording has read and written of it."""

    thing: Any
    slot: Slot
    read: set[Any] = field(default_factory=set)  # keys, indices or attribute names
    written: set[Any] = field(default_factory=set)
    expanded: bool = False  # all of a container's items are guarded
    has_free_keys: bool = False  # a dict's values are guarded by position, and its keys are not
    reordered: bool = False  # it was changed as a whole, not at known keys
    namespace: Any = None  # an instance's `__dict__`, once that is adopted
    holder: tuple[dict[Any, Any], Any] | None = None  # the dict and the key at which it was found
    twins: list[Slot] = field(default_factory=list)  # other slots that held this tuple
    seen: dict[Any, Any] = field(default_factory=dict)  # what each key of a dict gave when it was first read
    guarded: Any = None  # a container's items as they were when it was expanded
    before: Any = None  # a container's items as they were before the first write


@dataclass(eq=False, repr=False)
class Outside:
    guards: Guards
    values: Values
    sharing: Sharing
    position: Position
    varied: Collection[Varied]
    freeze: bool
    free_axes: Mapping[int, Collection[int]]  # by a tensor's id, the axes that an export leaves to any size

    def __post_init__(self) -> None:
        self.entries: dict[int, Entry] = {}
        self.adopted: dict[Slot, Any] = {}
        self.inputs: dict[Value, Any] = {}
        self.originals: dict[Value, tuple[Any, Any]] = {}  # each input tensor, and what it held before a write
        self.declared_axes: dict[int, Iterable[int]] = {}  # by a tensor's id, those that `dynamic=` lets vary
        self.holders: dict[int, int] = {}  # how many references each tensor among the region's inputs had at its start
        self.joined: set[int] = set()  # those of them that have come to stand for a join's parameter
        self._reserved: dict[int, Callable[[], None]] = {}
        self._globals: list[tuple[Entry, str]] = []
        self._keys: dict[int, Any] = {}

    def clear(self) -> None:
        for table in (self.entries, self.adopted, self.inputs, self._globals, self._keys, self._reserved):
            table.clear()

    def entry(self, thing: Any) -> Entry | None:
        return self.entries.get(id(thing))

    def root(self, thing: Any, label: str) -> Entry:
        """Enter an object that compiled code holds itself, such as a module's namespace."""
        slot = self.guards.constant(thing, label)
        entry = self.entry(thing) or self.entries.setdefault(id(thing), Entry(thing, slot))
        self.guards.test_identity(entry.slot, slot)
        return entry

    def attribute(self, entry: Entry, name: str, label: str | None = None, *, replaceable: bool = False) -> Any:
        """Adopt an attribute that is read without running the user's code."""
        slot = self.guards.attribute(entry.slot, name, label)
        return self.adopt(getattr(entry.thing, name), slot, replaceable=replaceable)

    def adopt(self, thing: Any, slot: Slot, *, replaceable: bool = False) -> Any:
        """Guard what a slot holds. If `replaceable`, the caller goes on with the result, which may be an equal copy."""
        if slot not in self.adopted:
            if slot.label == self.position.suspect and not kinds.is_tensor_or_array(thing):
                self.position.note_suspect(is_opened=False)
            self.adopted[slot] = self._adopt(thing, slot, replaceable)
        return self.adopted[slot]

    def adopt_namespace(self, namespace: dict[str, Any], slot: Slot) -> None:
        """Adopt an instance's `__dict__`, which needs no guard on its class."""
        entry = self.entry(namespace) or self.entries.setdefault(id(namespace), Entry(namespace, slot))
        self.guards.test_identity(slot, entry.slot)

    def _adopt(self, thing: Any, slot: Slot, replaceable: bool) -> Any:
        guards = self.guards
        self._require_unreserved(thing)
        if kinds.is_number(thing) and replaceable:
            return self._number(thing, slot)
        if kinds.is_constant(thing):
            guards.test_same(slot, thing)
        elif type(thing) is tuple:
            return self._tuple(thing, slot, replaceable)
        elif entry := self.entry(thing):
            guards.test_identity(slot, entry.slot)
        elif type(thing) is types.FunctionType and _is_permanent(thing):
            guards.test_same(slot, thing)
            self.root(thing, slot.label)
        else:
            self._object(thing, slot)
        return thing

    def _require_unreserved(self, thing: Any) -> None:
        if give_up := self._reserved.get(id(thing)):
            give_up()

    def _number(self, number: Any, slot: Slot) -> Any:
        kind = type(number)
        if (slot.label, None) not in self.varied or kind is kinds.TensorSize:
            self.guards.test_same(slot, number, relax=lambda new: [(slot.label, None)] if type(new) is kind else None)
            return number
        self._test_class(slot, kind)
        self.guards.test(slot, operator.eq, number, is_hint=True)
        copy = kinds.distinct_copy(number)
        self.values.bind(copy, self.input(slot, number, Value(type_of(number), number, slot.label)))
        return copy

    def _tuple(self, items: tuple[Any, ...], slot: Slot, replaceable: bool) -> Any:
        self._test_class(slot, type(items))
        adopted = self._items(items, slot, replaceable)
        result = items if all(new is old for new, old in zip(adopted, items)) else tuple(adopted)
        if items:  # equal tuples may or may not be one object, which no guard should ask
            self.entries.setdefault(id(result), Entry(result, slot, expanded=True)).twins.append(slot)
        return result

    def _items(self, items: Iterable[Any], slot: Slot, replaceable: bool, base: Any = None) -> list[Any]:
        listed = list(items)
        if len(listed) > MAX_ITEMS:
            raise HostWork("AJ207", f"`{slot.label}` has over {MAX_ITEMS:,} items, too many to guard")
        if base is not None:
            slot = self._listed(slot, base.__iter__)
        self.guards.test(slot, checks.has_length, len(listed), aspect="the length of", lesson=(slot.label, LENGTH))
        return [self.adopt(item, self.guards.item(slot, at), replaceable=replaceable) for at, item in enumerate(listed)]

    def _listed(self, slot: Slot, view: Callable[[Any], Iterable[Any]]) -> Slot:
        return self.guards.load(slot.label, list, self.guards.load(slot.label, view, slot))

    def _object(self, thing: Any, slot: Slot) -> None:
        self._test_class(slot, type(thing))
        entry = self.entries[id(thing)] = Entry(thing, slot)
        for part in _PARTS.get(type(thing), ()):
            self.attribute(entry, part)
        if kinds.is_a(thing, tuple):
            self.expand(thing)
        elif type(thing) is types.FunctionType:
            self.test_attribute(entry, "__globals__")
            self.test_attribute(entry, "__code__")

    def test_attribute(self, entry: Entry, name: str, aspect: str = "") -> None:
        self.guards.test_same(self.guards.attribute(entry.slot, name), getattr(entry.thing, name), aspect)

    def _test_class(self, slot: Slot, cls: type) -> None:
        self.guards.test(slot, checks.has_class, cls, aspect="the class of")

    def input(self, slot: Slot, thing: Any, value: Value) -> Value:
        value = self.guards.inputs.setdefault(slot, value)
        self.inputs[value] = thing
        return value

    def tensor(self, entry: Entry) -> Value:
        """Make a tensor or an array an input of the graph. This waits for its first use, as many are never used."""
        tensor, slot, guards = entry.thing, entry.slot, self.guards
        if kinds.is_array(tensor):
            if tensor.dtype.kind not in "biufc":
                raise HostWork("AJ201", f"`{slot.label}` is an array of dtype {tensor.dtype}")
            guards.test(guards.attribute(slot, "dtype"), checks.equals, tensor.dtype, aspect="the dtype of")
        else:
            if not tensor.is_dense():
                raise HostWork("AJ207", f"`{slot.label}` is not a dense tensor")
            if type(tensor.dtype) is paddle_internals.DataType:
                guards.test(slot, checks.has_dtype, tensor.dtype.value, aspect="the dtype of")
            else:
                self.test_attribute(entry, "dtype", "the dtype of")
            self.test_attribute(entry, "stop_gradient", "`stop_gradient` of")
            if type(tensor) is not paddle_internals.Parameter:
                guards.test(slot, checks.is_dense, aspect="the layout of")
            if paddle_internals.HAS_DEVICES:
                self.test_attribute(entry, "place", "the device of")
        is_weight = kinds.is_tensor(tensor) and bool(tensor.persistable)
        if is_weight and self.freeze:
            self.test_attribute(entry, "persistable", "`persistable` of")
        kind = type_of(tensor, self._shape(tensor, slot))
        is_strided = kinds.is_tensor(tensor) and not tensor.is_contiguous()
        value = Value(kind, name=slot.label, is_weight=is_weight, is_strided=is_strided)
        if is_weight and self.freeze:
            value.is_coarse, value.packed_as = seems_coarse(tensor), forms_of(tensor)
        value = self.input(slot, tensor, value)
        self.values.bind(tensor, value)
        return value

    def keep_originals(self) -> None:
        """Copy each input tensor that has no copy yet, before a write that may reach it."""
        for value, thing in self.inputs.items():
            if kinds.is_tensor(thing) and value not in self.originals:
                self.originals[value] = thing, thing.detach().clone()

    def note_holders(self, counts: Mapping[int, int]) -> None:
        self.holders.update(counts)

    def is_input(self, thing: Any) -> bool:
        """Whether a tensor, an array or a number stands for an input of the graph, or will at its first use."""
        if kinds.is_number(thing):
            return any(thing is adopted for adopted in self.adopted.values())
        return self.entry(thing) is not None and id(thing) not in self.joined

    def give_over(self, tensor: Any, give_up: Callable[[], None]) -> None:
        """Let an input that only one name holds stand for something else. No slot must lead to it any more."""
        self.joined.add(id(tensor))
        self.entries[id(tensor)].written.add(MISSING)  # so nothing more is read from the input
        self.reserve([tensor], give_up)

    def reserve(self, things: Iterable[Any], give_up: Callable[[], None]) -> None:
        """Give the recording up if Python reaches one of these unseen, or a slot leads to it."""
        self._reserved.update(dict.fromkeys(map(id, things), give_up))

    def is_replaced(self, tensor: Any) -> bool:
        """Whether the graph has changed an outside tensor so that it is no longer its input."""
        value = self.values.get(tensor)
        return value is not None and value not in self.inputs

    @staticmethod
    def family(label: str) -> str:
        """The label under which a tensor's sizes vary. If one item of a list varies, the others will too."""
        return re.sub(r"(?<!args)\[\d+\]", "[*]", label)

    def _shape(self, tensor: Any, slot: Slot) -> list[int]:
        """Guard the shape, and give the axes that may vary. A size of 1, a poor example, must be declared."""
        if id(tensor) in self.free_axes:
            return list(self.free_axes[id(tensor)])
        example = tuple(tensor.shape)
        family = self.family(slot.label)
        varying = [axis for axis, size in enumerate(example) if size > 1 and (family, axis) in self.varied]
        varying += [axis for axis in self.declared_axes.get(id(tensor), ()) if example[axis]]

        def relax(new: Any) -> list[Varied] | None:
            if len(new.shape) != len(example) or type(new) is paddle_internals.Parameter:
                return None
            return [(family, axis) for axis, size in enumerate(new.shape) if size != example[axis]]

        pattern = tuple(checks.ANY_SIZE if axis in varying else size for axis, size in enumerate(example))
        self.guards.test(slot, checks.has_shape, pattern, aspect="the shape of", relax=relax)
        if varying:
            self.guards.test(slot, checks.has_shape, example, is_hint=True)
        return varying

    def read_key(self, mapping: dict[Any, Any], key: Any, label: str | None = None, may_replace: bool = True) -> Any:
        """Guard and give a dict's item, or MISSING. A symbolic copy takes its place, for Python to read unseen."""
        entry = self.entry(mapping)
        if entry and entry.reordered:
            self.expand(mapping)
        found = dict.get(mapping, key, MISSING)
        if not entry:
            return found
        self.sharing.read(mapping, key, found, key in entry.written or entry.reordered)
        if key in entry.written or (may_replace and entry.expanded):
            return found
        if may_replace and key in entry.read:
            if entry.seen.get(key, found) is not found:
                raise GiveUp  # another thread has changed it
            return found
        entry.read.add(key)
        label = label or f"{entry.slot.label}[{key!r}]"
        if found is MISSING:
            self.guards.test(Slot(entry.slot.place, label), checks.lacks, key)
            entry.seen[key] = MISSING
            return MISSING
        adopted = self.adopt(found, self._stored(entry, key, label), replaceable=True)
        if item := self.entry(found):
            item.holder = item.holder or (mapping, key)
        if may_replace:
            storage.replace_item(mapping, key, found, adopted)
            entry.seen[key] = adopted
        return adopted

    def read_global(self, namespace: dict[str, Any], name: str) -> Any:
        """Guard a name that Python is about to read unseen. Whether it is updated, only its statements can tell."""
        self._globals.append((self.root(namespace, "globals()"), name))
        found = self.read_key(namespace, name, name)
        self.sharing.forget(namespace)
        return found

    def read_stored(self, owner: Any, descriptor: Any, name: str) -> Any:
        """Adopt an attribute that C code keeps in the object. MISSING if there is none, or none to guard."""
        if (entry := self.entry(owner)) is None:
            return MISSING
        found = kinds.read_stored(descriptor, owner)
        self.sharing.read(owner, name, found, name in entry.written)
        if name in entry.written or name == "__class__":
            return MISSING
        entry.read.add(name)
        slot = self.guards.load(f"{entry.slot.label}.{name}", kinds.read_stored, descriptor, entry.slot)
        return self.adopt(found, slot, replaceable=True)

    def require_undisturbed(self) -> None:
        """Give up if what Python has read unseen is not what was guarded: another thread has changed it."""
        for entry, name in self._globals:
            now = entry.thing.get(name, MISSING)
            if name not in entry.written and not entry.reordered and entry.seen.get(name, now) is not now:
                raise GiveUp
        for entry in self.entries.values():
            if entry.guarded is not None and entry.before is None:
                now = storage.contents(entry.thing)
                if len(now) != len(entry.guarded) or not all(map(operator.is_, now, entry.guarded)):
                    raise GiveUp

    def _stored(self, entry: Entry, key: Any, label: str) -> Slot:
        """What a dict holds, whatever its class makes of subscripts."""
        kind = type(entry.thing)
        if kind.__getitem__ is dict.__getitem__ and not hasattr(kind, "__missing__"):
            return self.guards.item(entry.slot, key, label)
        return self.guards.load(label, dict.get, entry.slot, key, MISSING)

    def read_index(self, items: list[Any], index: int) -> None:
        """Guard one item of a list, which leaves its length free to change."""
        entry = self._read_whole(items)
        if entry is None or entry.expanded:
            return
        is_read_from_other_end = index + (len(items) if index < 0 else -len(items)) in entry.read
        is_simple = type(items) is list and -len(items) <= index < len(items)
        if entry.reordered or is_read_from_other_end or not is_simple:
            self.expand(items)
        elif index not in entry.read:
            entry.read.add(index)
            found = items[index]
            adopted = self.adopt(found, self.guards.item(entry.slot, index), replaceable=True)
            storage.replace_item(items, index, found, adopted)

    def _read_whole(self, container: Any) -> Entry | None:
        self._require_unreserved(container)
        if (entry := self.entry(container)) and not kinds.is_a(container, tuple | frozenset):
            self.sharing.read(container, MISSING, container, entry.before is not None)
        return entry

    def read_as_whole(self, entry: Entry) -> None:
        """Note that the graph takes a list as one input."""
        self._read_whole(entry.thing)
        entry.read.add(len)

    def read_length(self, container: Any, *, only_emptiness: bool = False) -> None:
        entry = self._read_whole(container)
        if entry is None or entry.expanded:
            return
        if entry.before is not None or type(type(container).__len__) is types.FunctionType:
            self.expand(container)
            return
        entry.read.add(len)
        self._note_opened(entry)
        if only_emptiness and container:
            self.guards.test(entry.slot, len, aspect="the length of")
        else:
            lesson = entry.slot.label, LENGTH
            self.guards.test(entry.slot, checks.has_length, len(container), aspect="the length of", lesson=lesson)

    def expand(self, container: Any) -> None:
        """Guard all of a container's items, after which Python may read it unseen."""
        entry = self._read_whole(container)
        if entry is None or entry.expanded:
            return
        self._note_opened(entry)
        untouched = entry.before is None
        items = storage.snapshot(container) if untouched else entry.before
        base = storage.base_of(container)
        if issubclass(base, dict):
            self._expand_dict(entry, base, items)
        else:
            replaceable = untouched and base is list
            adopted = self._items(items, entry.slot, replaceable, None if type(container) is list else base)
            for index, (old, new) in enumerate(zip(items, adopted) if replaceable else ()):
                storage.replace_item(container, index, old, new)
        entry.expanded, entry.guarded = True, storage.contents(container)

    def read_values(self, mapping: dict[Any, Any]) -> None:
        """Guard a dict's values. Its keys give them their labels, so are guarded until they are seen to change."""
        entry = self._read_whole(mapping)
        if entry is None or entry.expanded or entry.before is not None or (entry.slot.label, _KEYS) not in self.varied:
            self.expand(mapping)
            return
        self._note_opened(entry)
        self._items(
            storage.snapshot(mapping).values(), self._listed(entry.slot, storage.base_of(mapping).values), False
        )
        entry.read.add(len)
        entry.has_free_keys, entry.guarded = True, storage.contents(mapping)

    def _note_opened(self, entry: Entry) -> None:
        if entry.slot.label == self.position.suspect:
            self.position.note_suspect(is_opened=True)

    def _expand_dict(self, entry: Entry, base: Any, items: dict[Any, Any]) -> None:
        slot, keys = entry.slot, list(items)
        if not all(map(_is_permanent_key, keys)) or len(keys) > MAX_ITEMS:
            self._items(keys, slot, False, base)
            self._items(items.values(), self._listed(slot, base.values), False)
            return
        predicate = checks.equals if all(type(key) is str for key in keys) else kinds.same
        listed = self._listed(slot, base.__iter__)
        self.guards.test(listed, predicate, keys, aspect="the keys of", lesson=(slot.label, _KEYS))
        for key, item in items.items():
            if key not in entry.read:
                stored = self._stored(entry, key, f"{slot.label}[{key!r}]")
                storage.replace_item(entry.thing, key, item, self.adopt(item, stored, replaceable=entry.before is None))

    def will_write(self, thing: Any, key: Any = MISSING) -> bool:
        """Note a write to one key or attribute, or to the whole. Tell whether the object is an outside one."""
        self._require_unreserved(thing)
        entry = self.entry(thing)
        if entry is None:
            return False
        if entry.has_free_keys:  # which of the values a write replaces depends on the keys
            self.expand(thing)
        self.sharing.write(thing, key)
        if entry.before is None and kinds.is_a(thing, kinds.CONTAINERS):
            entry.before = storage.snapshot(thing)
        if key is MISSING:
            entry.reordered = True
        else:
            entry.written.add(key)
        return True

    def guard_distinct(self, things: Iterable[Any]) -> None:
        """Guard that these are different objects. That two are one is guarded as they are adopted."""
        slots = list(dict.fromkeys(entry.slot for thing in things if (entry := self.entry(thing))))
        if len(slots) > 1:
            self.guards.test(slots[0], checks.are_distinct, *slots[1:], aspect="the aliasing of")

    def use_as_keys(self, *things: Any) -> None:
        """Note objects that are told apart by identity."""
        self._keys.update(zip(map(id, things), things))

    def guard_aliasing(self) -> None:
        """Guard that no written object is another one that was read, and that no two keys are one."""
        changed = [entry for entry in self.entries.values() if entry.written or entry.reordered]
        keys = {key for entry in changed for key in entry.written}
        whole = {type(entry.thing) for entry in changed if entry.reordered}
        for cls in {type(entry.thing) for entry in changed}:
            self.guard_distinct(
                entry.thing
                for entry in self.entries.values()
                if type(entry.thing) is cls
                and (cls in whole or entry.expanded or entry.written or len in entry.read or keys & entry.read)
            )
        self.guard_distinct(self._keys.values())
        if "stop_gradient" in keys:  # which the type of every input holds
            self.guard_distinct(self.inputs.values())


def _is_permanent_key(key: Any) -> bool:
    return all(map(_is_permanent_key, key)) if type(key) is tuple else kinds.is_constant(key)


def _is_permanent(function: types.FunctionType) -> bool:
    """Whether it is made once. A closure or a lambda is guarded by its code, as each call may bring a new one."""
    is_module_level = "<" not in function.__code__.co_name + function.__qualname__ and not function.__closure__
    is_paddles = function.__globals__.get("__name__", "").startswith("paddle.")
    return is_module_level or is_paddles or bool(operation_of(function))
