"""The thread's recorder, the exceptions that end a recording, and the frames that it runs in."""

from __future__ import annotations

import os
import sys
import sysconfig
import threading
import weakref
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

import astjit
from astjit.bridge.paddle_api import PADDLE_FOLDER

if TYPE_CHECKING:
    from astjit.runtime.recording.recorder import Recorder
    from astjit.runtime.scouting import Scout

# A function, told apart without holding its code. Rewritten code has the same key as the original.
FunctionKey = tuple[str, int, str]
Site = tuple[Any, ...]  # a loop, a join or a list that the graph takes for all its rounds, arms or lengths
# The line at which each function stands, from a region's own frame inwards.
Stack = tuple[tuple[FunctionKey, int], ...]

OWN_FOLDER = os.path.dirname(astjit.__file__) + os.sep
_STANDARD_FOLDER = sysconfig.get_path("stdlib") + os.sep
BASIC_LAYERS = os.path.join(PADDLE_FOLDER, "nn", "layer", "")


class _Current(threading.local):
    recorder: Recorder | None = None
    scout: Scout | None = None
    paused: Recorder | None = None  # while the middle rounds of a loop run unrecorded
    is_waiting = False  # these statements are being recorded as a whole, so what they call is not compiled apart
    met_compiler = False  # a variant did not fit only because another thread is compiling it
    path: Any = None  # a weak reference to the call path of the last recording, for the frames that it left behind


current = _Current()
# The recorders that are at work, in any thread. That there is none is several times quicker to test than `current`.
RECORDERS: set[weakref.ref[Recorder]] = set()


class HostWork(Exception):
    """Ends a recording because what is about to happen cannot be part of a graph."""

    def __init__(self, code: str, message: str, stack: Stack | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.stack = stack  # the statement to blame, if not the one that is running


class GiveUp(Exception):
    """Ends a recording with no diagnostic. The statements in `control` become Python control, and `why` says why."""

    def __init__(self, control: Iterable[Stack] = (), why: str = "") -> None:
        super().__init__(why)
        self.control = tuple(control)


class BreakOff(GiveUp):
    """Ends a recording that cannot tell which of two Values a tensor stands for. What it has added so far is kept."""


def key_of(code: CodeType) -> FunctionKey:
    return code.co_filename, code.co_firstlineno, code.co_name


def is_standard(path: str) -> bool:
    return path.startswith("<frozen") or (path.startswith(_STANDARD_FOLDER) and "-packages" not in path)


def is_library(path: str) -> bool:
    """Whether the file is Paddle's or Python's own."""
    return path.startswith(PADDLE_FOLDER) or is_standard(path)


def frames(outermost: FrameType | None = None) -> Iterator[FrameType]:
    """The running frames that are not astjit's own, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not frame.f_code.co_filename.startswith(OWN_FOLDER):
            yield frame
        frame = None if frame is outermost else frame.f_back


def locals_of(frame: FrameType) -> dict[str, Any]:
    """A frame's variables, in a dict that the frame does not keep."""
    view = frame.f_locals
    snapshot = dict(view)
    if type(view) is dict and frame.f_trace is None:
        view.clear()  # before Python 3.13 the frame keeps this copy, and with it every value
    return snapshot
