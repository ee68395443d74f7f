"""The constructs that a recording is in whose arms may meet again, such as an `if`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from astjit.runtime.recording.context import Site
from astjit.runtime.recording.trace import Parting


@dataclass(eq=False)
class Fork:
    """One run of such a construct. Most decide nothing on data, and then there is nothing to join."""

    site: Site
    is_open: bool  # an arm may leave it by a jump, and so meet the others only further out
    changed: int  # how many changes the recording had made at its start
    grown: int  # likewise
    parting: Parting | None = None  # before its first decision
    clock: int = 0  # of the Values, at the parting
    older: frozenset[int] = frozenset()  # the ids of the region's own objects that its frame could reach then


class Forks:
    def __init__(self) -> None:
        self._open: dict[tuple[int, int], Fork] = {}  # by the frame's id and the construct's number

    def open(self, frame: FrameType, number: int, fork: Fork) -> None:
        self._open[id(frame), number] = fork

    def get(self, frame: FrameType, number: int) -> Fork | None:
        return self._open.get((id(frame), number))

    def close(self, frame: FrameType, number: int) -> Fork | None:
        return self._open.pop((id(frame), number), None)

    def part(
        self,
        running: Iterable[FrameType],
        parting: Callable[[], Parting],
        clock: int,
        reach: Callable[[FrameType], Any],
    ) -> None:
        """Note a decision. Constructs that were left by `return` or an exception are dropped with their frames."""
        frames = {id(frame): frame for frame in running}
        self._open = {key: fork for key, fork in self._open.items() if key[0] in frames}
        for (frame, _), fork in self._open.items():
            if fork.parting is None:
                fork.parting, fork.clock, fork.older = parting(), clock, frozenset(reach(frames[frame]))

    def rewind(self, decisions: int) -> None:
        """Forget the partings past so many decisions: they lie in a loop that has begun another round."""
        for fork in self._open.values():
            if fork.parting and fork.parting.decisions >= decisions:
                fork.parting = None

    def clear(self) -> None:
        self._open.clear()
