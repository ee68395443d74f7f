"""The `try` and `with` statements that would react to an interruption, and so must have no operation inside.

An interrupted graph leaves its region at once, past the handlers that stand in it.
"""

from astjit.runtime.recording.context import FunctionKey, GiveUp, Stack


class Handlers:
    def __init__(self) -> None:
        self.excepts = 0  # how many `try` statements with an `except` were entered
        self._tries: set[tuple[FunctionKey, int, int]] = set()  # with their first and last lines
        self._withs: dict[int, Stack] = {}

    def enter_try(self, function: FunctionKey, first_line: int, last_line: int, has_except: bool) -> None:
        self._tries.add((function, first_line, last_line))
        self.excepts += has_except

    def enter_with(self, manager: object, stack: Stack) -> None:
        self._withs[id(manager)] = stack

    def leave_with(self, manager: object) -> None:
        self._withs.pop(id(manager), None)

    def require_none(self, stack: Stack) -> None:
        """Give up if any of them stands around this statement, so that it becomes Python control."""
        if self._withs:
            raise GiveUp(self._withs.values(), "its manager must see any exception from the tensor work inside")
        for function, first, last in self._tries:
            for depth, (key, line) in enumerate(stack):
                if key == function and first <= line <= last:
                    raise GiveUp(
                        [(*stack[:depth], (key, first))], "it must see any exception from the tensor work inside"
                    )
