"""The control-flow graph of one function, with a point for each simple statement and each header.

It may hold paths that no run takes, and never lacks one: a `finally` block leads on to wherever any of its callers
was going, and every point in a `with` block may skip to its end.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import gast

from astjit.analysis.scopes import Names, names_in


@dataclass(eq=False)
class Point:
    """A node of the control-flow graph: one simple statement or header, and what it does to names."""

    index: int
    names: Names
    successors: list["Point"]
    on_error: "Point | None"  # where an exception goes, perhaps before the point has bound anything


@dataclass(frozen=True)
class Span:
    """Where a statement starts, what follows it, and the indices of all its points."""

    entry: Point
    after: Point
    indices: range


@dataclass
class ControlFlow:
    points: list[Point] = field(default_factory=list)  # later statements come first
    spans: dict[gast.AST, Span] = field(default_factory=dict)
    heads: dict[gast.AST, Point] = field(default_factory=dict)  # where each loop goes after a round
    entry: Point = field(init=False)

    def exits(self, statements: Sequence[gast.AST]) -> set[Point]:
        """The points that may follow a run of adjacent statements, if it raises nothing."""
        inside = range(self.spans[statements[-1]].indices.start, self.spans[statements[0]].indices.stop)
        return {after for index in inside for after in self.points[index].successors if after.index not in inside}


@dataclass(frozen=True)
class _Targets:
    """Where each way of leaving a statement goes."""

    on_return: Point
    on_error: Point | None = None
    on_break: Point | None = None
    on_continue: Point | None = None


def control_flow(function: gast.FunctionDef) -> ControlFlow:
    builder = _Builder()
    end = builder.point([], [], None)
    builder.flow.entry = builder.block(function.body, end, _Targets(on_return=end))
    return builder.flow


class _Builder:
    """Builds backwards: each method takes the point that follows a construct, and gives the construct's first."""

    def __init__(self) -> None:
        self.flow = ControlFlow()

    def point(self, parts: list[gast.AST | None], successors: Sequence[Point | None], on_error: Point | None) -> Point:
        made = Point(len(self.flow.points), names_in(filter(None, parts)), list(filter(None, successors)), on_error)
        self.flow.points.append(made)
        return made

    def block(self, statements: Sequence[gast.AST], after: Point, targets: _Targets) -> Point:
        for statement in reversed(statements):
            first = len(self.flow.points)
            build = getattr(self, f"build_{type(statement).__name__}", self.build_simple)
            entry = build(statement, after, targets)
            self.flow.spans[statement] = Span(entry, after, range(first, len(self.flow.points)))
            after = entry
        return after

    def build_simple(self, node: gast.AST, after: Point, targets: _Targets) -> Point:
        jumps = {gast.Return: targets.on_return, gast.Break: targets.on_break, gast.Continue: targets.on_continue}
        successor = None if isinstance(node, gast.Raise) else jumps.get(type(node), after)
        return self.point([node], [successor], targets.on_error)

    def build_If(self, node: gast.If, after: Point, targets: _Targets) -> Point:
        arms = [self.block(arm, after, targets) for arm in (node.orelse, node.body)]
        return self.point([node.test], arms, targets.on_error)

    def build_While(self, node: gast.While, after: Point, targets: _Targets) -> Point:
        otherwise = self.block(node.orelse, after, targets)
        head = self.flow.heads[node] = self.point([node.test], [otherwise], targets.on_error)
        head.successors.append(self.block(node.body, head, replace(targets, on_break=after, on_continue=head)))
        return head

    def build_For(self, node: gast.For, after: Point, targets: _Targets) -> Point:
        advance = self.point([], [self.block(node.orelse, after, targets)], targets.on_error)
        again = self.flow.heads[node] = self.point([], [advance], targets.on_error)
        body = self.block(node.body, again, replace(targets, on_break=after, on_continue=again))
        advance.successors.append(self.point([node.target], [body], targets.on_error))
        return self.point([node.iter], [advance], targets.on_error)

    def build_With(self, node: gast.With, after: Point, targets: _Targets) -> Point:
        swallow = self.point([], [after], targets.on_error)
        entry = self.block(node.body, after, replace(targets, on_error=swallow))
        for item in reversed(node.items):
            entry = self.point([item], [entry], swallow)
        return entry

    def build_Match(self, node: gast.Match, after: Point, targets: _Targets) -> Point:
        otherwise = after
        for case in reversed(node.cases):
            body = self.block(case.body, after, targets)
            otherwise = self.point([case.pattern, case.guard], [body, otherwise], targets.on_error)
        return self.point([node.subject], [otherwise], targets.on_error)

    def build_Try(self, node: gast.Try, after: Point, targets: _Targets) -> Point:
        if node.finalbody:
            onward = [after, targets.on_return, targets.on_break, targets.on_continue]
            after = self.block(node.finalbody, self.point([], onward, targets.on_error), targets)
            targets = _Targets(after, after, after, after)
        unmatched = targets.on_error
        for handler in reversed(node.handlers):
            # After one `except*` clause, the next may run too.
            done = after if isinstance(node, gast.Try) else self.point([], [after, unmatched], targets.on_error)
            bind = self.point([handler.name], [self.block(handler.body, done, targets)], targets.on_error)
            unmatched = self.point([handler.type], [bind, unmatched], targets.on_error)
        body = self.block(node.body, self.block(node.orelse, after, targets), replace(targets, on_error=unmatched))
        return self.point([], [body], None)

    build_TryStar = build_Try
