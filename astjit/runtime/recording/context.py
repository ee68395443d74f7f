"""The thread's recorder, the exceptions that end a recording, and where in the user's code it stands."""

from __future__ import annotations

import os
import sys
import sysconfig
import threading
import weakref
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import astjit
from astjit.bridge.paddle_api import PADDLE_FOLDER
from astjit.diagnostics.diagnostic import Location

if TYPE_CHECKING:
    from astjit.runtime.recording.recorder import Recorder
    from astjit.runtime.scouting import Scout

# A function, told apart without holding its code. Rewritten code has the same key as the original.
FunctionKey = tuple[str, int, str]
Site = tuple[Any, ...]  # a loop, a join or a list that the graph takes for all its rounds, arms or lengths
# The line at which each function stands, from a region's own frame inwards.
Stack = tuple[tuple[FunctionKey, int], ...]
Landmark = Literal["branch", "fork", "iteration"]

OWN_FOLDER = os.path.dirname(astjit.__file__) + os.sep
_STANDARD_FOLDER = sysconfig.get_path("stdlib") + os.sep
BASIC_LAYERS = os.path.join(PADDLE_FOLDER, "nn", "layer", "")
_EXPRESSION_SCOPES = frozenset({"<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"})
_NOWHERE: Stack = ((("<call>", 0, ""), 0),)


class _Current(threading.local):
    recorder: Recorder | None = None
    scout: Scout | None = None
    paused: Recorder | None = None  # while the middle rounds of a loop run unrecorded
    is_waiting = False  # these statements are being recorded as a whole, so what they call is not compiled apart
    met_compiler = False  # a variant did not fit only because another thread is compiling it
    path: Any = None  # a weak reference to the call path of the last recording, for the frames that it left behind


current = _Current()
# The recorders that are alive, in any thread. That there is none is several times quicker to test than `current`.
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


class Decision(NamedTuple):
    """A statement that needed the value of a scalar which may change, and that value."""

    stack: Stack
    outcome: Any


class Position:
    """Where a recording stands in the user's code, and where it did the things that can multiply variants.

    Those landmarks are a branch on data, a fork from the known paths, and a loop over the outside sequence with a given
    label. Of each, the first is kept.
    """

    def __init__(self, frame: FrameType) -> None:
        self.frame: FrameType | None = frame  # the region's own
        self.layer = ""  # the label of the innermost outside Layer that it is in
        self.decisions: list[Decision] = []
        self.suspect = ""  # the label of the value for which no variant fitted
        self.suspect_read_at: Stack = ()
        self._has_opened_suspect = False
        self._places: dict[tuple[int, int], tuple[tuple[FunctionKey, int], CodeType]] = {}  # the code keeps its id
        self._landmarks: dict[tuple[Landmark, str], Stack] = {}

    def stack(self) -> Stack:
        functions = (frame for frame in frames(self.frame) if frame.f_code.co_name not in _EXPRESSION_SCOPES)
        return tuple(map(self._place_of, functions))[::-1]

    def _place_of(self, frame: FrameType) -> tuple[FunctionKey, int]:
        """Python searches a function's whole table for each line number, so those that were found are kept."""
        instruction = id(frame.f_code), frame.f_lasti
        if instruction not in self._places:
            self._places[instruction] = (key_of(frame.f_code), frame.f_lineno), frame.f_code
        return self._places[instruction][0]

    def origin(self, stack: Stack) -> Location:
        """The line and the Layer to put a node down to. In a model of Paddle's own, that is the model's line."""
        lines = [(key, line) for key, line in stack if not is_library(key[0])]
        lines = lines or [(key, line) for key, line in stack if key[2] == "forward" and BASIC_LAYERS not in key[0]]
        (path, _, function), line = (lines or stack or _NOWHERE)[-1]
        return Location(path, line, function=function, layer=self.layer)

    def note(self, landmark: Landmark, label: str = "") -> None:
        if (landmark, label) not in self._landmarks:
            self._landmarks[landmark, label] = self.stack()

    def look_out_for(self, label: str) -> None:
        self.suspect = label

    def note_suspect(self, is_opened: bool) -> None:
        """Note a read of the suspect. For a container, the first look inside counts more than reaching it."""
        if not self._has_opened_suspect:
            self.suspect_read_at, self._has_opened_suspect = self.stack(), is_opened

    def first(self, landmark: Landmark, label: str = "") -> Stack | None:
        return self._landmarks.get((landmark, label))

    def release(self) -> None:
        self.frame = None
        self._places.clear()


def location_of(stack: Stack, wrapped: Location | None = None) -> Location:
    """The innermost line that the user wrote. A stack within a library's wrapper stands for the function `wrapped`."""
    own = [entry for entry in stack if not is_library(entry[0][0])]
    if wrapped and not own and not is_library(wrapped.path):
        return wrapped
    (path, _, function), line = (own or stack or _NOWHERE)[-1]
    return Location(path, line, function=function)


def locals_of(frame: FrameType) -> dict[str, Any]:
    """A frame's variables, in a dict that the frame does not keep."""
    view = frame.f_locals
    snapshot = dict(view)
    if type(view) is dict and frame.f_trace is None:
        view.clear()  # before Python 3.13 the frame keeps this copy, and with it every value
    return snapshot
