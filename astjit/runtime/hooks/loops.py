"""The hooks at the start of a loop and at the head of each of its rounds."""

import operator
import sys
from collections.abc import Iterator
from typing import Any

from astjit.runtime.kinds import MISSING
from astjit.runtime.models.dispatch import attempt, call
from astjit.runtime.models.iteration import iterable
from astjit.runtime.recording.context import current
from astjit.runtime.recording.cycles import LONG, Cycle


def loop(number: int) -> None:
    if recorder := current.recorder:
        frame = sys._getframe(1)
        recorder.start_loop(frame, number, Cycle(recorder, frame, number))


def counted(number: int, things: Any) -> Any:
    """Start a `for` loop, and give what it iterates. Over a range, its position is one more thing that it carries."""
    recorder, frame = current.recorder, sys._getframe(1)
    if recorder is None or type(things) is not range:
        if recorder:
            recorder.start_loop(frame, number, None)
        return iterable(things)
    recorder.start_loop(frame, number, cycle := Cycle(recorder, frame, number))
    if symbolic := recorder.made.parts(things):
        recorder.position.note("branch")
    cycle.is_long = bool(things[LONG:] or symbolic)
    return _count(cycle, *(symbolic or (things.start, things.stop, things.step)))


def _count(cycle: Cycle, start: int, stop: int, step: int) -> Iterator[int]:
    cycle.counter = start
    while current.recorder is cycle.recorder:
        if not call(operator.lt if step > 0 else operator.gt, cycle.counter, stop):
            return
        cycle.has_far_to_go = bool(range(cycle.counter, stop, step)[LONG:])
        yield cycle.counter
        if cycle.has_skipped:  # the head has paused the recorder
            rest = range(cycle.counter, stop, step)
            yield from rest[1:-1]
            cycle.counter = rest[-1]
            cycle.recorder.resume()
            cycle.has_far_to_go = False
            yield cycle.counter
        cycle.counter = call(operator.add, cycle.counter, step)
    yield from range(cycle.counter, stop, step)


def _cycle(number: int) -> Cycle | None:
    return current.recorder.cycle_of(sys._getframe(2), number) if current.recorder else None


def carried(number: int, thing: Any) -> Any:
    cycle = _cycle(number)
    result = attempt(cycle.recorder, cycle.carry, thing) if cycle else MISSING
    return thing if result is MISSING else result


def head(number: int, *things: Any) -> bool:
    if cycle := _cycle(number):
        attempt(cycle.recorder, cycle.head, things)
    return True
