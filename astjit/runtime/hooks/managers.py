"""The hook for `with`, and which managers, alone or on an `ExitStack`, would react to an interruption."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import gast

from astjit.analysis.scopes import names_in
from astjit.analysis.structure import walk_scope
from astjit.bridge.paddle_api import PADDLE_FOLDER
from astjit.runtime import kinds, sources
from astjit.runtime.hooks.concurrency import caught
from astjit.runtime.kinds import MISSING, is_python
from astjit.runtime.models.dispatch import Action, attempt, call, host_call, inline, model, truth
from astjit.runtime.recording.context import GiveUp, HostWork, current, frames
from astjit.runtime.recording.recorder import Recorder

_GENERATORS_EXIT = contextlib._GeneratorContextManager.__exit__
_STACK = contextlib.ExitStack


def context(manager: Any) -> Any:
    recorder = current.recorder
    opened = attempt(recorder, _Context, recorder, manager) if recorder else MISSING
    return manager if opened is MISSING else opened


class _Context:
    def __init__(self, recorder: Recorder, manager: Any) -> None:
        enter, leave = (recorder.classes.special(manager, name) for name in ("__enter__", "__exit__"))
        if not (is_python(enter) and is_python(leave)):
            raise HostWork("AJ203", f"`with` on a `{type(manager).__name__}` is not modelled")
        self.recorder = recorder
        self.manager = manager
        self.enter = functools.partial(call, enter, manager)
        self.leave = functools.partial(call, leave, manager)
        # An `ExitStack` only passes an exception on, so one that was filled here reacts if what it holds does.
        self.is_stack = leave is _STACK.__exit__ and manager in recorder.made
        self.is_watchful = not self.is_stack and _reacts_to_exceptions(leave)

    def __enter__(self) -> Any:
        recorder = self.recorder
        entered, waits_in_try = _entering(recorder, self.enter)
        self.is_watchful |= waits_in_try
        if (self.is_watchful or self.is_stack) and current.recorder is recorder and recorder.may_divide:
            recorder.handlers.enter_with(self, recorder.position.stack(), self.reacts)
        return entered

    def reacts(self) -> bool:
        return self.is_watchful or self.recorder.handlers.has_watchful(self.manager._exit_callbacks)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> Any:
        if not self.is_stack:  # whose earlier exits stand around the later ones
            self.recorder.handlers.leave_with(self)
        try:
            if error is not None:
                caught(error)
            suppressed = self.leave(kind, error, traceback)
        finally:
            self.recorder.handlers.leave_with(self)
        return kind is not None and truth(suppressed)


def _entering(recorder: Recorder, enter: Callable[[], Any]) -> tuple[Any, bool]:
    """Enter a manager, and tell whether it may be a generator's that then waits inside a `try` which would react."""
    before = recorder.handlers.excepts
    return enter(), recorder.handlers.excepts > before


def _reacts_to_exceptions(leave: Any) -> bool:
    """Whether an `__exit__` looks at its arguments, or may swallow an exception."""
    if not is_python(leave):
        return True
    code, source = leave.__code__, sources.original_of(leave).found
    if leave is _GENERATORS_EXIT or code.co_filename.startswith(PADDLE_FOLDER) or source is None:
        return False
    body = source.tree().body
    given = code.co_varnames[1 : code.co_argcount + bool(code.co_flags & inspect.CO_VARARGS)]
    results = (node.value for node in walk_scope(body) if isinstance(node, gast.Return) and node.value)
    is_true = (not isinstance(result, gast.Constant) or result.value for result in results)
    return not names_in(body).read.isdisjoint(given) or any(is_true)


@model(_STACK.enter_context, _STACK.push, _STACK.callback)
def _add_exit(recorder: Recorder, function: Any, stack: Any, /, *args: Any, **kwargs: Any) -> Action:
    """Follow an addition to an `ExitStack`, and note if the new exit would react. A callback is told of nothing."""
    if recorder.outside.entry(stack) and recorder.may_divide:  # it must be done before later work is interrupted
        raise GiveUp([recorder.position.stack()], "it adds to an `ExitStack` from outside")
    add = functools.partial(inline(recorder, function), stack, *args, **kwargs)
    reacts = function is _STACK.push
    if function is _STACK.enter_context:
        reacts = any(_reacts_to_exceptions(kinds.lookup(type(each), "__exit__")) for each in (*args, *kwargs.values()))

    def action() -> Any:
        result, waits_in_try = _entering(recorder, add)
        if reacts or waits_in_try:
            recorder.handlers.note_watchful(stack._exit_callbacks[-1])
        return result

    return action


@model(sys.exc_info, getattr(sys, "exception", sys.exc_info))  # the second is new in Python 3.11
def _handled(recorder: Recorder, function: Any, /) -> None:
    """The exception at hand may be the caller's, which no guard covers. `contextlib` only chains others to it."""
    if next(frames()).f_globals is not vars(contextlib):
        raise host_call(function)
