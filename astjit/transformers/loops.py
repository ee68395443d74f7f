"""The passes for loops, and for everything else that iterates."""

from typing import Any

import gast

from astjit.analysis.scopes import mangle, names_in, walk_scope
from astjit.transformers.base import Transformer
from astjit.transformers.syntax import hook, is_generated, is_hook, name, place, statement


class Loops(Transformer):
    """Reports the names that a loop carries at the head of each round, so that it can be recorded as a cycle.

    `break`, `continue`, `return` and `else` need no rewriting: each is one more path from the head, which either
    comes back to it or goes on to what follows.

    >>> show(Loops, "while x.max() > 1:\\n    x = x / 2\\nreturn x")
    rt.loop(0)
    while rt.head(0, (x := rt.carried(0, x))) and x.max() > 1:
        x = x / 2
    return x
    """

    name = "loops"

    def run(self, function: gast.FunctionDef) -> None:
        self.numbers = {loop: number for number, loop in enumerate(reversed(self.facts.flow.heads))}
        super().run(function)

    def visit_While(self, node: gast.While) -> Any:
        head = self.head(node, [node.test, *node.body])
        self.generic_visit(node)
        if head is None:
            return node
        node.test = place(gast.BoolOp(gast.And(), [head, node.test]), node.test)
        return [statement(hook("loop", self.numbers[node], at=node)), node]

    def visit_For(self, node: gast.For) -> gast.AST:
        head = self.head(node, [node.target, *node.body]) if isinstance(node.target, gast.Name) else None
        self.generic_visit(node)
        if head is not None and isinstance(node.iter, gast.Call):  # only a `range` can be counted by the graph
            node.iter = hook("counted", self.numbers[node], node.iter, at=node.iter)
            node.body.insert(0, statement(head))
        return node

    def head(self, loop: gast.AST, cycle: list[gast.AST]) -> gast.Call | None:
        """The call that starts each round. None for a loop whose state is not all in local names."""
        written = {local for local in names_in(cycle).written if not local.startswith("$")}
        suspends = any(isinstance(part, gast.Yield | gast.YieldFrom) for part in walk_scope(cycle))
        if suspends or not written <= self.facts.scope.local:
            return None
        liveness, point, number = self.facts.liveness, self.facts.flow.heads[loop], self.numbers[loop]
        carried = []
        for local in sorted(local for local in written if liveness.is_live(local, point)):
            if liveness.may_be_unbound(local, point):
                carried.append(hook("local", mangle(local, self.facts.class_name), at=loop))
            else:
                value = hook("carried", number, name(local, loop), at=loop)
                carried.append(place(gast.NamedExpr(name(local, loop, gast.Store), value), loop))
        return hook("head", number, *carried, at=loop)


class Iteration(Transformer):
    """Shows the recorder whatever is iterated or unpacked, so that it guards a list and records a tensor's rows.

    >>> show(Iteration, "[a, b] = pair\\nfor key, (low, high) in table:\\n    f(*rows, **options)")
    [a, b] = rt.iterable(pair)
    for key, (low, high) in rt.each(table, (None, (None, None))):
        f(*rt.iterable(rows), **rt.mapping(options))
    """

    name = "iteration"

    def visit_For(self, node: gast.AST) -> gast.AST:
        self.generic_visit(node)
        if (pattern := _pattern(node.target)) is not None:
            node.iter = hook("each", node.iter, pattern, at=node.iter)
        elif not is_hook(node.iter, "counted"):
            node.iter = hook("iterable", node.iter, at=node.iter)
        return node

    visit_comprehension = visit_For

    def visit_Assign(self, node: gast.Assign) -> gast.AST:
        self.generic_visit(node)
        patterns = [pattern for pattern in map(_pattern, node.targets) if pattern is not None]
        if not patterns or is_generated(node.value):
            return node
        if len(node.targets) > 1:
            node.value = hook("shared", node.value, at=node.value)
        elif any(isinstance(part, tuple) for part in patterns[0]):
            node.value = hook("unpacked", node.value, patterns[0], at=node.value)
        elif not isinstance(node.value, gast.Tuple):
            node.value = hook("iterable", node.value, at=node.value)
        return node

    def visit_withitem(self, node: gast.withitem) -> gast.AST:
        self.generic_visit(node)
        if _pattern(node.optional_vars) is not None:
            node.context_expr = hook("sharing", node.context_expr, at=node.context_expr)
        return node

    def visit_Starred(self, node: gast.Starred) -> gast.AST:
        self.generic_visit(node)
        if isinstance(node.ctx, gast.Load):
            node.value = hook("iterable", node.value, at=node.value)
        return node

    def visit_keyword(self, node: gast.keyword) -> gast.AST:
        self.generic_visit(node)
        if node.arg is None:
            node.value = hook("mapping", node.value, at=node.value)
        return node

    def visit_Dict(self, node: gast.Dict) -> gast.AST:
        self.generic_visit(node)
        node.values = [value if key else hook("mapping", value, at=value) for key, value in zip(node.keys, node.values)]
        return node


def _pattern(target: gast.AST | None) -> Any:
    """The nesting of an assignment's target: None for one place, `...` for a starred one, or a tuple of these."""
    if isinstance(target, gast.Tuple | gast.List):
        return tuple(map(_pattern, target.elts))
    return ... if isinstance(target, gast.Starred) else None
