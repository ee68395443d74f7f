"""The hooks at the start of a loop, between its rounds, and in comprehensions."""

import operator
import sys
from typing import Any

from astjit.runtime.kinds import MISSING
from astjit.runtime.models import stepping
from astjit.runtime.models.dispatch import attempt, call
from astjit.runtime.models.iteration import iterable
from astjit.runtime.recording.context import current
from astjit.runtime.recording.cycles import Cycle
from astjit.runtime.recording.recorder import Recorder


def loop(number: int, suspends: bool = False) -> None:
    if recorder := current.recorder:
        frame = sys._getframe(1)
        recorder.start_loop(frame, number, Cycle(recorder, frame, number, (), suspends))


def counted(number: int, things: Any, suspends: bool = False) -> Any:
    """Start a `for` loop, and give what it iterates. Its position in that may be one more thing that it carries."""
    recorder, frame = current.recorder, sys._getframe(1)
    if recorder is None:
        return things
    iterator = _stepped(recorder, things)
    cycle = iterator and attempt(recorder, stepping.start, recorder, frame, number, iterator, suspends)
    recorder.start_loop(frame, number, None if cycle is MISSING else cycle)
    return iterator or iterable(things)


def rounds(number: int, things: Any, suspends: bool = False) -> Any:
    """What a clause of a comprehension iterates."""
    iterator = current.recorder and _stepped(current.recorder, things)
    return stepping.in_rounds(iterator, number, suspends) if iterator else iterable(things)


def _stepped(recorder: Recorder, things: Any) -> Any:
    iterator = attempt(recorder, lambda: stepping.can_step(recorder, things) and stepping.stepper(recorder, things))
    return None if iterator is MISSING or iterator is False else iterator


def _cycle(number: int) -> Cycle | None:
    recorder = current.recorder or current.paused
    cycle = recorder and recorder.cycle_of(sys._getframe(2), number)
    return cycle if cycle and stepping.is_recording(cycle) else None


def carried(number: int, thing: Any) -> Any:
    cycle = _cycle(number)
    result = attempt(cycle.recorder, cycle.carry, thing) if cycle else MISSING
    return thing if result is MISSING else result


def head(number: int, *things: Any) -> bool:
    if cycle := _cycle(number):
        attempt(cycle.recorder, cycle.head, sys._getframe(1), things)
    return True


def collecting(line: int) -> list[Any] | None:
    """Start a list comprehension. Python's own list is out of reach until it is whole, so a twin is filled too."""
    return current.recorder.gathering.begin_twin(line) if current.recorder else None


def collect(line: int, item: Any) -> Any:
    recorder = current.recorder or current.paused
    if recorder and (twin := recorder.gathering.twin_at(line)) is not None:
        call(list.append, twin, item)
    return item


def collected(twin: list[Any] | None, items: list[Any]) -> list[Any]:
    """End a list comprehension, and give the list that the recorder knows."""
    if twin is None or (recorder := current.recorder or current.paused) is None:
        return items
    recorder.gathering.end_twin(twin)
    if len(twin) == len(items) and all(map(operator.is_, twin, items)):
        return twin
    recorder.abandon()
    return items
