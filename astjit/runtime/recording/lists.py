"""Lists of tensors that are Values of the graph, so that it serves any length.

Such a list is *followed*: one that a loop appends to, or one from outside whose length has changed. It is still the
real list. Any use of it that is not modelled here gives the recording up, and later ones take its items one by one.
"""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import paddle

from astjit.bridge import paddle_internals
from astjit.ir.graph import ListType, Node, ScalarType, TensorType, Value
from astjit.ir.rewrite import is_list
from astjit.ops import effects
from astjit.runtime.guards import Varied
from astjit.runtime.recording import scalars
from astjit.runtime.recording.context import Site
from astjit.runtime.recording.gathering import FollowedList, Read
from astjit.runtime.recording.outside import LENGTH, Entry
from astjit.runtime.recording.recorder import Recorder
from astjit.runtime.recording.values import of_any_size, type_of
from astjit.targets import checks

_TRAITS = ("dtype", "stop_gradient", *["place"] * paddle_internals.HAS_DEVICES)


def followed(recorder: Recorder, thing: Any) -> FollowedList | None:
    """What is known of a list, if it is followed. One from outside begins to be at its first use."""
    if type(thing) is not list:
        return None
    if (
        id(thing) not in recorder.gathering.lists
        and (entry := recorder.outside.entry(thing))
        and _varies(recorder, entry)
    ):
        _follow_outside(recorder, entry)
    return recorder.gathering.lists.get(id(thing))


def give_up(recorder: Recorder, known: FollowedList) -> NoReturn:
    recorder.unroll(known.sites)


def _register(recorder: Recorder, known: FollowedList) -> FollowedList:
    recorder.gathering.follow(known)
    recorder.outside.reserve([known.items], partial(give_up, recorder, known))
    return known


def _are_alike(items: Sequence[Any]) -> bool:
    """Whether there are any items, and all are tensors that differ in their sizes and their histories at most."""
    if set(map(type, items)) != {paddle.Tensor} or not all(item.is_dense() for item in items):
        return False
    return len({_without_sizes(type_of(item)) for item in items}) == 1


def _without_sizes(kind: Any) -> tuple[Any, ...]:
    return kind.dtype, len(kind.shape), kind.device


# The region's own lists


def can_follow(recorder: Recorder, thing: Any) -> bool:
    if id(thing) in recorder.gathering.lists:
        return not recorder.outside.entry(thing)
    is_own = type(thing) is list and not recorder.outside.entry(thing)
    return is_own and id(thing) not in recorder.gathering.iterated and _are_alike(thing)


def note_iteration(recorder: Recorder, thing: Any) -> None:
    """Note a list that Python iterates unseen. The iterator would give items of rounds that the graph has not."""
    if type(thing) is list and not recorder.outside.entry(thing) and (not thing or type(thing[0]) is paddle.Tensor):
        recorder.gathering.note_iteration(thing)


def follow(recorder: Recorder, items: list[Any], site: Site) -> FollowedList:
    """Begin to follow one of the region's own lists, unless it is followed already."""
    if known := recorder.gathering.lists.get(id(items)):
        return known
    values = tuple(map(recorder.value_of, items))
    tracked = {value.tensor.requires_grad for value in values}
    item = replace(of_any_size(values[-1].tensor), requires_grad=any(tracked))
    value = recorder.add(Node(effects.LIST, values, {}, Value(ListType(list, item)))).result
    length = scalars.node(recorder, "scalar.constant", (len(items),), len(items))
    return _register(recorder, FollowedList(items, value, length, {site}, values, values[-1], len(tracked) == 1))


def extend(recorder: Recorder, known: FollowedList, tensors: Sequence[Any]) -> None:
    """Record that these are about to be appended."""
    if not _are_alike([known.items[-1], *tensors]):
        give_up(recorder, known)
    for count, last in enumerate(map(recorder.value_of, tensors), len(known.items) + 1):
        item = _item_type(known)
        known.last = last
        known.is_uniform &= last.tensor.requires_grad == item.requires_grad
        kind = ListType(list, replace(item, requires_grad=item.requires_grad or last.tensor.requires_grad))
        known.value = recorder.add(Node(effects.APPEND, (known.value, last), {}, Value(kind))).result
        known.length = scalars.node(recorder, "scalar.add", (known.length, 1), count)


def carried(recorder: Recorder, known: FollowedList, named: list[Value]) -> tuple[Any, list[Value], list[Value]]:
    """What a loop or a join must carry of a list, beside the `named` Values: its form, the Values, and parameters."""
    assert known.last
    place = named.index(known.last) if known.last in named else None
    values = [known.value, known.length, *[known.last] * (place is None)]
    params = [Value(known.value.type), Value(ScalarType(int), len(known.items)), Value(of_any_size(known.last.tensor))]
    return (place, known.is_uniform), values, params[: len(values)]


def rebind(known: FollowedList, form: Any, named: list[Value], params: Iterable[Value]) -> None:
    """Let the list stand for the next of the parameters that `carried` gave. `named` are those of the names."""
    params, place = iter(params), form[0]
    known.value, known.length = next(params), next(params)
    known.last = next(params) if place is None else named[place]


# Lists from outside


def _varies(recorder: Recorder, entry: Entry) -> bool:
    """Whether its length has changed, and the recording knows nothing yet of it or of its items.

    The guards tell only of the first list that changes, so one that is as long as that is taken to change with it.
    """
    label, items, outside = entry.slot.label, entry.thing, recorder.outside
    lengths = (len(known.items) for known in recorder.gathering.lists.values() if outside.entry(known.items))
    if not ((label, LENGTH) in outside.varied or len(items) in lengths) or not recorder.may_roll((label,)):
        return False
    if entry.expanded or entry.read or entry.before is not None or not _are_alike(items):
        return False
    if any(outside.entry(item) or recorder.values.get(item) or vars(item) for item in items):
        return False
    if any("stop_gradient" in other.written for other in outside.entries.values()):  # an item, in some other call
        return False
    is_plain = all(item.is_contiguous() and 0 not in item.shape for item in items)
    return is_plain and all(checks.all_have(tuple(items), name, getattr(items[0], name)) for name in _TRAITS)


def _follow_outside(recorder: Recorder, entry: Entry) -> None:
    outside, guards, items, label = recorder.outside, recorder.guards, entry.thing, entry.slot.label
    family, example = outside.family(f"{label}[0]"), tuple(items[0].shape)

    def differing(tensors: Sequence[Any]) -> list[Varied] | None:
        if not _are_alike(tensors) or len(tensors[0].shape) != len(example):
            return None
        return [(family, axis) for axis, size in enumerate(example) if any(x.shape[axis] != size for x in tensors)]

    varied = {*outside.varied, *(differing(items) or ())}
    declared = set(outside.declared_axes.get(id(items[0]), ()))
    varying = [axis for axis in range(len(example)) if (family, axis) in varied or axis in declared]
    pattern = tuple(checks.ANY_SIZE if axis in varying else size for axis, size in enumerate(example))
    slot = guards.load(label, tuple, entry.slot)  # which no other thread changes during the run
    guards.test(slot, bool, aspect="the emptiness of")
    guards.test(slot, checks.all_have_shape, paddle.Tensor, pattern, aspect="the shape of an item of", relax=differing)
    for name in _TRAITS:
        guards.test(slot, checks.all_have, name, getattr(items[0], name), aspect=f"`{name}` of an item of")
    outside.read_as_whole(entry)

    item = type_of(items[0], varying)
    assert isinstance(item, TensorType)
    value = outside.input(slot, tuple(items), Value(ListType(list, item), name=label))
    recorder.lineage.note_input(value)
    length = scalars.node(recorder, effects.LENGTH, (value,), len(items))
    known = _register(recorder, FollowedList(items, value, length, {(label,)}))
    outside.reserve(items, partial(give_up, recorder, known))


def require_contiguous(recorder: Recorder) -> None:
    """Guard that the items of the followed lists from outside are contiguous."""
    for slot, value in recorder.guards.inputs.items():
        if is_list(value):
            recorder.guards.test(slot, _are_contiguous, aspect="the strides of an item of")


def _are_contiguous(items: Sequence[Any]) -> bool:
    return all(map(paddle.Tensor.is_contiguous, items))


def refuse_given(recorder: Recorder) -> None:
    """Give up if any list from outside is followed, for a call that needs to know its items' histories."""
    for known in recorder.gathering.lists.values():
        if recorder.outside.entry(known.items):
            give_up(recorder, known)


# Reading


def _item_type(known: FollowedList) -> TensorType:
    assert isinstance(known.value.type, ListType)
    return known.value.type.item


def length(recorder: Recorder, known: FollowedList) -> int:
    return scalars.deliver(recorder, known.length, len(known.items))


def member(recorder: Recorder, known: FollowedList, index: int) -> None:
    """Let the item at an index that is in range stand for what the graph finds there."""
    items, at, outside = known.items, scalars.operand(recorder, index), recorder.outside
    bound = recorder.value_of(items[index]) if outside.entry(items[index]) else recorder.values.current(items[index])
    earlier = known.reads.get(bound) if bound else None
    if earlier and (earlier.version, earlier.at) == (known.value, at):
        return
    value = known.last if at == -1 else known.first[at] if at in range(len(known.first)) else None
    if value:  # in a list of one item, the first is the last
        recorder.lineage.note_uncertain(value, partial(give_up, recorder, known))
    if value and value is bound:
        return
    if bound and sys.getrefcount(items[index]) > 2:  # another name holds it too, and must go on meaning what it does
        if not earlier or (earlier.version, earlier.example) != (known.value, index):
            give_up(recorder, known)
        recorder.expect(scalars.node(recorder, "scalar.eq", (earlier.at, at), True), True)  # two counters in step
        return
    if value is None:
        if not known.is_uniform:
            give_up(recorder, known)
        kind = type_of(items[index], [n for n, size in enumerate(_item_type(known).shape) if not isinstance(size, int)])
        value = recorder.add(Node(effects.MEMBER, (known.value, at), {}, Value(kind))).result
        known.reads[value] = Read(known.value, at, int(index))
        recorder.lineage.note_derived(value, (), reads_data=not outside.entry(items))
        recorder.lineage.note_input(value)
        recorder.lineage.note_uncertain(value, partial(give_up, recorder, known))
    recorder.values.bind(items[index], value)


def total(recorder: Recorder, known: FollowedList, result: Any) -> Any:
    """Record that Python's `sum` of the list gave this result."""
    node = recorder.add(Node(effects.TOTAL, (known.value,), {}, Value(type_of(result, range(result.ndim)))))
    recorder.lineage.note_derived(node.result, (), reads_data=True)
    recorder.values.bind(result, node.result)
    return result
