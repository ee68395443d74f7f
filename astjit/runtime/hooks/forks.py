"""The hooks before and after a construct whose arms may meet again."""

import sys
from typing import Any

from astjit.runtime.kinds import MISSING
from astjit.runtime.models.dispatch import attempt
from astjit.runtime.recording import joins
from astjit.runtime.recording.context import current, key_of
from astjit.runtime.recording.forks import Fork


def fork(number: int, is_open: bool = False) -> int:
    if recorder := current.recorder:
        frame, changes = sys._getframe(1), recorder.changes
        site = key_of(frame.f_code), frame.f_lineno, number
        recorder.forks.open(frame, number, Fork(site, is_open, len(changes.changed), len(changes.grown)))
    return number


def parted(number: int, depth: int = 1) -> bool:
    """Whether the construct has taken one of several arms, and this one may meet the others."""
    if (recorder := current.recorder) is None:
        return False
    frame = sys._getframe(depth)
    found = recorder.forks.get(frame, number)
    if found and found.parting and attempt(recorder, joins.may_meet, recorder, found) is True:
        return True
    recorder.forks.close(frame, number)
    return False


def left(number: int, thing: Any, depth: int = 1) -> Any:
    """What a name goes on with that the arms may bind."""
    recorder = current.recorder
    found = recorder and recorder.forks.get(sys._getframe(depth), number)
    result = attempt(recorder, joins.carry, recorder, found, thing) if recorder and found else MISSING
    return thing if result is MISSING else result


def join(number: int, things: list[Any], *holders: Any) -> None:
    """End an arm of a statement, with what its names hold and what holds the lists that arms may append to."""
    frame = sys._getframe(1)
    if (recorder := current.recorder) and (found := recorder.forks.close(frame, number)):
        attempt(recorder, joins.meet, recorder, found, frame, things, holders, 1)


def joined(number: int, value: list[Any], returns: bool = False) -> Any:
    """End an arm of an expression or a function. The value comes in a list, so that its references can be counted."""
    if parted(number, depth=2):
        value[0] = left(number, value[0], depth=2)
        if (recorder := current.recorder) and (found := recorder.forks.close(sys._getframe(1), number)):
            names = joins.names_of(value[0], sys._getframe(1)) if returns else 0
            attempt(recorder, joins.meet, recorder, found, None, value, (), names)
    return value[0]
