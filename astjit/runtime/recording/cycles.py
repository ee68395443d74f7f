"""Recording a loop as a cycle of the graph.

A loop is unrolled unless its course depends on data or it is long. Then each head compares the state with that at the
earlier ones. The state is the carried names alone, provided that no round changed an object that outlives it, other
than by appending to a list. What the loop made becomes a parameter of a `Loop`, and a head whose state has the same
form jumps back to it.

The first round is never part of the cycle: a tensor from before the loop may also be reached by other names, and
those must not follow the parameter.

Recording a round takes far longer than running it. So if a round decides nothing but whether its count is over, all
must take the same path, and those in the middle run as plain Python.
"""

import types
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from astjit.bridge import paddle_internals
from astjit.ir.graph import Loop, TensorType, Value, Varying
from astjit.runtime import kinds
from astjit.runtime.recording import lists, scalars
from astjit.runtime.recording.context import GiveUp, key_of, locals_of
from astjit.runtime.recording.position import location_of
from astjit.runtime.recording.recorder import Recorder
from astjit.runtime.recording.values import admits, type_of

LONG = 64  # rounds
MAX_FORMS = 4


class Counter(Protocol):
    """What tells a `for` loop where it stands in one thing that it iterates."""

    position: int

    @property
    def is_bounded(self) -> bool: ...

    @property
    def is_symbolic(self) -> bool:
        """Whether another run may have another number of items."""

    def left(self) -> int:
        """How many items are still to come."""


@dataclass
class _Form:
    """One `Loop` of the graph, and the state that it stands for."""

    loop: Loop
    pattern: list[Any]
    decisions: int  # how many the recording had made when it came to it


class Cycle:
    """One run of one loop. A `for` loop has its heads after its rounds, and a `while` loop before them."""

    def __init__(
        self, recorder: Recorder, frame: types.FrameType, number: int, counters: Sequence[Counter], suspends: bool
    ) -> None:
        self.recorder = recorder
        self.key = key_of(frame.f_code), number
        self.possible = recorder.may_roll(self.key)
        self.counters = counters
        self.rounds = int(bool(counters))
        self.forms: list[_Form] = []
        # What a builtin keeps while the loop feeds it. A generator that feeds anything else is unrolled.
        self.consumer: list[Any] | None = recorder.gathering.consumers.get(id(frame)) if suspends else []
        self._frame = id(frame) if suspends else None
        self._is_symbolic = any(counter.is_symbolic for counter in counters)
        self._is_long = self._is_symbolic or (bool(counters) and self._left() > LONG)
        self._start = recorder.values.clock
        self._branches, self._diverged = recorder.trace.branches, recorder.trace.diverged
        self._changed, self._grown = len(recorder.changes.changed), len(recorder.changes.grown)
        variables = locals_of(frame)
        self._roots = [thing for thing in variables.values() if not kinds.is_tensor_or_array(thing)]
        self._shapes = {place: tuple(leaf.shape) for place, leaf in _tensors_by_place(variables)}
        self._lists: dict[int, list[Any]] = {}  # those that its rounds append to
        self._has_skipped = False  # rounds have run unrecorded since the last head
        self._decisions = recorder.trace.decisions
        self._numbers: list[Any] = []  # those that `carry` gave for the coming head
        self._rereads = recorder.sharing.mark().rereads

    def _left(self) -> int:
        return min(counter.left() for counter in self.counters if counter.is_bounded)

    @property
    def is_rolling(self) -> bool:
        is_over = self.counters and not (self.forms or self._is_symbolic or self._left())
        varies = self._is_long or self.recorder.trace.branches > self._branches
        return self.possible and self.rounds > 0 and varies and not is_over

    def wake(self) -> bool:
        """Resume the recorder, if this loop has paused it and its last round is over. Tell whether it did."""
        if is_due := self._has_skipped and not self._left():
            self.recorder.resume()
        return is_due

    def carry(self, thing: Any) -> Any:
        """What a carried name goes on with. A number is copied, so that it can stand for a parameter of the loop."""
        if not self.is_rolling or type(thing) not in (int, float) or not self._is_undisturbed(None):
            return thing
        if self._has_skipped:
            return kinds.distinct_copy(thing)
        value = self.recorder.values.get(thing) or scalars.node(self.recorder, "scalar.constant", (thing,), thing)
        self._numbers.append(scalars.deliver(self.recorder, value, thing))
        return self._numbers[-1]

    def head(self, frame: types.FrameType, carried: Sequence[Any]) -> None:
        """Open a `Loop` or jump back to one, if the carried state allows."""
        for counter in self.counters:
            counter.position = self.carry(counter.position)
        if self.consumer:
            self.consumer[:] = map(self.carry, self.consumer)
        leaves = list(_flatten([*carried, *(self.consumer or ()), *(counter.position for counter in self.counters)]))
        places = dict(_tensors_by_place(locals_of(frame))) if self.possible else {}
        if self._has_skipped:
            self._rejoin(leaves)
        elif self.is_rolling and self._is_undisturbed(carried):
            self._roll(leaves, {id(leaf): self._shapes.get(place) for place, leaf in places.items()})
        self._decisions, self._numbers = self.recorder.trace.decisions, []
        self._shapes = {place: tuple(leaf.shape) for place, leaf in places.items()}
        self.rounds += 1

    def _is_undisturbed(self, carried: Sequence[Any] | None) -> bool:
        """Whether the rounds have changed nothing but lists that can be followed. With None, it is a forecast."""
        recorder, changes = self.recorder, self.recorder.changes
        changed, grown = changes.changed[self._changed :], changes.grown[self._grown :]
        if self._frame and (
            self.consumer is None or recorder.gathering.consumers.get(self._frame) is not self.consumer
        ):
            self.possible = False
        elif changed or not self._lists.keys() >= set(grown):
            reachable = recorder.reachable([*self._roots, *(carried or ()), *(self.consumer or ())])
            self._lists |= {key: reachable[key] for key in grown if key in reachable}
            can_carry = all(lists.can_follow(recorder, items) for items in self._lists.values())
            self.possible = None not in changed and reachable.keys().isdisjoint(changed) and can_carry
        if not self.possible and self.forms:
            recorder.unroll([self.key])
        if self.possible and carried is not None:
            self._changed, self._grown = len(changes.changed), len(changes.grown)
        return self.possible

    def _roll(self, leaves: list[Any], earlier: dict[int, Any]) -> None:
        recorder, trace = self.recorder, self.recorder.trace
        if recorder.sharing.mark().rereads > self._rereads and recorder.may_divide:
            raise GiveUp([recorder.position.stack()], "the loop reads a flag that was reset, so no guard can watch it")
        own = {id(leaf): leaf for leaf in leaves if recorder.values.bound_since(leaf, self._start)}
        own = {key: leaf for key, leaf in own.items() if not recorder.outside.is_input(leaf)}
        named = list(map(recorder.value_of, own.values()))
        followed = [lists.follow(recorder, items, self.key) for items in self._lists.values()]
        carried = [lists.carried(recorder, known, named) for known in followed]
        order = list(own)
        pattern = [_Parameter(order.index(id(leaf))) if id(leaf) in own else leaf for leaf in leaves]
        pattern += [_List(id(known.items), form) for known, (form, _, _) in zip(followed, carried)]
        pattern.append(paddle_internals.has_grad())
        values = (*named, *(value for _, more, _ in carried for value in more))

        form = next((form for form in self.forms if self._fits(form, pattern, values)), None)
        may_skip = form is not None and form is self.forms[-1] and self._may_skip(own.values())
        if form is not None:
            trace.repeat(form.loop, values)
            recorder.forks.rewind(form.decisions)
            del self.forms[self.forms.index(form) + 1 :]
        elif len(self.forms) < MAX_FORMS:
            params = [self._parameter(leaf, earlier.get(key)) for key, leaf in own.items()]
            params += [param for _, _, more in carried for param in more]
            loop = trace.open_loop(tuple(params), values, location_of(recorder.position.stack()))
            self.forms.append(form := _Form(loop, pattern, trace.decisions))
            recorder.sharing.loop()
        if form is None or trace.diverged > self._diverged:
            recorder.unroll([self.key])

        recorder.arrays.forget()
        recorder.values.expire(self._start)
        for before, param in zip(values, form.loop.params):
            recorder.lineage.note_parameter(param, before, self.key)
        for leaf, param in zip(own.values(), form.loop.params):
            recorder.values.bind(leaf, param)
        rest = iter(form.loop.params[len(own) :])
        for known, (its_form, _, _) in zip(followed, carried):
            known.sites.add(self.key)
            lists.rebind(known, its_form, list(form.loop.params), rest)
        recorder.values.forget_unused_numbers(self._start)
        if may_skip:
            self._has_skipped = True
            recorder.pause()

    def _may_skip(self, parameters: Iterable[Any]) -> bool:
        """Whether the middle rounds may run unrecorded. Each number must be one that `carry` can replace by a copy."""
        tests = sum(counter.is_bounded for counter in self.counters)
        numbers = {id(leaf) for leaf in parameters if kinds.is_number(leaf)}
        are_carried = numbers <= set(map(id, self._numbers))
        is_straight = self.recorder.trace.decisions == self._decisions + tests
        return bool(tests) and self._left() > LONG and is_straight and are_carried and self.recorder.may_divide

    def _rejoin(self, leaves: list[Any]) -> None:
        """Bind the state after skipped rounds to the parameters of the head where the graph still stands."""
        self._has_skipped, form = False, self.forms[-1]
        self.recorder.arrays.forget()
        self.recorder.values.expire(self._start)
        for place, leaf in zip(form.pattern, leaves):
            if isinstance(place, _Parameter):
                param = form.loop.params[place.index]
                if not admits(param.type, type_of(leaf)):
                    self.recorder.unroll([self.key])
                self.recorder.values.bind(leaf, param)

    def _fits(self, form: _Form, pattern: list[Any], values: Sequence[Value]) -> bool:
        if len(pattern) != len(form.pattern) or not all(map(self._is_unchanged, form.pattern, pattern)):
            return False
        return all(admits(param.type, value.type) for param, value in zip(form.loop.params, values))

    def _is_unchanged(self, old: Any, new: Any) -> bool:
        if isinstance(old, _Parameter | _Tuple | _List):
            return type(new) is type(old) and old == new
        is_followed = self.recorder.values.get(old) or self.recorder.values.get(new)
        return old is new or (not is_followed and kinds.is_constant(old) and kinds.same(old, new))

    def _parameter(self, leaf: Any, earlier: tuple[int, ...] | None) -> Value:
        """The parameter for a carried leaf. An axis varies if it has changed since the last head."""
        kind = self.recorder.value_of(leaf).type
        if not isinstance(kind, TensorType):
            return Value(kind, leaf)
        sizes = zip(kind.shape, leaf.shape, earlier if earlier and len(earlier) == len(leaf.shape) else leaf.shape)
        shape = (now if now == then and isinstance(size, int) else Varying(now) for size, now, then in sizes)
        return Value(replace(kind, shape=tuple(shape)))


@dataclass(frozen=True)
class _Parameter:
    index: int


@dataclass(frozen=True)
class _Tuple:
    length: int


@dataclass(frozen=True)
class _List:
    identity: int
    form: Any


def _flatten(things: Iterable[Any]) -> Iterator[Any]:
    for thing in things:
        if type(thing) is tuple:
            yield _Tuple(len(thing))
            yield from _flatten(thing)
        else:
            yield thing


def _tensors_by_place(variables: dict[str, Any]) -> Iterator[tuple[tuple[str, int], Any]]:
    """The tensors and arrays that variables hold, each with its variable's name and its position in that."""
    for name, thing in variables.items():
        yield from (((name, at), leaf) for at, leaf in enumerate(_flatten([thing])) if kinds.is_tensor_or_array(leaf))
