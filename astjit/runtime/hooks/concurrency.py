"""The hooks at the statements that a signal handler or another thread can reach into."""

import sys
from typing import Any

from astjit.runtime import kinds
from astjit.runtime.models.dispatch import attempt
from astjit.runtime.recording.context import current, is_library, key_of, locals_of
from astjit.runtime.recording.recorder import Recorder
from astjit.runtime.recording.sharing import Mark, is_accumulated
from astjit.signals import is_interruption


def protects(last_line: int, has_handler: bool) -> None:
    """Note a `try` that would react to an interruption up to that line, where a graph could not."""
    frame = sys._getframe(1)
    if (recorder := _divisible(frame)) is not None:
        recorder.handlers.enter_try(key_of(frame.f_code), frame.f_lineno, last_line, has_handler)


def caught(error: BaseException | None = None) -> None:
    """End the recording if a handler has caught an interruption, since that path says nothing of the next call."""
    if (recorder := current.recorder) and (error := error or sys.exc_info()[1]) and is_interruption(error):
        recorder.abandon()


def updates(*names: str) -> None:
    """Note that the next statement has a part in an update of these globals or closure variables."""
    frame = sys._getframe(1)
    if (recorder := _divisible(frame)) is None:
        return
    own, sharing = locals_of(frame), recorder.sharing
    shared = [kinds.cell_contents(cell) for cell, *_ in recorder.changes.cells.values()]
    for name in names:
        value = own[name] if name in own else frame.f_globals.get(name)
        if not kinds.is_tensor_or_array(value) and (name not in own or any(value is each for each in shared)):
            attempt(recorder, sharing.update if is_accumulated(value) else sharing.may_update)


def polling() -> Mark | None:
    return current.recorder.sharing.mark() if current.recorder else None


def polled(mark: Mark | None, flag: Any, is_decisive: bool = True) -> Any:
    """Note a flag that has a say in whether its loop ends, and that only someone else would change."""
    if (recorder := _divisible(sys._getframe(1))) is not None:
        is_shared = mark is None or bool(recorder.outside.entry(flag) and kinds.is_a(flag, kinds.CONTAINERS))
        attempt(recorder, recorder.sharing.poll, mark, flag, is_shared, is_decisive, len(recorder.changes.changed))
    return flag


def _divisible(frame: Any) -> Recorder | None:
    """The recorder, unless this is Paddle's or Python's own code, which waits for no deadline and no flag."""
    recorder = current.recorder
    return recorder if recorder and recorder.may_divide and not is_library(frame.f_code.co_filename) else None
