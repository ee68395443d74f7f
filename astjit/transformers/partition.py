"""The pass that divides a function into regions and eager statements."""

import itertools
from collections.abc import Iterator, Sequence, Set

import gast

from astjit.analysis.scopes import mangle, names_in
from astjit.analysis.structure import FUNCTIONS, blocks_of, first_line, walk_scope
from astjit.transformers.base import RegionPlan, Transformer
from astjit.transformers.syntax import hook, name, names, statement, template

_WORK = (gast.Call, gast.BinOp, gast.UnaryOp, gast.Compare, gast.Subscript, gast.AugAssign)
_EXITS = {gast.Return: "return", gast.Break: "break", gast.Continue: "continue"}


class Partition(Transformer):
    """Makes each run of statements between eager ones a region, which stays in the user's frame.

    If a compiled variant fits, the names that are still needed come from it; if none does, the statements run and
    are recorded. A compound statement that holds an eager one stays Python control around regions.

    >>> show(Partition, "y = x * 2\\nprint(y)", eager_lines=[2])
    if outcome := region_0.replay(x):
        (y,) = outcome[OUTPUTS]
    else:
        with region_0.record() as (x,):
            y = x * 2
    print(y)
    """

    name = "partition"

    def run(self, function: gast.FunctionDef) -> None:
        if self.facts.inline:
            return
        self.eager: set[gast.AST] = set()
        self.is_whole = not self.find_eager(function.body)
        docstring = function.body[:1] if gast.get_docstring(function) else []
        function.body = docstring + self.divide(function.body[len(docstring) :])

    def find_eager(self, statements: Sequence[gast.AST]) -> bool:
        """Note which of the statements stay Python, and tell whether any does."""
        for node in statements:
            blocks = list(blocks_of(node))
            holds_eager = [self.find_eager(block) for block in blocks]
            if any(holds_eager) or self.has_eager_header(node, blocks):
                self.eager.add(node)
        return not self.eager.isdisjoint(statements)

    def has_eager_header(self, node: gast.AST, blocks: list[list[gast.AST]]) -> bool:
        header = list(walk_scope(_header(node))) if blocks else list(walk_scope([node]))
        if any(isinstance(part, gast.Yield | gast.YieldFrom | gast.ClassDef | gast.TypeAlias) for part in header):
            return True
        parts = [part for part in header if getattr(part, "lineno", None) and not isinstance(part, FUNCTIONS)]
        lines = {node.lineno}.union(*(range(part.lineno, part.end_lineno + 1) for part in parts))
        return any(line in self.facts.eager_lines for line in lines)

    def divide(self, statements: list[gast.AST]) -> list[gast.AST]:
        result = []
        for is_eager, group in itertools.groupby(statements, self.eager.__contains__):
            run = list(group)
            if is_eager:
                for block in (block for node in run for block in blocks_of(node)):
                    block[:] = self.divide(block)
            elif self.is_whole or any(isinstance(node, _WORK) for node in walk_scope(run)):
                run = self.region(run)
            result += run
        return result

    def region(self, run: list[gast.AST]) -> list[gast.AST]:
        """The statements that replay a run of the user's, or else run and record it."""
        scope, flow, liveness = self.facts.scope, self.facts.flow, self.facts.liveness
        at, used = run[0], names_in(run)
        entry, exits = flow.spans[at].entry, flow.exits(run) - {flow.points[0]}  # no name outlives the function's end
        mentioned = used.read | used.written
        # Closures made by other statements share the frame's cells, so there the cells are state, not locals.
        cells = mentioned & (scope.free if self.is_whole else scope.free | scope.captured) - {"__class__"}
        own = sorted(mentioned & scope.local - cells)
        inputs = [local for local in own if liveness.is_live(local, entry)]
        if self.is_whole:
            inputs, outputs = [local for local in inputs if local in scope.parameters], []
        else:
            needed = (local for local in own if any(liveness.is_live(local, point) for point in exits))
            outputs = sorted(used.written.intersection(needed) | used.deleted.intersection(inputs if exits else ()))

        unsure = [local for local in inputs if liveness.may_be_unbound(local, entry)]
        owner = f"$region_{len(self.facts.regions)}"
        self.facts.regions.append(self.plan(run, inputs, outputs, cells))

        def call(method: str, arguments: list[gast.AST]) -> gast.Call:
            closure = [template("lambda: cells", at, cells=names(sorted(cells), at))[0].value] if cells else []
            return hook(method, *arguments, *closure, at=at, owner=owner)

        marker = _MarkExits()
        body = [*_unbind(unsure, at), *marker.mark(run)]
        bound = names(inputs, at, gast.Store) if inputs else None
        record = template("with start as inputs: body", at, start=call("record", []), inputs=bound, body=body)
        self.facts.recordings.update(record)

        replay = call("replay", [hook("local", self.stored(n), at=at) if n in unsure else name(n, at) for n in inputs])
        unsure_after = [n for n in outputs if any(liveness.may_be_unbound(n, point) for point in exits)]
        resume = template("outputs = outcome[OUTPUTS]", at, outputs=names(outputs, at, gast.Store)) if outputs else []
        resume += _unbind(unsure_after, at) + _resume(marker.kinds, at)
        return template(_layout(resume), at, replay=replay, resume=resume, record=record)

    def plan(self, run: list[gast.AST], inputs: list[str], outputs: list[str], cells: Set[str]) -> RegionPlan:
        lines: dict[str, list[int]] = {output: [] for output in outputs}
        for node in walk_scope(run) if outputs else ():
            is_binding = isinstance(node, gast.Name) and isinstance(node.ctx, gast.Store)
            if is_binding and node.id in lines and hasattr(node, "lineno"):  # the name of `except ... as` has no line
                lines[node.id].append(node.lineno)
        return RegionPlan(
            range(first_line(run[0]), run[-1].end_lineno + 1),
            tuple(map(self.stored, inputs)),
            tuple(map(self.stored, outputs)),
            tuple(map(self.stored, sorted(cells))),
            tuple(sorted(map(self.stored, cells & names_in(run).written))),
            tuple(map(tuple, lines.values())),
        )

    def stored(self, local: str) -> str:
        return mangle(local, self.facts.class_name)


class _MarkExits(gast.NodeTransformer):
    """Tells the recorder how a region is left, and collects the possible ways."""

    def __init__(self) -> None:
        self.kinds: list[str] = []
        self.loop_depth = 0

    def mark(self, run: list[gast.AST]) -> list[gast.AST]:
        marked = self.generic_visit(gast.Module(list(run), [])).body
        if type(run[-1]) not in (*_EXITS, gast.Raise):
            # Reaching the end goes without saying, unless a `finally` or a manager may have called off another exit.
            if self.kinds and any(isinstance(node, gast.Try | gast.TryStar | gast.With) for node in walk_scope(run)):
                marked.append(statement(hook("leave", "next", at=run[-1])))
            self.kinds.append("next")
        return marked

    def visit(self, node: gast.AST) -> object:
        return node if isinstance(node, (*FUNCTIONS, gast.expr)) else super().visit(node)

    def visit_Return(self, node: gast.Return) -> gast.Return:
        self.kinds.append("return")
        node.value = hook("result", node.value, at=node)
        return node

    def visit_Break(self, node: gast.AST) -> list[gast.AST]:
        if self.loop_depth:
            return [node]
        self.kinds.append(kind := _EXITS[type(node)])
        return [statement(hook("leave", kind, at=node)), node]

    visit_Continue = visit_Break

    def visit_While(self, node: gast.AST) -> gast.AST:
        self.loop_depth += 1
        node.body = self.generic_visit(gast.Module(node.body, [])).body
        self.loop_depth -= 1
        node.orelse = self.generic_visit(gast.Module(node.orelse, [])).body
        return node

    visit_For = visit_While


def _layout(resume: list[gast.AST]) -> str:
    """The plainest template for a region, given the statements that follow its replay."""
    if not resume:
        return "if not (outcome := replay): record"
    if type(resume[-1]) in _EXITS:
        return "if outcome := replay: resume\nrecord"
    return "if outcome := replay: resume\nelse: record"


def _resume(kinds: list[str], at: gast.AST) -> list[gast.AST]:
    """Leave a replayed region the way that its statements would have."""
    ways = dict.fromkeys(kinds)
    result = []
    for kind in (kind for kind in ways if kind != "next"):
        action = "return outcome[RESULT]" if kind == "return" else kind
        result += template(action if len(ways) == 1 else f"if outcome[EXIT] == {kind!r}: {action}", at)
    return result


def _unbind(locals_: list[str], at: gast.AST) -> list[gast.AST]:
    text = "if local is rt.UNBOUND: del target"
    return [template(text, at, local=name(n, at), target=name(n, at, gast.Del))[0] for n in locals_]


def _header(node: gast.AST) -> Iterator[gast.AST]:
    """The parts of a compound statement that are in none of its blocks."""
    for child in gast.iter_child_nodes(node):
        if isinstance(child, gast.ExceptHandler | gast.match_case):
            yield from _header(child)
        elif not isinstance(child, gast.stmt):
            yield child
