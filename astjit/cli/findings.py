"""What `astjit check` finds: the host work in converted functions and their helpers, and how serious it is there."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import gast

from astjit.analysis.entries import entries, infer_converted, targets
from astjit.analysis.hostwork import HostWork, host_work
from astjit.analysis.inference.definitions import Converter
from astjit.analysis.inference.lattice import NONE, TENSOR, Array, Made, single
from astjit.analysis.inference.program import Facts, Function, matched
from astjit.analysis.inference.project import Project
from astjit.cli.terminal import shown
from astjit.diagnostics.diagnostic import Diagnostic, Location
from astjit.transformers.pipeline import Unconvertible, check_convertible

_BITWISE = (gast.BitAnd, gast.BitOr, gast.BitXor, gast.LShift, gast.RShift)


class Checker:
    """Collects the findings of one file after another."""

    def __init__(self) -> None:
        self.project = Project(presumes=True)
        self._visited: set[tuple[Facts, Converter]] = set()
        self._obstacle = functools.cache(_obstacle)
        self._found: dict[tuple[str, int, str], Diagnostic] = {}

    def check(self, path: str) -> None:
        """Add the findings of a file's converted functions, and of all that they call. Raises Unreadable."""
        module = self.project.load(path)
        text = self.project.sources[module.path].text
        for function, how in entries(module, search="astjit" in text or "to_static" in text):
            self._follow(function, how)

    def findings(self) -> list[Diagnostic]:
        """One finding for each line and code. A hazard under `to_static` replaces the warning about the same work."""
        found, hazards = self._found, {"AJ202": "AJ401", "AJ204": "AJ402"}
        return [one for (path, line, code), one in found.items() if (path, line, hazards.get(code)) not in found]

    def _follow(self, function: Function, how: Converter) -> None:
        if not how.to_static and (function.eager or self._is_obstructed(function, "error", inline=False)):
            return
        pending = [infer_converted(function, how)]
        while pending:
            facts = pending.pop()
            if facts is None or (facts, how) in self._visited:
                continue
            self._visited.add((facts, how))
            for work in host_work(facts):
                self._report(_judged(work, facts, how, self.project.sources[facts.path].lines))
            pending += self._callees(facts, how)

    def _callees(self, facts: Facts, how: Converter) -> Iterator[Facts | None]:
        severity = "error" if how.full_graph and not how.to_static else "warning"
        for callee, arguments in list(facts.applications.values()):
            for function in targets(callee):
                if function.eager or self._is_obstructed(function, severity, inline=True):
                    continue
                if any(isinstance(atom, Made) for atom in callee):
                    yield infer_converted(function)
                else:
                    yield self.project.infer(function, matched(function, arguments))

    def _is_obstructed(self, function: Function, severity: str, *, inline: bool) -> bool:
        if found := self._obstacle(function.node, inline):
            line = self.project.sources[function.outer.path].lines[found.line - 1]
            column = len(line) - len(line.lstrip()) + 1
            location = Location(shown(function.outer.path), found.line, column, 0, function.qualified_name)
            message = f"{found}, so the function is not converted"
            self._report(Diagnostic(found.code, message, location, severity=severity))
        return found is not None

    def _report(self, diagnostic: Diagnostic) -> None:
        key = diagnostic.location.path, diagnostic.location.line, diagnostic.code
        if key not in self._found or (diagnostic.severity, self._found[key].severity) == ("error", "warning"):
            self._found[key] = diagnostic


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
