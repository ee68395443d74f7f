"""Where in the user's code a recording stands, and which line a node or a diagnostic is put down to."""

from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

from astjit.diagnostics.diagnostic import Location
from astjit.runtime.recording.context import BASIC_LAYERS, FunctionKey, Stack, frames, is_library, key_of

Landmark = Literal["branch", "fork", "iteration"]

_EXPRESSION_SCOPES = frozenset({"<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"})
_NOWHERE: Stack = ((("<call>", 0, ""), 0),)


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
