"""Recording a loop as a cycle of the graph.

A loop is unrolled unless its course depends on data or it is long. Then each head compares the state with that at the
earlier ones. The state is the carried names alone, provided that no round changed an object that outlives it. What
the loop made becomes a parameter of a `Loop`, and a head whose state has the same form jumps back to it.

The first round is never part of the cycle: a tensor from before the loop may also be reached by other names, and
those must not follow the parameter.

Recording a round takes far longer than running it. So if a round decides nothing but whether its count is over, all
must take the same path, and those in the middle run as plain Python.
"""

import gc
import types
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from astjit.ir.graph import Loop, TensorType, Value, Varying
from astjit.runtime import kinds
from astjit.runtime.recording import scalars
from astjit.runtime.recording.context import GiveUp, key_of, locals_of, location_of
from astjit.runtime.recording.recorder import Recorder
from astjit.runtime.recording.trace import without_examples
from astjit.runtime.recording.values import type_of

LONG = 64  # rounds
MAX_FORMS = 4


@dataclass
class _Form:
    """One `Loop` of the graph, and the state that it stands for."""

    loop: Loop
    pattern: list[Any]


class Cycle:
    """One run of one loop."""

    def __init__(self, recorder: Recorder, frame: types.FrameType, number: int) -> None:
        self.recorder = recorder
        self.key = key_of(frame.f_code), number
        self.possible = recorder.may_roll(self.key)
        self.is_long = False
        self.rounds = 0
        self.counter: Any = None  # the position of a `for` loop in its range
        self.forms: list[_Form] = []
        self._start = recorder.values.clock
        self._branches = recorder.trace.branches
        self._mutations = len(recorder.changes.changed)
        self._roots = [thing for thing in locals_of(frame).values() if not kinds.is_tensor_or_array(thing)]
        self._shapes: list[Any] = []
        self.has_far_to_go = False
        self.has_skipped = False  # rounds have run unrecorded since the last head
        self._decisions = recorder.trace.decisions
        self._numbers: list[Any] = []  # those that `carry` gave for the coming head
        self._rereads = recorder.sharing.mark().rereads

    @property
    def is_rolling(self) -> bool:
        return self.possible and self.rounds > 0 and (self.is_long or self.recorder.trace.branches > self._branches)

    def carry(self, thing: Any) -> Any:
        """What a carried name goes on with. A number is copied, so that it can stand for a parameter of the loop."""
        if not self.is_rolling or type(thing) not in (int, float) or not self._is_undisturbed([]):
            return thing
        if self.has_skipped:
            return kinds.distinct_copy(thing)
        value = self.recorder.values.get(thing) or scalars.node(self.recorder, "scalar.constant", (thing,), thing)
        self._numbers.append(scalars.deliver(self.recorder, value, thing))
        return self._numbers[-1]

    def head(self, carried: Sequence[Any]) -> None:
        """Start a round: open a `Loop` or jump back to one, if the carried state allows."""
        self.counter = self.carry(self.counter)
        leaves = list(_flatten([*carried, self.counter]))
        if self.has_skipped:
            self._rejoin(leaves)
        elif self.is_rolling and self._is_undisturbed(carried):
            self._roll(leaves)
        self._decisions, self._numbers = self.recorder.trace.decisions, []
        self._shapes = [tuple(leaf.shape) if kinds.is_tensor_or_array(leaf) else None for leaf in leaves]
        self.rounds += 1

    def _is_undisturbed(self, carried: Sequence[Any]) -> bool:
        mutated = self.recorder.changes.changed[self._mutations :]
        if mutated:
            reachable = _reachable(self.recorder, [*self._roots, *carried])
            self.possible = None not in mutated and reachable.isdisjoint(mutated)
        if not self.possible and self.forms:
            self.recorder.unroll([self.key])
        if self.possible and carried:
            self._mutations = len(self.recorder.changes.changed)
        return self.possible

    def _roll(self, leaves: list[Any]) -> None:
        recorder = self.recorder
        if recorder.sharing.mark().rereads > self._rereads and recorder.may_divide:
            raise GiveUp([recorder.position.stack()], "the loop reads a flag that was reset, so no guard can watch it")
        own = {id(leaf): leaf for leaf in leaves if recorder.values.bound_since(leaf, self._start)}
        own = {key: leaf for key, leaf in own.items() if not recorder.outside.entry(leaf) and not self._is_input(leaf)}
        order = list(own)
        pattern = [_Parameter(order.index(id(leaf))) if id(leaf) in own else leaf for leaf in leaves]
        values = tuple(recorder.value_of(leaf) for leaf in own.values())

        form = next((form for form in self.forms if self._fits(form, pattern, own.values())), None)
        may_skip = form is not None and form is self.forms[-1] and self._may_skip(own.values())
        if form is not None:
            recorder.trace.jump(form.loop, values)
            del self.forms[self.forms.index(form) + 1 :]
        elif len(self.forms) < MAX_FORMS:
            positions = {id(leaf): position for position, leaf in enumerate(leaves)}
            params = tuple(self._parameter(leaf, positions[key]) for key, leaf in own.items())
            form = _Form(recorder.trace.open_loop(params, values, location_of(recorder.position.stack())), pattern)
            self.forms.append(form)
            recorder.sharing.loop()
        if form is None or recorder.trace.diverged:
            recorder.unroll([self.key])
        recorder.arrays.forget()
        for leaf, before, param in zip(own.values(), values, form.loop.params):
            recorder.values.bind(leaf, param)
            recorder.lineage.note_parameter(param, before, self.key, kinds.is_number(leaf))
        recorder.values.forget_unused_numbers(self._start)
        if may_skip:
            self.has_skipped = True
            recorder.pause()

    def _may_skip(self, parameters: Iterable[Any]) -> bool:
        """Whether the middle rounds may run unrecorded. Each number must be one that `carry` can replace by a copy."""
        numbers = {id(leaf) for leaf in parameters if kinds.is_number(leaf)}
        is_straight = self.recorder.trace.decisions == self._decisions + 1 and numbers <= set(map(id, self._numbers))
        return self.has_far_to_go and is_straight and self.recorder.may_divide

    def _rejoin(self, leaves: list[Any]) -> None:
        """Bind the state after skipped rounds to the parameters of the head where the graph still stands."""
        self.has_skipped, form = False, self.forms[-1]
        self.recorder.arrays.forget()
        for place, leaf in zip(form.pattern, leaves, strict=True):
            if isinstance(place, _Parameter):
                param = form.loop.params[place.index]
                if not _admits(param.type, type_of(leaf)):
                    self.recorder.unroll([self.key])
                self.recorder.values.bind(leaf, param)

    def _is_input(self, leaf: Any) -> bool:
        return kinds.is_number(leaf) and any(leaf is thing for thing in self.recorder.outside.adopted.values())

    def _fits(self, form: _Form, pattern: list[Any], own: Iterable[Any]) -> bool:
        if len(pattern) != len(form.pattern) or not all(map(self._is_unchanged, form.pattern, pattern)):
            return False
        kinds_now = (self.recorder.value_of(leaf).type for leaf in own)
        return all(_admits(param.type, kind) for param, kind in zip(form.loop.params, kinds_now))

    def _is_unchanged(self, old: Any, new: Any) -> bool:
        if isinstance(old, _Parameter | _Tuple):
            return type(new) is type(old) and old == new
        is_followed = self.recorder.values.get(old) or self.recorder.values.get(new)
        return old is new or (not is_followed and kinds.is_constant(old) and kinds.same(old, new))

    def _parameter(self, leaf: Any, position: int) -> Value:
        """The parameter for a carried leaf. An axis varies if it has changed since the last head."""
        kind = self.recorder.value_of(leaf).type
        if not isinstance(kind, TensorType):
            return Value(kind, leaf)
        earlier = self._shapes[position] if position < len(self._shapes) else None
        earlier = earlier if earlier and len(earlier) == len(leaf.shape) else leaf.shape
        sizes = zip(kind.shape, leaf.shape, earlier)
        shape = (now if now == then and isinstance(size, int) else Varying(now) for size, now, then in sizes)
        return Value(replace(kind, shape=tuple(shape)))


@dataclass(frozen=True)
class _Parameter:
    index: int


@dataclass(frozen=True)
class _Tuple:
    length: int


def _admits(parameter: Any, kind: Any) -> bool:
    if isinstance(parameter, TensorType) and isinstance(kind, TensorType) and len(parameter.shape) == len(kind.shape):
        widened = tuple(old if isinstance(old, Varying) else new for old, new in zip(parameter.shape, kind.shape))
        kind = replace(kind, shape=widened)
    return bool(without_examples(parameter) == without_examples(kind))


def _flatten(things: Iterable[Any]) -> Iterator[Any]:
    for thing in things:
        if type(thing) is tuple:
            yield _Tuple(len(thing))
            yield from _flatten(thing)
        else:
            yield thing


def _reachable(recorder: Recorder, roots: list[Any]) -> set[int]:
    """The objects made by this recording that can be reached from the roots."""
    seen: set[int] = set()
    while roots:
        thing = roots.pop()
        if id(thing) in seen or kinds.is_constant(thing) or recorder.outside.entry(thing):
            continue
        seen.add(id(thing))
        if type(thing) is types.FunctionType:
            roots += [thing.__closure__, thing.__defaults__, thing.__kwdefaults__]
        elif not kinds.is_tensor_or_array(thing) and not kinds.is_a(thing, (Recorder, Cycle, types.FrameType)):
            roots += gc.get_referents(thing)
    return seen
