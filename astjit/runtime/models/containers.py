"""The methods of lists, tuples, dicts, sets and deques.

Reads of an outside container become guards, on one key where that is enough. Writes are deferred, and one that reads
nothing, like `append`, leaves the container's contents unguarded.
"""

import collections
import functools
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

import paddle

from astjit.runtime import kinds
from astjit.runtime.kinds import MISSING, is_python
from astjit.runtime.models import iteration
from astjit.runtime.models.attributes import write
from astjit.runtime.models.dispatch import (
    Action,
    M,
    call,
    given,
    itself,
    later,
    model,
    plain,
    pure,
    then,
    truth,
    unseen,
)
from astjit.runtime.models.iteration import key
from astjit.runtime.recording import lists, scalars
from astjit.runtime.recording.context import HostWork
from astjit.runtime.recording.recorder import Recorder

DICTS = (dict, collections.OrderedDict, collections.defaultdict)
SEQUENCES = (list, tuple, collections.deque)
SETS = (set, frozenset)
_SHORT = 8  # items; a variant for each costs less than Python's lookup in every call


def methods(classes: tuple[type, ...], names: str) -> Callable[[M], M]:
    """Register a model for these methods of these classes."""
    return model(*(vars(cls)[name] for cls in classes for name in names.split() if name in vars(cls)))


# Dicts


@methods(DICTS, "get __contains__")
def read_key(recorder: Recorder, _: Any, mapping: Any, name: Any, /, *default: Any) -> None:
    key(recorder, name, mapping)
    recorder.outside.read_key(mapping, name)


@methods(DICTS, "__getitem__")
def get_item(recorder: Recorder, function: Any, mapping: Any, name: Any, /) -> Action:
    read_key(recorder, function, mapping, name)
    if dict.__contains__(mapping, name) or type(mapping) is dict:
        return None
    missing = recorder.classes.special(mapping, "__missing__")
    return None if missing is MISSING else later(call, missing, mapping, name)


@methods(DICTS, "__missing__")
def fill_default(recorder: Recorder, _: Any, mapping: Any, name: Any, /) -> Action:
    def action() -> Any:
        factory = call(getattr, mapping, "default_factory")
        if factory is None:
            raise KeyError(name)
        call(operator.setitem, mapping, name, made := call(factory))
        return made

    return action


@methods(DICTS, "__setitem__")
def set_item(recorder: Recorder, function: Any, mapping: Any, name: Any, value: Any, /) -> Action:
    key(recorder, name, mapping)
    entry, present = recorder.outside.entry(mapping), dict.get(mapping, name, MISSING)
    is_setting = type(value) in (str, bool, types.NoneType) and kinds.same(present, value)
    if entry and (value is None or type(value) is bool):
        recorder.sharing.store_flag(mapping, name, is_new=value is not None and not is_setting)
    if entry and is_setting:  # storing what is already there is no effect, under a guard that it is
        recorder.outside.read_key(mapping, name)
        return None
    return write(recorder, mapping, name, function, (mapping, name, value))


@methods(DICTS, "pop setdefault __delitem__")
def change_key(recorder: Recorder, function: Any, mapping: Any, name: Any, /, *default: Any) -> Action:
    read_key(recorder, function, mapping, name)
    _require_unhooked(mapping, "__setitem__", "__getitem__", "__delitem__")
    return write(recorder, mapping, name, function, (mapping, name, *default))


@methods(DICTS, "update __init__ __ior__")
def update(recorder: Recorder, function: Any, mapping: Any, /, *args: Any, **named: Any) -> Action:
    if function.__objclass__ is collections.defaultdict and function.__name__ == "__init__" and args:
        return lambda: function(mapping, args[0]) or call(dict.update, mapping, *args[1:], **named)
    if len(args) > 1:
        return None
    store = operator.setitem if function.__objclass__ is collections.OrderedDict else dict.__setitem__

    def action() -> Any:
        if args:
            iteration.store_pairs(args[0], functools.partial(call, store, mapping))
        for name, value in named.items():
            call(store, mapping, name, value)
        return mapping if function.__name__ == "__ior__" else None

    return action


@model(vars(dict)["fromkeys"], vars(collections.OrderedDict)["fromkeys"])
def from_keys(recorder: Recorder, function: Any, cls: type, names: Any, /, *value: Any) -> Action:
    if cls not in DICTS:
        raise HostWork("AJ203", f"`{cls.__name__}.fromkeys` is not modelled")
    return lambda: function(cls, iteration.keys(names), *value)


def _require_unhooked(container: Any, *names: str) -> None:
    """Refuse a subclass of OrderedDict that has one of these methods, which C would call unseen."""
    if kinds.is_a(container, collections.OrderedDict) and any(is_python(getattr(type(container), n)) for n in names):
        raise HostWork("AJ203", f"a method of `{type(container).__name__}` is called from C")


# All containers


@methods(DICTS + SEQUENCES + SETS, "keys copy __iter__ __reversed__ __getnewargs__")
@model(dict.items)  # an OrderedDict's may be a Layer's hooks
def read_all(recorder: Recorder, function: Any, container: Any, /) -> None:
    if function.__name__ == "copy":
        _require_unhooked(container, "__setitem__")
    recorder.outside.expand(container)
    if function.__name__ in ("__iter__", "__reversed__"):
        lists.note_iteration(recorder, container)


@methods(DICTS, "values")
def read_values(recorder: Recorder, _: Any, mapping: Any, /) -> None:
    recorder.outside.read_values(mapping)


@methods(DICTS + SEQUENCES + SETS, "__len__")
def read_length(recorder: Recorder, _: Any, container: Any, /) -> Action:
    if known := lists.followed(recorder, container):
        return given(lists.length(recorder, known))
    recorder.outside.read_length(container)
    return None


@methods(DICTS + SEQUENCES + SETS, "append appendleft clear")
def write_blindly(recorder: Recorder, function: Any, container: Any, /, *args: Any) -> Action:
    if function is list.append and len(args) == 1 and _grows(recorder, container, args):
        return None
    return write(recorder, container, MISSING, function, (container, *args))


def _grows(recorder: Recorder, container: Any, items: Sequence[Any]) -> bool:
    """Note tensors that are added to one of the region's own lists, which a loop or a join can carry."""
    if type(container) is not list or recorder.outside.entry(container) or set(map(type, items)) != {paddle.Tensor}:
        return False
    recorder.changes.grow(container)
    if known := recorder.gathering.lists.get(id(container)):
        lists.extend(recorder, known, items)
    return True


@methods(DICTS, "popitem move_to_end")
@methods(SEQUENCES, "pop popleft insert reverse rotate __delitem__ __imul__")
def rearrange(recorder: Recorder, function: Any, container: Any, /, *args: Any, **named: Any) -> Action:
    plain(recorder, [*args[:1], *named.values()])
    recorder.outside.expand(container)
    bound = functools.partial(function, **named) if named else function
    return write(recorder, container, MISSING, bound, (container, *args))


# Sequences


@methods((collections.deque,), "extend extendleft __iadd__")
def extend(recorder: Recorder, function: Any, container: Any, items: Any, /) -> Action:
    """Add the items in one write, where that looks the same. A list comes here too, by `folds.extended`."""
    if items is not container and _computes_items(items):
        return later(_extend_singly, function, container, items)
    if type(items) is not _Items:
        return lambda: call(function, container, _Items(iteration.iterable(items)))
    if _grows(recorder, container, items):
        return None
    return write(recorder, container, MISSING, function, (container, list(items)))


def _computes_items(source: Any) -> bool:
    """Whether taking an item may run the user's code, which may fail, or look at what has been added so far."""
    is_in_python = any(is_python(kinds.lookup(type(source), name)) for name in ("__iter__", "__getitem__"))
    return hasattr(type(source), "__next__") or (is_in_python and not kinds.is_tensor(source))


def _extend_singly(function: Any, container: Any, items: Any) -> Any:
    append = getattr(function.__objclass__, "appendleft" if function.__name__ == "extendleft" else "append")
    source = iteration.iterable(items)
    started = map(itself, source)  # unlike what `iter` gives, it can be looped over with no second `__iter__`
    if function.__objclass__ is list:
        operator.length_hint(source)  # which a list asks for, and the source may notice
    for item in started:
        call(append, container, item)
    return container if function.__name__ == "__iadd__" else None


class _Items(list[Any]):
    """Items that have been taken from their source, so that a deferred write does not depend on it."""


@methods(SEQUENCES, "__setitem__")
def set_index(recorder: Recorder, function: Any, container: Any, index: Any, value: Any, /) -> Action:
    if type(index) is slice and type(value) is not _Items:
        return lambda: call(function, container, index, _Items(iteration.iterable(value)))
    return rearrange(recorder, function, container, index, list(value) if type(index) is slice else value)


@methods((*SEQUENCES, kinds.Size), "__getitem__")
def get_index(recorder: Recorder, function: Any, container: Any, index: Any, /) -> Action:
    if kinds.is_tensor(index):
        return lambda: call(function, container, call(operator.index, index))
    if type(index) is int and (known := lists.followed(recorder, container)):
        if not -len(container) <= index < len(container):
            return later(unseen, recorder, function, container, index)
        lists.member(recorder, known, index)
        return None
    if scalars.is_free_index(recorder, index) and (table := _numbers_in(recorder, container)):
        finish = functools.partial(scalars.looked_up, recorder, table, index)
        return then(recorder, lambda: function(container, index), finish)
    plain(recorder, [index])
    if type(index) is int and kinds.is_a(container, list):
        recorder.outside.read_index(container, index)
    else:
        recorder.outside.expand(container)
    if type(container) is kinds.Size and type(index) is slice:
        return given(scalars.as_size(list.__getitem__(container, index)))
    return None


def _numbers_in(recorder: Recorder, container: Any) -> tuple[Any, ...]:
    """The items of a table, such as a schedule, that holds only constant numbers of one class."""
    if len(container) <= _SHORT or not kinds.is_number(container[0]) or len(set(map(type, container))) > 1:
        return ()
    recorder.outside.expand(container)
    return () if any(recorder.values.get(item) for item in container) else tuple(container)


@methods(SEQUENCES, "__contains__ index count remove")
def search(recorder: Recorder, function: Any, container: Any, wanted: Any, /, *bounds: Any) -> Action:
    recorder.outside.expand(container)
    if function.__name__ == "__contains__":
        return lambda: any(is_equal(item, wanted) for item in container)
    plain(recorder, [container, wanted, *bounds], "compares")
    is_change = function.__name__ == "remove"
    return write(recorder, container, MISSING, function, (container, wanted, *bounds)) if is_change else None


def is_equal(first: Any, second: Any) -> bool:
    """How containers compare their items."""
    is_same = call(operator.is_, first, second) if kinds.is_tensor(first) else first is second
    return bool(is_same or truth(call(operator.eq, first, second)))


@methods((list,), "sort")
def sort(recorder: Recorder, _: Any, container: Any, /, **options: Any) -> Action:
    return lambda: call(list.__setitem__, container, slice(None), call(sorted, container, **options))


@methods((list,), "__init__")
def initialise_list(recorder: Recorder, _: Any, container: Any, items: Any = (), /) -> Action:
    return lambda: call(list.__setitem__, container, slice(None), items)


@methods((kinds.Size,), "numel")
def count_elements(recorder: Recorder, _: Any, size: Any, /) -> Action:
    recorder.outside.expand(size)
    return given(scalars.product(recorder, size))


# Sets


@methods(SETS, "__contains__")
def has_member(recorder: Recorder, _: Any, container: Any, member: Any, /) -> None:
    key(recorder, member, container)
    recorder.outside.expand(container)


@methods(SETS, "add discard remove")
def change_member(recorder: Recorder, function: Any, container: Any, member: Any, /) -> Action:
    key(recorder, member, container)
    if function.__name__ == "remove":
        recorder.outside.expand(container)
    return write(recorder, container, MISSING, function, (container, member))


@methods(SETS, "update")
def add_members(recorder: Recorder, _: Any, container: Any, /, *groups: Any) -> Action:
    def action() -> None:
        for group in groups:
            for member in iteration.iterable(group):
                call(set.add, container, member)

    return action


@methods((set,), "__init__")
def initialise_set(recorder: Recorder, _: Any, container: Any, members: Any = (), /) -> Action:
    return lambda: call(set.clear, container) or call(set.update, container, members)


@methods(SETS, "__ior__ __iand__ __isub__ __ixor__")
def combine_in_place(recorder: Recorder, function: Any, container: Any, other: Any, /) -> Action:
    plain(recorder, [container, other], "hashes")
    if not isinstance(other, SETS):
        raise HostWork("AJ203", f"a set is combined with a `{type(other).__name__}`")
    return write(recorder, container, MISSING, function, (container, frozenset(other)))


methods(SETS, "union intersection difference symmetric_difference issubset issuperset isdisjoint")(pure)
