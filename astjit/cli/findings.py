"""What `astjit check` finds: the host work in converted functions and their helpers, and how serious it is there."""

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import replace

import gast

from astjit.analysis.codebase import Codebase
from astjit.analysis.entries import infer_converted
from astjit.analysis.files import Unreadable
from astjit.analysis.hostwork import HostWork
from astjit.analysis.inference.definitions import Converter
from astjit.analysis.inference.lattice import NONE, TENSOR, Array, single
from astjit.analysis.inference.project import Project
from astjit.analysis.inference.whole_program import Facts, Function
from astjit.analysis.splits import Division, Divisions
from astjit.analysis.survey import Entry, Survey
from astjit.cli.entry_points import Selection
from astjit.cli.settings import Settings
from astjit.cli.terminal import UsageError, shown, with_progress
from astjit.diagnostics.diagnostic import Diagnostic, Location
from astjit.transformers.rewriting import Unconvertible, check_convertible

_BITWISE = (gast.BitAnd, gast.BitOr, gast.BitXor, gast.LShift, gast.RShift)
_REPLACED_BY = {"AJ202": ("AJ401",), "AJ204": ("AJ402",), "AJ210": ("AJ202", "AJ401")}


class Checker:
    """Collects the findings of some files and functions.

    Those of their own entry points count wherever they are. The project's other entry points are followed too, if they
    may lead into the files, and their findings count only there.
    """

    def __init__(self, codebase: Codebase, settings: Settings) -> None:
        self.project = Project(codebase, presumes=True)
        self.failures: dict[str, Unreadable] = {}  # what stopped the check of a file
        self.analysed: set[gast.AST] = set()
        self._selection = Selection(self.project, settings)
        self._divisions = Divisions()
        self._whole: set[str] = set()
        self._given: set[str] = set()  # those, and the files of the functions that are asked for
        self._visited: set[tuple[Division, Converter, bool]] = set()
        self._obstacle = functools.cache(_obstacle)
        self._found: dict[tuple[str, int, str], Diagnostic] = {}

    def check(self, files: list[str], functions: list[tuple[str, str]]) -> None:
        """Check whole files, and functions given by their files and names. Raises UsageError."""
        given = list(dict.fromkeys([*files, *(path for path, _ in functions)]))
        self._whole, self._given = set(map(os.path.abspath, files)), set(map(os.path.abspath, given))
        self._selection.require_matches()
        for path, name in functions:
            with self._guard(path):
                self._selection.ask_for(path, name)
        survey = Survey(self.project, self._selection.is_named, self._guard)
        users = self.project.codebase.users_of(self._given)
        for path in with_progress([*given, *users], "Checking"):
            with self._guard(path):
                survey.search(self.project.load(path), users.get(path))
        for entry in survey.entries():
            with self._guard(entry.origin):
                self._follow(entry)

    def findings(self) -> list[Diagnostic]:
        """One finding for each line and code. A surer or graver one replaces the warning about the same work."""
        return [
            finding
            for (path, line, code), finding in self._found.items()
            if not any((path, line, other) in self._found for other in _REPLACED_BY.get(code, ()))
        ]

    @contextlib.contextmanager
    def _guard(self, path: str) -> Iterator[None]:
        """Go on after whatever stops the work on a file. That is a failure if the file was given."""
        location = Location(shown(path), 1)
        try:
            yield
        except UsageError:
            raise
        except Exception as error:
            if isinstance(error, Unreadable):
                failure = error
                failure.diagnostic = _in_file(error.diagnostic, location.path)
            elif isinstance(error, RecursionError):
                failure = Unreadable("AJ302", "the file and its imports are nested too deeply", location)
            else:
                failure = Unreadable("AJ901", f"astjit failed on this file: {error!r}", location)
            if os.path.abspath(path) in self._given:
                self.failures.setdefault(location.path, failure)

    def _follow(self, entry: Entry) -> None:
        """Report the host work of an entry point and its helpers: `anywhere`, or else only in the checked files."""
        function, how = entry.function, entry.how
        anywhere = entry.origin in self._whole or self._selection.is_asked_for(function)
        if not (anywhere or self._whole) or (function.eager and not how.to_static):
            return
        if not how.to_static and self._is_obstructed(function, "error", anywhere, inline=False):
            return
        severity = "error" if how.full_graph and not how.to_static else "warning"
        facts = infer_converted(function, how)
        pending = [self._divisions.of(facts) if facts else None]
        while pending:
            division = pending.pop()
            if division is None or (division, how, anywhere) in self._visited:
                continue
            self._visited.add((division, how, anywhere))
            facts = division.facts
            if anywhere or facts.path in self._whole:
                self.analysed.add(facts.node)
                for work in division.work:
                    self._report(_judged(work, facts, how, self.project.sources[facts.path].lines))
            for callee, inner in (pair for pairs in division.callees.values() for pair in pairs):
                if not self._is_obstructed(callee, severity, anywhere, inline=True):
                    pending.append(inner)

    def _is_obstructed(self, function: Function, severity: str, anywhere: bool, *, inline: bool) -> bool:
        found, path = self._obstacle(function.node, inline), function.outer.path
        if found and (anywhere or path in self._whole):
            line = self.project.sources[path].lines[found.line - 1]
            column = len(line) - len(line.lstrip()) + 1
            location = Location(shown(path), found.line, column, 0, function.qualified_name)
            message = f"{found}, so the function is not converted"
            self.analysed.add(function.node)
            self._report(Diagnostic(found.code, message, location, severity=severity))
        return found is not None

    def _report(self, diagnostic: Diagnostic) -> None:
        """Keep the gravest finding of a line and code, and of those the first in the line."""
        key = diagnostic.location.path, diagnostic.location.line, diagnostic.code
        rivals = [diagnostic, self._found.get(key, diagnostic)]
        self._found[key] = min(rivals, key=lambda one: (one.severity != "error", one.location.column, one.message))


def _in_file(diagnostic: Diagnostic, path: str) -> Diagnostic:
    return replace(diagnostic, location=replace(diagnostic.location, path=path))


def _obstacle(function: gast.AST, inline: bool) -> Unconvertible | None:
    try:
        if not isinstance(function, gast.Lambda):
            check_convertible(function, inline)
    except Unconvertible as obstacle:
        return obstacle
    return None


def _judged(work: HostWork, facts: Facts, how: Converter, lines: list[str]) -> Diagnostic:
    """The diagnostic for some host work, as serious as the function's converter makes it."""
    warning = work.diagnostic(shown(facts.path), facts.qualified_name, lines)
    if not how.full_graph or work.code == "AJ210":
        return warning
    if not how.to_static:
        return replace(warning, message=f"{work.message}; `full_graph=True` forbids that", severity="error")
    if "in_dynamic_mode" in facts.names.mentioned:  # inference followed the other arm
        return warning
    if work.code == "AJ204":
        message = "`to_static(full_graph=True)` makes this draw once, and every later call reuses it"
        return Diagnostic("AJ402", message, warning.location, severity="error")
    if work.code == "AJ202" and _crashes_static_mode(work.node, facts):
        message = "this array operand kills the process under `to_static(full_graph=True)`"
        return Diagnostic("AJ401", message, warning.location, severity="error")
    return warning


def _crashes_static_mode(node: gast.AST, facts: Facts) -> bool:
    """Whether a tensor is on the left and an array with axes on the right. The bitwise operators raise instead."""
    if isinstance(node, gast.Compare):
        left, right = node.left, node.comparators[0]
    elif isinstance(node, gast.BinOp | gast.AugAssign) and not isinstance(node.op, _BITWISE):
        left, right = (node.left, node.right) if isinstance(node, gast.BinOp) else (node, node.value)
    else:
        return False
    array = single(facts.types[right] - NONE)
    return facts.types[left] - NONE == TENSOR and isinstance(array, Array) and array.has_axes
