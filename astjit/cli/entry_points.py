"""The entry points that the user names for `astjit check`, on the command line and in the setting `entry-points`."""

import contextlib
import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

import gast

from astjit.analysis.files import Unreadable
from astjit.analysis.inference.project import Project
from astjit.analysis.inference.whole_program import Function
from astjit.cli.named_functions import definitions_in, named, no_such_function
from astjit.cli.settings import Settings
from astjit.cli.terminal import UsageError


class Selection:
    """The functions that the user has named as entry points."""

    def __init__(self, project: Project, settings: Settings) -> None:
        self._project = project
        self._settings = settings
        self._asked_for: set[tuple[str, str]] = set()  # by path and qualified name
        self._configured: dict[str, set[str]] = {}

    def ask_for(self, path: str, wanted: str) -> None:
        """Add what the command line names. Raises Unreadable, and UsageError if that is nothing."""
        functions = self._functions(path)
        if not (names := _selected(functions, wanted, path)):
            raise no_such_function(functions, wanted, path)
        self._asked_for.update((os.path.abspath(path), name) for name in names)

    def is_asked_for(self, function: Function) -> bool:
        return (function.outer.path, function.qualified_name) in self._asked_for

    def is_named(self, function: Function) -> bool:
        """Whether the command line or the settings name it."""
        path, settings = function.outer.path, self._settings
        if path not in self._configured:
            wanted = [name for pattern, name in settings.entry_points if settings.matches(path, pattern)]
            self._configured[path] = {one for name in wanted for one in _selected(self._functions(path), name, path)}
        return self.is_asked_for(function) or function.qualified_name in self._configured[path]

    def require_matches(self) -> None:
        """Raise a UsageError for an entry point of the settings that names nothing in the project."""
        settings, codebase = self._settings, self._project.codebase
        for pattern, wanted in settings.entry_points:
            paths = [path for path in codebase.paths if settings.matches(path, pattern)]
            word = max(re.split(r"\[.*\]|\W", wanted), key=len)
            if not any(self._may_hold(path, wanted, word) for path in paths):
                reason = f"no file that matches {pattern} has a function {wanted}" if paths else "there is no such file"
                raise UsageError(f"the entry point {pattern}:{wanted} in [tool.astjit] matches nothing: {reason}")

    def _may_hold(self, path: str, wanted: str, word: str) -> bool:
        with contextlib.suppress(Unreadable):  # which is reported when that file is checked
            text = self._project.codebase.text(path)
            return word in text and bool(_selected(self._functions(path), wanted, path))
        return True

    def _functions(self, path: str) -> dict[str, gast.AST]:
        return {one.name: one.node for one in definitions_in(self._project.load(path).node)}


def _selected(functions: dict[str, gast.AST], wanted: str, path: str) -> set[str]:
    """The entry points that a pattern or a name stands for. A special method is one only if it is spelled out."""
    group = [name for name in functions if fnmatchcase(name, wanted)] or named(functions, wanted, path)
    special = [name for name in group if name.endswith("__") and not name.endswith(".__call__")]
    return _outermost({name: functions[name] for name in group if name not in special or wanted.endswith("__")})


def _outermost(group: dict[str, gast.AST]) -> set[str]:
    """The functions of a group less those that another one calls, which are checked with what that one gives them."""
    calls = {name: set(_called(name, node)) & group.keys() - {name} for name, node in group.items()}
    called = set().union(*calls.values())
    outermost, reached = set(), set()
    for name in sorted(group, key=called.__contains__):
        if name not in reached:
            outermost.add(name)
            pending = {name}
            while pending:
                reached |= pending
                pending = set().union(*map(calls.__getitem__, pending)) - reached
    return outermost


def _called(name: str, function: gast.AST) -> Iterator[str]:
    """The qualified names that the calls in a function may stand for."""
    for callee in (node.func for node in gast.walk(function) if isinstance(node, gast.Call)):
        if isinstance(callee, gast.Name):
            yield from (callee.id, f"{name}.{callee.id}")
        elif isinstance(callee, gast.Attribute) and getattr(callee.value, "id", "") in ("self", "cls"):
            yield f"{name.rpartition('.')[0]}.{callee.attr}"
