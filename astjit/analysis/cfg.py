"""The control-flow graph of one function, with a step for each simple statement and each header.

It may hold paths that no run takes, and never lacks one: a `finally` block leads on to wherever any of its callers
was going, and every step in a `with` block may skip to its end.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import gast

from astjit.analysis.scopes import Names, names_in


@dataclass(eq=False)
class Step:
    index: int
    names: Names
    successors: list[Step]
    on_error: Step | None  # where an exception goes, perhaps before the step has bound anything


@dataclass(frozen=True)
class Span:
    """Where a statement starts, and the indices of all its steps."""

    entry: Step
    indices: range


@dataclass
class ControlFlow:
    steps: list[Step] = field(default_factory=list)  # later statements come first
    spans: dict[gast.AST, Span] = field(default_factory=dict)
    heads: dict[gast.AST, Step] = field(default_factory=dict)  # each loop's test, or the binding of its target
    entry: Step = field(init=False)

    def exits(self, statements: Sequence[gast.AST]) -> set[Step]:
        """The steps that may follow a run of adjacent statements, if it raises nothing."""
        inside = range(self.spans[statements[-1]].indices.start, self.spans[statements[0]].indices.stop)
        return {after for index in inside for after in self.steps[index].successors if after.index not in inside}


@dataclass(frozen=True)
class _Targets:
    """Where each way of leaving a statement goes."""

    on_return: Step
    on_error: Step | None = None
    on_break: Step | None = None
    on_continue: Step | None = None


def control_flow(function: gast.FunctionDef) -> ControlFlow:
    builder = _Builder()
    end = builder.step([], [], None)
    builder.flow.entry = builder.block(function.body, end, _Targets(on_return=end))
    return builder.flow


class _Builder:
    """Builds backwards: each method takes the step that follows a construct, and gives the construct's first."""

    def __init__(self) -> None:
        self.flow = ControlFlow()

    def step(self, parts: Iterable[gast.AST | None], successors: Iterable[Step | None], on_error: Step | None) -> Step:
        made = Step(len(self.flow.steps), names_in(filter(None, parts)), list(filter(None, successors)), on_error)
        self.flow.steps.append(made)
        return made

    def block(self, statements: Sequence[gast.AST], after: Step, targets: _Targets) -> Step:
        for statement in reversed(statements):
            first = len(self.flow.steps)
            build = getattr(self, f"build_{type(statement).__name__}", self.build_simple)
            after = build(statement, after, targets)
            self.flow.spans[statement] = Span(after, range(first, len(self.flow.steps)))
        return after

    def build_simple(self, node: gast.AST, after: Step, targets: _Targets) -> Step:
        jumps = {gast.Return: targets.on_return, gast.Break: targets.on_break, gast.Continue: targets.on_continue}
        successor = None if isinstance(node, gast.Raise) else jumps.get(type(node), after)
        return self.step([node], [successor], targets.on_error)

    def build_If(self, node: gast.If, after: Step, targets: _Targets) -> Step:
        arms = [self.block(arm, after, targets) for arm in (node.orelse, node.body)]
        return self.step([node.test], arms, targets.on_error)

    def build_While(self, node: gast.While, after: Step, targets: _Targets) -> Step:
        head = self.flow.heads[node] = self.step(
            [node.test], [self.block(node.orelse, after, targets)], targets.on_error
        )
        head.successors.append(self.block(node.body, head, replace(targets, on_break=after, on_continue=head)))
        return head

    def build_For(self, node: gast.For, after: Step, targets: _Targets) -> Step:
        advance = self.step([], [self.block(node.orelse, after, targets)], targets.on_error)
        body = self.block(node.body, advance, replace(targets, on_break=after, on_continue=advance))
        self.flow.heads[node] = body
        advance.successors.append(self.step([node.target], [body], targets.on_error))
        return self.step([node.iter], [advance], targets.on_error)

    def build_With(self, node: gast.With, after: Step, targets: _Targets) -> Step:
        swallow = self.step([], [after], targets.on_error)
        entry = self.block(node.body, after, replace(targets, on_error=swallow))
        for item in reversed(node.items):
            entry = self.step([item], [entry], swallow)
        return entry

    def build_Match(self, node: gast.Match, after: Step, targets: _Targets) -> Step:
        otherwise = after
        for case in reversed(node.cases):
            body = self.block(case.body, after, targets)
            otherwise = self.step([case.pattern, case.guard], [body, otherwise], targets.on_error)
        return self.step([node.subject], [otherwise], targets.on_error)

    def build_Try(self, node: gast.Try, after: Step, targets: _Targets) -> Step:
        if node.finalbody:
            onward = [after, targets.on_return, targets.on_break, targets.on_continue]
            after = self.block(node.finalbody, self.step([], onward, targets.on_error), targets)
            targets = _Targets(after, after, after, after)
        unmatched = targets.on_error
        for handler in reversed(node.handlers):
            # After one `except*` clause, the next may run too.
            done = after if isinstance(node, gast.Try) else self.step([], [after, unmatched], targets.on_error)
            bind = self.step([handler.name], [self.block(handler.body, done, targets)], targets.on_error)
            unmatched = self.step([handler.type], [bind, unmatched], targets.on_error)
        body = self.block(node.body, self.block(node.orelse, after, targets), replace(targets, on_error=unmatched))
        return self.step([], [body], None)

    build_TryStar = build_Try
