"""The functions that `FILE:FUNCTION` names, on the command line and in the setting `entry-points`."""

import contextlib
import difflib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

import gast

from astjit.analysis.files import Unreadable
from astjit.analysis.inference.project import Project
from astjit.analysis.inference.whole_program import Function
from astjit.cli.settings import Settings
from astjit.cli.terminal import UsageError, shown

_DEFINITIONS = (gast.FunctionDef, gast.AsyncFunctionDef)


@dataclass(frozen=True)
class Definition:
    """A function in a file's tree, with the scopes around it."""

    node: gast.FunctionDef
    enclosing: tuple[gast.AST, ...]  # classes and functions

    @property
    def name(self) -> str:
        return ".".join(scope.name for scope in (*self.enclosing, self.node))

    @property
    def outer_functions(self) -> list[gast.AST]:
        return [scope for scope in self.enclosing if isinstance(scope, _DEFINITIONS)]


def definitions_in(node: gast.AST, enclosing: tuple[gast.AST, ...] = ()) -> Iterator[Definition]:
    """Every function below a node, at any depth."""
    for label in ("body", "handlers", "cases", "orelse", "finalbody"):
        for child in getattr(node, label, []):
            if isinstance(child, _DEFINITIONS):
                yield Definition(child, enclosing)
            opens_scope = isinstance(child, (*_DEFINITIONS, gast.ClassDef))
            yield from definitions_in(child, (*enclosing, child) if opens_scope else enclosing)


def split(target: str) -> tuple[str, str]:
    """The path and the function's name, if any, in an argument. A path may have a colon of its own."""
    path, colon, name = target.rpartition(":")
    if not colon or os.path.lexists(target) or not (os.path.exists(path) or re.fullmatch(r"[\w.*?]+", name)):
        return target, ""
    if os.path.isdir(path) or not path or not name:
        raise UsageError(f"{target}: name a function as FILE:FUNCTION, as in model.py:Net.forward")
    return path, name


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
        if not (names := _named(functions, wanted, path)):
            close = difflib.get_close_matches(wanted, functions, 1)
            hint = f"; did you mean {close[0]}?" if close and close != [wanted] else ""
            raise UsageError(f"{path}: there is no function {wanted}{hint}")
        self._asked_for.update((os.path.abspath(path), name) for name in names)

    def is_asked_for(self, function: Function) -> bool:
        return (function.outer.path, function.qualified_name) in self._asked_for

    def is_named(self, function: Function) -> bool:
        """Whether the command line or the settings name it."""
        path, settings = function.outer.path, self._settings
        if path not in self._configured:
            wanted = [name for pattern, name in settings.entry_points if settings.matches(path, pattern)]
            self._configured[path] = {one for name in wanted for one in _named(self._functions(path), name, path)}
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
            return word in text and bool(_named(self._functions(path), wanted, path))
        return True

    def _functions(self, path: str) -> dict[str, gast.AST]:
        return {one.name: one.node for one in definitions_in(self._project.load(path).node)}


def _named(functions: dict[str, gast.AST], wanted: str, path: str) -> set[str]:
    """A function by its qualified name or by the end of that, the methods of a class, or all that a pattern matches."""
    if wanted in functions:
        return {wanted}
    group = [name for name in functions if fnmatchcase(name, wanted) or name.rpartition(".")[0] == wanted]
    if group:
        special = [name for name in group if name.endswith("__") and not name.endswith(".__call__")]
        return _outermost({name: functions[name] for name in group if name not in special or wanted.endswith("__")})
    if len(ending := {name for name in functions if name.endswith(f".{wanted}")}) > 1:
        raise UsageError(f"{shown(path)}: {wanted} may be any of {', '.join(sorted(ending))}")
    return ending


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
