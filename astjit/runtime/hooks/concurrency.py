"""The hooks at the statements that a signal handler or another thread can reach into."""

import sys
from typing import Any

from astjit.runtime import kinds
from astjit.runtime.models.dispatch import attempt, truth
from astjit.runtime.recording.context import current, is_library, key_of, locals_of
from astjit.runtime.recording.recorder import Recorder
from astjit.signals import is_interruption


def protects(last_line: int) -> None:
    """The statement that follows would react to an interruption up to that line, where a graph could not."""
    frame = sys._getframe(1)
    if (recorder := _divisible(frame)) is not None:
        recorder.protected.add((key_of(frame.f_code), frame.f_lineno, last_line))


def caught(error: BaseException | None = None) -> None:
    """A path that an interruption chose says nothing of the next call."""
    if (recorder := current.recorder) and (error := error or sys.exc_info()[1]) and is_interruption(error):
        recorder.abandon()


def updates(*names: str) -> None:
    """The statement that follows reads and binds these globals or closure variables."""
    frame = sys._getframe(1)
    if (recorder := _divisible(frame)) is None:
        return
    own = locals_of(frame)
    shared = [contents for cell, *_ in recorder.cells.values() for contents in [kinds.cell_contents(cell)]]
    for name in names:
        value = own[name] if name in own else frame.f_globals.get(name)
        if not kinds.is_tensor_or_array(value) and (name not in own or any(value is each for each in shared)):
            attempt(recorder, recorder.outside.sharing.update)


def polling() -> tuple[int, int] | None:
    return current.recorder.outside.sharing.mark() if current.recorder else None


def polled(mark: tuple[int, int] | None, flag: Any) -> Any:
    outcome = truth(flag)
    if (recorder := _divisible(sys._getframe(1))) is not None and not kinds.is_tensor_or_array(flag):
        attempt(recorder, recorder.outside.sharing.poll, mark)
    return outcome


def _divisible(frame: Any) -> Recorder | None:
    """The recorder, unless this is Paddle's or Python's own code, which waits for no deadline and no flag."""
    recorder = current.recorder
    return recorder if recorder and recorder.may_divide and not is_library(frame.f_code.co_filename) else None
