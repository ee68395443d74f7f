"""Letting the arms of a branch meet again, so that what follows it is recorded once.

An arm may meet others if it changed nothing but the frame's names, and perhaps appended to lists. What those hold has a
*form*: the constants and the structure, with a parameter for each tensor and each symbolic number. The first arm makes
the `Join`, and a later one of the same form jumps to it. Any other stays a path of its own.

A recording follows objects by identity, and an arm may leave in a name a tensor that is older than it. If something
else holds that too, one object would have to stand for two Values: the parameter, and what it was. So:

- if that arm is the first, the tensor stays what it was, and the join is *provisional*. The first arm that gives new
  tensors records anew what follows;
- otherwise the recording goes *blind*: it follows the known paths, and breaks off rather than add a use of that tensor.
"""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import FrameType
from typing import Any

from astjit.bridge import paddle_internals
from astjit.ir.graph import Join, Node, TensorType, Value
from astjit.ir.rewrite import is_tensor
from astjit.ops import effects
from astjit.runtime import kinds
from astjit.runtime.recording import layouts, lists, scalars, storage
from astjit.runtime.recording.context import Site, locals_of
from astjit.runtime.recording.forks import Fork
from astjit.runtime.recording.position import location_of
from astjit.runtime.recording.recorder import Recorder
from astjit.runtime.recording.values import admits, of_any_size, without_examples

_OUR_REFERENCES = 3  # to an input: from its entry, its slot and its Value


@dataclass(frozen=True)
class Label:
    """What a `Join` tells later recordings. Parameters are given by position."""

    site: Site
    depth: int  # of the frame, as a recursive function may be in one construct twice
    form: tuple[Any, ...]
    is_provisional: bool
    borrowed: frozenset[int]  # the parameters that some arm gives a view or an older tensor
    claimed: frozenset[int] = frozenset()  # those that what follows takes for new ones


class _Unfit(Exception):
    """The arm leaves something that no form describes."""


def carry(recorder: Recorder, fork: Fork, thing: Any) -> Any:
    """What a name goes on with. A number is copied, so that it can stand for a parameter."""
    if kinds.is_tensor(thing) and not recorder.values.bound_since(thing, fork.clock):
        return recorder.stand_apart(thing)
    if type(thing) not in (int, float):
        return thing
    if scalars.is_symbolic(recorder, thing):
        return scalars.deliver(recorder, scalars.operand(recorder, thing), thing)
    if "numbers" in recorder.lessons.widened:
        return scalars.deliver(recorder, scalars.node(recorder, "scalar.constant", (thing,), thing), thing)
    return kinds.distinct_copy(thing) if recorder.values.get(thing) else thing


def may_meet(recorder: Recorder, fork: Fork) -> bool:
    """Whether the construct has decided something, and changed nothing that a path of its own must remember."""
    changed = recorder.changes.changed[fork.changed :]
    if (
        fork.parting is None
        or not recorder.may_roll(fork.site)
        or None in changed
        or not fork.older.isdisjoint(changed)
    ):
        return False
    nodes = recorder.trace.nodes[fork.parting.nodes :]
    own = new_tensors(nodes, with_views=True)
    rebound = (node.args[0] for node in nodes if node.op in (effects.ITSELF, "Tensor.contiguous"))
    return own.issuperset(value for node in nodes for value in node.writes) and own.issuperset(rebound)


def new_tensors(nodes: list[Node], with_views: bool) -> set[Value]:
    """The tensors to which these nodes give memory of their own, and perhaps the views of those."""
    own: set[Value] = set()
    for node in nodes:
        if (with_views and effects.base_of(node) in own) or not (effects.is_view(node) or node.op == effects.MEMBER):
            own.update(node.results)
    return own


def names_of(thing: Any, frame: FrameType) -> int:
    """How many of the variables that end with a frame hold a thing."""
    shared = {*frame.f_code.co_cellvars, *frame.f_code.co_freevars}
    return sum(held is thing for name, held in locals_of(frame).items() if name not in shared)


def meet(
    recorder: Recorder, fork: Fork, frame: FrameType | None, things: list[Any], holders: Sequence[Any], names: int
) -> None:
    """End an arm. `things` are what the variables of a `frame` hold, or else an expression's value.

    Each thing may have so many `names` that are not read again but for its sake. `holders` are the same objects in
    every arm, and are or hold the lists that one may append to.
    """
    trace, parting, depth = recorder.trace, fork.parting, len(recorder.position.stack())
    assert parting
    labels = ((join, join.label) for join in trace.joins_around(parting))
    join = next((join for join, label in labels if (label.site, label.depth) == (fork.site, depth)), None)
    if not join and (trace.is_on_known_path or trace.unjoined == parting.unjoined):
        return
    grown = list({id(items): items for holder in holders for items in _lists_in(recorder, holder)}.values())
    try:
        state = _State(recorder, fork, _held_alone(recorder, frame, things, grown, names), things, grown)
    except _Unfit:
        return
    if trace.is_on_known_path:
        if join is None or join is not trace.next_join or not (trace.is_blind or _fits(join, state)):
            return
    elif join is None:
        trace.require_sight_of(state.values)
        label = Label(fork.site, depth, state.form, bool(state.shared), state.borrowed)
        join = trace.open_join(parting, state.parameters(), location_of(recorder.position.stack()), label)
    elif not _admit(recorder, join, state, [*things, *grown]):
        return
    trace.meet(parting, join, tuple(state.values), fork.is_open)
    state.bind(join)


def _lists_in(recorder: Recorder, holder: Any, depth: int = 2) -> list[list[Any]]:
    """The region's own lists that an object is, or that are among its items or attributes."""
    kind = type(holder)
    if recorder.outside.entry(holder):
        return []
    if kind is list and not (holder and type(holder[0]) is list):
        return [holder]
    if kind in (list, tuple):
        parts = holder
    elif kinds.is_a(holder, dict):
        parts = dict.values(holder)
    else:
        parts = storage.attributes(holder).values() if holder in recorder.made else ()
    return [items for part in parts for items in _lists_in(recorder, part, depth - 1)] if depth else []


def _fits(join: Join, state: "_State") -> bool:
    is_alike = join.label.form == state.form
    return is_alike and all(admits(param.type, value.type) for param, value in zip(join.params, state.values))


def _admit(recorder: Recorder, join: Join, state: "_State", things: list[Any]) -> bool:
    """Prepare a join for a new arm, if that may come to it. Gives up if it could come to a wider one."""
    label, widened = join.label, recorder.lessons.widened
    if not _fits(join, state):
        cures = {_cure(thing, old) for thing, old, new in zip(things, label.form, state.form) if old != new}
        if None not in cures and not widened.issuperset(cures or [label.site]):
            recorder.start_over(widened, cures or [label.site])
        return False
    if state.borrowed & label.claimed or (label.is_provisional and state.shared):
        return False
    if label.is_provisional:
        recorder.trace.forget_after(join)
    join.label = replace(label, is_provisional=False, borrowed=label.borrowed | state.borrowed)
    return True


def _cure(thing: Any, other: tuple[Any, ...]) -> str | None:
    """What must be symbolic for a thing to have the form that another arm's has."""
    if type(thing) in (int, float) and other[:2] in (("number", type(thing)), ("constant", type(thing))):
        return "numbers"
    return "lists" if type(thing) is list and thing and other[0] == "grown" and other[1:] else None


def _is_followed(recorder: Recorder, items: list[Any]) -> bool:
    """Whether a join takes one of the region's own lists as a whole."""
    is_wanted = id(items) in recorder.gathering.lists or "lists" in recorder.lessons.widened
    return is_wanted and lists.can_follow(recorder, items)


def _held_alone(
    recorder: Recorder, frame: FrameType | None, things: list[Any], grown: list[list[Any]], names: int
) -> set[int]:
    """The ids of the things to which nothing in the region refers but this list and their names.

    The last item of a followed list does not count, as the join carries that too.
    """
    outside, alone = recorder.outside, set()
    last = Counter(id(items[-1]) for items in grown if _is_followed(recorder, items))
    for key, count in Counter(map(id, things)).items():
        at = list(map(id, things)).index(key)
        allowed = count * (1 + names) + last[key]
        if key in outside.holders and frame is recorder.position.frame and count == 1 and not recorder.changes.effects:
            recorder.value_of(things[at])  # the region's caller holds an input too, but does not run meanwhile
            allowed = outside.holders[key] + count + _OUR_REFERENCES
        if sys.getrefcount(things[at]) - 1 <= allowed:
            alone.add(key)
    return alone


class _State:
    """What an arm leaves: its `form`, and the `values` that it gives for the parameters."""

    def __init__(
        self, recorder: Recorder, fork: Fork, alone: set[int], things: list[Any], grown: Sequence[Any]
    ) -> None:
        assert fork.parting
        self.recorder = recorder
        self.fork = fork
        self.leaves: list[Any] = []  # the tensors and numbers that come to stand for parameters
        self.shared: list[Any] = []  # those of them that are older than the arm, and that something else holds
        self._places: dict[int, int] = {}  # of every leaf and container, to tell which are one object
        self._lists: list[list[Any]] = []  # to be followed
        self._nodes = recorder.trace.nodes[fork.parting.nodes :]
        self._places.update({id(items): at for at, items in enumerate(grown)})
        forms = [self._describe(thing, id(thing) in alone) for thing in things] + list(map(self._describe_grown, grown))
        if not self._places.keys() >= fork.older.intersection(recorder.changes.grown[fork.grown :]):
            raise _Unfit
        if self.shared and not recorder.may_divide:
            raise _Unfit  # export has no later call to record what a blind one cannot
        self.values = list(map(recorder.value_of, self.leaves))
        own = new_tensors(self._nodes, with_views=False)
        self.followed = [lists.follow(recorder, items, fork.site) for items in self._lists]
        self._carried = [lists.carried(recorder, known, self.values[: len(self.leaves)]) for known in self.followed]
        self.values += [value for _, values, _ in self._carried for value in values]
        borrowed = (at for at, value in enumerate(self.values) if value not in own or at >= len(self.leaves))
        self.borrowed = frozenset(at for at in borrowed if is_tensor(self.values[at]))
        self.form = (*forms, *(form for form, _, _ in self._carried), paddle_internals.has_grad())

    def _is_new(self, thing: Any) -> bool:
        return self.recorder.values.bound_since(thing, self.fork.clock) and not self.recorder.outside.is_input(thing)

    def _describe(self, thing: Any, is_alone: bool) -> tuple[Any, ...]:
        recorder, kind = self.recorder, type(thing)
        if id(thing) in self._places:
            return "again", self._places[id(thing)]
        if kinds.is_number(thing) and (value := recorder.values.get(thing)):
            return self._leaf(thing, "number", kind) if self._is_new(thing) else ("value", value)
        if kinds.is_tensor(thing):
            if vars(thing):
                raise _Unfit
            if not (is_alone or self._is_new(thing)):
                self.shared.append(thing)
            value = recorder.value_of(thing)
            sizeless = without_examples(of_any_size(value.tensor))
            return self._leaf(thing, "tensor", recorder.guards.literal(kind), sizeless, value.is_strided)
        if entry := kind is not tuple and recorder.outside.entry(thing):
            return "outside", entry.slot.name
        if kinds.is_constant(thing) and thing not in recorder.made:
            return "constant", kind if kind in (int, float) else None, recorder.guards.literal(thing)
        is_whole = kind is tuple or is_alone or id(thing) not in self.fork.older
        if kind not in (tuple, list, dict) or id(thing) in recorder.gathering.lists or not is_whole:
            raise _Unfit
        if kind is not tuple:
            self._places[id(thing)] = len(self._places)
        keys = list(thing) if kind is dict else range(len(thing))
        parts = [self._describe(thing[key], is_alone and sys.getrefcount(thing[key]) == 2) for key in keys]
        return kind.__name__, *parts, *(self._describe(key, False) for key in (keys if kind is dict else ()))

    def _describe_grown(self, items: list[Any]) -> tuple[Any, ...]:
        """The form of a list that an arm may append to. It is the same object in every arm."""
        recorder = self.recorder
        if _is_followed(recorder, items):
            self._lists.append(items)
            return "grown", "followed"
        tensors = filter(kinds.is_tensor, items)  # anything else was there before, or is a change
        return "grown", *(self._describe(x, True) if self._is_new(x) else recorder.value_of(x) for x in tensors)

    def _leaf(self, thing: Any, *form: Any) -> tuple[Any, ...]:
        self._places[id(thing)] = len(self._places)
        self.leaves.append(thing)
        return form

    def parameters(self) -> tuple[Value, ...]:
        """Parameters for a new join. Where one size varies, operations leave all of them unknown."""
        params = []
        for leaf, value in zip(self.leaves, self.values):
            if isinstance(kind := value.type, TensorType):
                is_wide = self.fork.site in self.recorder.lessons.widened or not kind.is_static
                params.append(Value(of_any_size(kind) if is_wide else kind, is_strided=value.is_strided))
            else:
                params.append(Value(kind, leaf))
        return (*params, *(param for _, _, more in self._carried for param in more))

    def bind(self, join: Join) -> None:
        """Let what the arm leaves stand for the join's parameters."""
        recorder, site, shared = self.recorder, self.fork.site, set(map(id, self.shared))
        recorder.values.expire(self.fork.clock)
        for at, (value, param) in enumerate(zip(self.values, join.params)):
            recorder.lineage.note_parameter(param, value, site, is_join=True)
            if is_tensor(param):
                recorder.lineage.note_uncertain(param, partial(_claim, recorder, join, at))
        for leaf, param in zip(self.leaves, join.params):
            if id(leaf) in shared and join.label.is_provisional:
                continue
            if id(leaf) in shared:
                recorder.trace.go_blind(leaf, site)
            elif recorder.outside.entry(leaf):
                layouts.guard(recorder, leaf)
                recorder.outside.give_over(leaf, partial(recorder.unroll, [site]))
            recorder.values.bind(leaf, param)
        rest = iter(join.params[len(self.leaves) :])
        for known, (form, _, _) in zip(self.followed, self._carried):
            lists.rebind(known, form, list(join.params), rest)
            recorder.changes.grow(known.items)  # by some arm, as a loop around this must know
            if any(node.op == effects.LIST for node in self._nodes):
                known.first = ()  # they may be of this arm


def _claim(recorder: Recorder, join: Join, at: int) -> None:
    if at in join.label.borrowed:
        recorder.unroll([join.label.site])
    join.label = replace(join.label, claimed=join.label.claimed | {at})
