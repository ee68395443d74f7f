"""Iterating by a position that can be a number of the graph, so that one loop serves any count."""

import operator
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from astjit.runtime import kinds
from astjit.runtime.kinds import MISSING
from astjit.runtime.models import tensors
from astjit.runtime.models.dispatch import attempt, call, itself
from astjit.runtime.recording import lists, scalars
from astjit.runtime.recording.context import current, frames
from astjit.runtime.recording.cycles import Cycle
from astjit.runtime.recording.recorder import Recorder


@dataclass(eq=False, slots=True)
class Stepper:
    """An iterator over a range, or over the items of a `source` at those positions. With no `stop` it never ends."""

    position: int
    stop: int | None
    step: int = 1
    source: Any = None
    is_symbolic: bool = False

    @property
    def is_bounded(self) -> bool:
        return self.stop is not None

    @property
    def _ends_with_list(self) -> bool:
        """Whether it goes on to the end of a list, which may grow meanwhile."""
        return type(self.source) is list and self.step > 0

    def left(self) -> int:
        stop = len(self.source) if self._ends_with_list else self.stop
        return len(range(self.position, stop or 0, self.step)[: sys.maxsize])

    def __iter__(self) -> "Stepper":
        return self

    def __next__(self) -> Any:
        apply = call if current.recorder else _plainly
        stop = apply(len, self.source) if self._ends_with_list else self.stop
        if stop is not None and not apply(operator.lt if self.step > 0 else operator.gt, self.position, stop):
            raise StopIteration
        if type(self.source) is list and self.position >= len(self.source):  # it has shrunk, which ends any recording
            raise StopIteration
        at, self.position = self.position, apply(operator.add, self.position, self.step)
        return at if self.source is None else apply(operator.getitem, self.source, at)


def _plainly(function: Any, *args: Any) -> Any:
    return function(*args)


def can_step(recorder: Recorder, things: Any) -> bool:
    """Whether it is a range, a tensor with rows, a followed list, or a `zip` or `map` of their steppers.

    An array will do if its length varies. NumPy's calls are native only outside loops, so others do better unrolled.
    """
    if kinds.is_tensor(things):
        return bool(things.ndim)
    if kinds.is_array(things):
        return bool(things.ndim) and not isinstance(recorder.value_of(things).tensor.shape[0], int)
    if type(things) in (zip, map):
        return not recorder.outside.entry(things) and bool(steppers_of(things))
    return type(things) is range or bool(lists.followed(recorder, things))


def stepper(recorder: Recorder, things: Any) -> Iterator[Any]:
    """An iterator over what `can_step`."""
    if type(things) in (zip, map):
        recorder.changes.advance(things)
        return things
    if type(things) is range:
        symbolic = recorder.made.parts(things)
        start, stop, step = symbolic or (things.start, things.stop, things.step)
        return Stepper(start, stop, step, is_symbolic=bool(symbolic))
    if type(things) is list:
        return Stepper(0, len(things), source=things, is_symbolic=True)
    tensors.require_rows(recorder, things)
    count = scalars.size(recorder, things, 0)
    return Stepper(0, count, source=things, is_symbolic=scalars.is_symbolic(recorder, count))


def backwards(recorder: Recorder, things: Any) -> Iterator[Any] | None:
    """`reversed` of what `can_step`, if its length varies and it counts by ones."""
    forward = None if type(things) in (zip, map) else stepper(recorder, things)
    if not (isinstance(forward, Stepper) and forward.is_symbolic and forward.step == 1):
        return None
    stop: Any = lists.length(recorder, known) if (known := lists.followed(recorder, things)) else forward.stop
    last, before = (scalars.applied(recorder, operator.sub, (end, 1), end - 1) for end in (stop, forward.position))
    return map(itself, Stepper(last, before, -1, forward.source, is_symbolic=True))  # user code gets one of C's


def steppers_of(iterator: Any) -> list[Stepper]:
    """The steppers that are all of an iterator's state. None at all if it has any other."""
    if type(iterator) is Stepper:
        return [iterator]
    sources = iterator.__reduce__()[1] if type(iterator) in (zip, map) else ()
    parts = list(map(steppers_of, sources[1:] if type(iterator) is map else sources))
    return [each for part in parts for each in part] if all(parts) else []


def start(recorder: Recorder, frame: FrameType, number: int, iterator: Iterator[Any], suspends: bool) -> Cycle:
    """The cycle of a `for` loop over steppers."""
    counters = steppers_of(iterator)
    if any(counter.is_symbolic for counter in counters):
        recorder.position.note("branch")
    return Cycle(recorder, frame, number, counters, suspends)


def is_recording(cycle: Cycle) -> bool:
    """Whether a loop's recorder is on, which it comes to be again after the last of any skipped rounds."""
    return current.recorder is cycle.recorder or (current.paused is cycle.recorder and cycle.wake())


def in_rounds(iterator: Iterator[Any], number: int, suspends: bool, consumer: list[Any] | None = None) -> Iterator[Any]:
    """The items for a loop that carries no names: a clause of a comprehension, or a builtin with a `consumer` state."""
    recorder = current.recorder
    cycle: Any = attempt(recorder, start, recorder, next(frames()), number, iterator, suspends) if recorder else MISSING
    if cycle is not MISSING and consumer:
        cycle.consumer = consumer
    for item in iterator:
        yield item
        if cycle is not MISSING and is_recording(cycle):
            attempt(cycle.recorder, cycle.head, next(frames()), ())
