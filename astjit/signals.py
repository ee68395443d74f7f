"""Telling a signal handler's exception from a failure of the code that it interrupted.

Python runs a handler between any two instructions of the main thread, so its exception, of whatever class, can come
out of any call. Code that catches `Exception` in order to fall back must let that one through.
"""

import functools
import signal
import traceback
from itertools import pairwise
from types import CodeType, FrameType


def is_interruption(error: BaseException) -> bool:
    """Whether the exception is a request to stop, such as Ctrl-C, or was raised by a signal handler."""
    if not isinstance(error, Exception):
        return True
    calls = list(pairwise(frame for frame, _ in traceback.walk_tb(error.__traceback__)))
    installed = {_code_of(signal.getsignal(number)) for number in range(1, signal.NSIG)} if calls else ()
    return any(callee.f_code in installed or _has_handlers_arguments(callee, caller) for caller, callee in calls)


def raise_if_interruption(error: BaseException) -> None:
    if is_interruption(error):
        raise error


def _code_of(handler: object) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


def _has_handlers_arguments(callee: FrameType, caller: FrameType) -> bool:
    """Whether a call was given a number and the calling frame. That tells a handler that has uninstalled itself."""
    values = [item for value in callee.f_locals.values() for item in (value if type(value) is tuple else (value,))]
    return any(type(number) is int and frame is caller for number, frame in pairwise(values))
