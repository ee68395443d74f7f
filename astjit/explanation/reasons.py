"""Why each line that runs as Python does so."""

import ast
from collections.abc import Callable, Iterable

from astjit.diagnostics.diagnostic import Diagnostic, Location
from astjit.explanation.profile import place
from astjit.explanation.report import PythonLine
from astjit.explanation.source_outline import Outline
from astjit.runtime.functions import CallPath
from astjit.runtime.recording.context import is_library

_UNRECORDED = "no recording of it has been kept"
_NOT_COMPILED = "its function is called as it was written, as under `astjit.eager` or from a library"
_AROUND = "it holds a statement that runs as Python"
_SUSPENDS = "a region cannot hold a `yield` or a class definition"
_NO_WORK = "it stands between Python statements, and has nothing to compile"


class Reasons:
    """The reasons that the run time has noted for a target, and those that follow from how its functions divide."""

    def __init__(self, root: CallPath, outline: Callable[[str], Outline]) -> None:
        self._outline = outline
        self._noted: dict[Location, Diagnostic | str] = {}
        self._functions: dict[tuple[str, str], Diagnostic | None] = {}  # those met, with why one is not rewritten
        self._regions: dict[tuple[str, int], Diagnostic | str | None] = {}  # None for the lines that replay
        for path in root.walk():
            for partition in path.partitions.values():
                file, function = partition.original.co_filename, partition.original.co_name
                if partition.innermost is not partition.original and is_library(file):
                    continue  # the wrapped function's own lines say all that there is to say
                self._functions[file, function] = partition.reason
                for line, why in path.python_lines.items():
                    known = self._noted.get(location := Location(file, line, function=function))
                    self._noted[location] = known if isinstance(known, Diagnostic) else why
                for region in partition.regions:
                    state = None if region.variants else region.fallback or _UNRECORDED
                    for line in region.plan.lines:
                        self._regions[file, line] = self._regions.get((file, line), state) and state

    def python_lines(self, seen: Iterable[Location]) -> tuple[PythonLine, ...]:
        """The lines with a noted reason, and those of the lines `seen` running that no variant stands for."""
        found = filter(None, map(self.line, {*self._noted, *seen}))
        return tuple(sorted(found, key=lambda each: (each.location.path, each.location.line)))

    def line(self, location: Location) -> PythonLine | None:
        why = self._why(location)
        if not isinstance(why, Diagnostic):
            return PythonLine(location, why) if why else None
        is_own = (why.location.path, why.location.function) == (location.path, location.function)
        return PythonLine(location, why.message if is_own else f"at {place(why.location)}, {why.message}", why.code)

    def _why(self, location: Location) -> Diagnostic | str | None:
        outline, function = self._outline(location.path), (location.path, location.function)
        statement = outline.statement_at(location.line)
        for line in (location.line, *(outline.header(statement) if statement else ())):
            if why := self._noted.get(Location(location.path, line, function=location.function)):
                return why
        if (location.path, location.line) in self._regions:
            return self._regions[location.path, location.line]
        if function not in self._functions:
            return _NOT_COMPILED
        if whole := self._functions[function]:
            return whole
        if statement is None or isinstance(statement, ast.FunctionDef):
            return _NO_WORK
        if hasattr(statement, "body") or isinstance(statement, ast.Match):
            return _SUSPENDS if isinstance(statement, ast.ClassDef) else _AROUND
        return _SUSPENDS if any(isinstance(n, ast.Yield | ast.YieldFrom) for n in ast.walk(statement)) else _NO_WORK
