"""The hooks at the statements that a signal handler or another thread can reach into."""

import contextlib
import inspect
import sys
from typing import Any

import gast

from astjit.analysis.scopes import names_in, walk_scope
from astjit.bridge.paddle_api import PADDLE_FOLDER
from astjit.runtime import kinds, sources
from astjit.runtime.models.dispatch import Action, attempt, inline, later, model
from astjit.runtime.recording.context import GiveUp, current, is_library, key_of, locals_of
from astjit.runtime.recording.recorder import Recorder
from astjit.runtime.recording.sharing import Mark, is_accumulated
from astjit.signals import is_interruption

_GENERATORS_EXIT = contextlib._GeneratorContextManager.__exit__


def protects(last_line: int, has_handler: bool) -> None:
    """Note a `try` that would react to an interruption up to that line, where a graph could not."""
    frame = sys._getframe(1)
    if (recorder := _divisible(frame)) is not None:
        recorder.handlers.enter_try(key_of(frame.f_code), frame.f_lineno, last_line, has_handler)


def reacts_to_exceptions(leave: Any) -> bool:
    """Whether an `__exit__` looks at its arguments, or may swallow an exception."""
    code, source = leave.__code__, sources.original_of(leave).found
    if leave is _GENERATORS_EXIT or code.co_filename.startswith(PADDLE_FOLDER) or source is None:
        return False
    body = source.tree().body
    given = code.co_varnames[1 : code.co_argcount + bool(code.co_flags & inspect.CO_VARARGS)]
    results = (node.value for node in walk_scope(body) if isinstance(node, gast.Return) and node.value)
    is_true = (not isinstance(result, gast.Constant) or result.value for result in results)
    return not names_in(body).read.isdisjoint(given) or any(is_true)


@model(contextlib.ExitStack.enter_context, contextlib.ExitStack.push, contextlib.ExitStack.callback)
def _register_exit(recorder: Recorder, function: Any, stack: Any, /, *args: Any, **kwargs: Any) -> Action:
    """Keep in Python a push onto an outside `ExitStack`, which must be done before later work is interrupted."""
    if recorder.outside.entry(stack) and recorder.may_divide:
        raise GiveUp([recorder.position.stack()], "it adds to an `ExitStack` from outside")
    return later(inline(recorder, function), stack, *args, **kwargs)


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
