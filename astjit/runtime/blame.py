"""Finding the statements that keep a region recording, so that the others need not go back to Python with them."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from astjit.runtime.guards import Miss
from astjit.runtime.recording.context import Stack
from astjit.runtime.recording.position import Decision, Position


class Blame(NamedTuple):
    cause: str
    statements: tuple[Stack, ...] = ()  # none if it lies with all, as when a tensor changes its rank
    is_a_constant: bool = False  # such as a string


class Suspects:
    """What was to blame for each of one region's recordings."""

    def __init__(self, first_line: int, lines_that_read: Callable[[str], Iterable[int]]) -> None:
        self._first_line = first_line
        self._lines_that_read = lines_that_read
        self._blames: Counter[Blame] = Counter()
        self._decisions: list[Decision] = []  # of the last recording
        self.was_last_alike = False  # it decided all as the one before it did

    def note(self, position: Position, miss: Miss, has_finished: bool) -> None:
        earlier, self._decisions = self._decisions, position.decisions
        changed = next((new for old, new in zip(earlier, position.decisions) if old != new), None)
        self.was_last_alike = changed is None
        if miss.reasons:
            self._blames[Blame(miss.reasons[-1], self._readers(position), bool(miss.culprit) and not miss.aspect)] += 1
        elif not has_finished:
            self._blames[Blame("it raises", tuple(last.stack for last in position.decisions[-1:]))] += 1
        elif changed:
            self._blames[Blame("a number that it tests or needs as a constant changed", (changed.stack,))] += 1

    def _readers(self, position: Position) -> tuple[Stack, ...]:
        """The statements that read what changed. A variable is guarded where the region starts, whichever reads it."""
        stack, name = position.suspect_read_at, position.suspect.partition("[")[0]
        if not stack:
            return ()
        (function, line), *inner = stack
        if inner or line != self._first_line or not name.isidentifier():
            return (stack,)
        return tuple(((function, reader),) for reader in self._lines_that_read(name))

    def most_to_blame(self) -> Blame:
        return max(self._blames, key=self._blames.__getitem__, default=Blame("its graph keeps exiting"))
