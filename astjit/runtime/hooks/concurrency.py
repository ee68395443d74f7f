"""The hooks at the statements that a signal handler or another thread can reach into."""

import contextlib
import inspect
import sys
from typing import Any

import gast

from astjit.analysis.scopes import names_in, walk_scope
from astjit.runtime import kinds, sources
from astjit.runtime.models.dispatch import Step, attempt, inline, later, model
from astjit.runtime.recording.context import PADDLE_FOLDER, GiveUp, current, is_library, key_of, locals_of
from astjit.runtime.recording.recorder import Recorder
from astjit.runtime.recording.sharing import Mark, is_accumulated
from astjit.signals import is_interruption

_GENERATORS_EXIT = contextlib._GeneratorContextManager.__exit__


def protects(last_line: int, has_handler: bool) -> None:
    """The statement that follows would react to an interruption up to that line, where a graph could not."""
    frame = sys._getframe(1)
    if (recorder := _divisible(frame)) is not None:
        recorder.protected.add((key_of(frame.f_code), frame.f_lineno, last_line))
        recorder.handlers += has_handler


def reacts_to_exceptions(leave: Any) -> bool:
    """Whether an `__exit__` looks at its arguments, or may swallow an exception."""
    code, source = leave.__code__, sources.original_of(leave).source
    if leave is _GENERATORS_EXIT or code.co_filename.startswith(PADDLE_FOLDER) or source is None:
        return False
    body = source.tree().body
    given = code.co_varnames[1 : code.co_argcount + bool(code.co_flags & inspect.CO_VARARGS)]
    results = (node.value for node in walk_scope(body) if isinstance(node, gast.Return) and node.value)
    is_true = (not isinstance(result, gast.Constant) or result.value for result in results)
    return not names_in(body).read.isdisjoint(given) or any(is_true)


@model(contextlib.ExitStack.enter_context, contextlib.ExitStack.push, contextlib.ExitStack.callback)
def _register_exit(recorder: Recorder, function: Any, stack: Any, /, *args: Any, **kwargs: Any) -> Step:
    """What is put on a stack that is open around the region must be there before any later work is interrupted."""
    if recorder.outside.entry(stack) and recorder.may_divide:
        raise GiveUp([recorder.stack()])
    return later(inline(recorder, function), stack, *args, **kwargs)


def caught(error: BaseException | None = None) -> None:
    """A path that an interruption chose says nothing of the next call."""
    if (recorder := current.recorder) and (error := error or sys.exc_info()[1]) and is_interruption(error):
        recorder.abandon()


def updates(*names: str) -> None:
    """The statement that follows has a part in an update of these globals or closure variables."""
    frame = sys._getframe(1)
    if (recorder := _divisible(frame)) is None:
        return
    own, sharing = locals_of(frame), recorder.outside.sharing
    shared = [contents for cell, *_ in recorder.cells.values() for contents in [kinds.cell_contents(cell)]]
    for name in names:
        value = own[name] if name in own else frame.f_globals.get(name)
        if not kinds.is_tensor_or_array(value) and (name not in own or any(value is each for each in shared)):
            attempt(recorder, sharing.update if is_accumulated(value) else sharing.may_update)


def polling() -> Mark | None:
    return current.recorder.outside.sharing.mark() if current.recorder else None


def polled(mark: Mark | None, flag: Any, is_decisive: bool = True) -> Any:
    """`flag` is the same in every round unless someone else changes it, and has a say in whether the loop ends."""
    if (recorder := _divisible(sys._getframe(1))) is not None:
        is_shared = mark is None or bool(recorder.outside.entry(flag) and kinds.is_a(flag, kinds.CONTAINERS))
        attempt(recorder, recorder.outside.sharing.poll, mark, flag, is_shared, is_decisive, len(recorder.mutated))
    return flag


def _divisible(frame: Any) -> Recorder | None:
    """The recorder, unless this is Paddle's or Python's own code, which waits for no deadline and no flag."""
    recorder = current.recorder
    return recorder if recorder and recorder.may_divide and not is_library(frame.f_code.co_filename) else None
