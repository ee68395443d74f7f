"""The passes for loops, and for everything else that iterates."""

from itertools import count
from typing import Any

import gast

from astjit.analysis.scopes import names_in
from astjit.transformers.base import Transformer, is_asynchronous
from astjit.transformers.rounds import end_rounds_with, state_at, suspends
from astjit.transformers.syntax import hook, is_generated, is_hook, place, statement


class Loops(Transformer):
    """Reports the names that a loop carries from round to round, so that it can be recorded as a cycle.

    `break`, `return` and `else` need no rewriting: each is one more path from the head, which either comes back to it
    or goes on to what follows. A list comprehension is a loop that appends.

    >>> show(Loops, "while x.max() > 1:\\n    x = x / 2\\nreturn x")
    rt.loop(0)
    while rt.head(0, (x := rt.carried(0, x))) and x.max() > 1:
        x = x / 2
    return x
    """

    name = "loops"

    def run(self, function: gast.FunctionDef) -> None:
        self.numbers = count()
        super().run(function)

    def visit_While(self, node: gast.While) -> Any:
        number, parts = next(self.numbers), [node.test, *node.body]
        head = self.head(node, number, parts)
        self.generic_visit(node)
        if head is None:
            return node
        node.test = place(gast.BoolOp(gast.And(), [head, node.test]), node.test)
        return [statement(hook("loop", number, *[True] * suspends(parts), at=node)), node]

    def visit_For(self, node: gast.For) -> gast.AST:
        number, parts = next(self.numbers), [node.target, *node.body]
        self.generic_visit(node)
        if self.head(node, number, parts):
            node.iter = hook("counted", number, node.iter, *[True] * suspends(parts), at=node.iter)
            end_rounds_with(node, lambda: statement(self.head(node, number, parts)))
        return node

    def visit_ListComp(self, node: gast.AST) -> gast.AST:
        self.generic_visit(node)
        if is_asynchronous(node) or names_in([node]).written:  # by `:=`, in a frame that its heads do not see
            return node
        is_lazy, numbers = isinstance(node, gast.GeneratorExp), [next(self.numbers) for _ in node.generators]
        for number, clause in zip(numbers, node.generators):
            clause.iter = hook("rounds", number, clause.iter, *[True] * is_lazy, at=clause.iter)
        if is_lazy:
            return node
        node.elt = hook("collect", node.lineno, node.elt, at=node.elt)
        return hook("collected", hook("collecting", node.lineno, at=node), node, at=node)

    visit_GeneratorExp = visit_ListComp

    def head(self, loop: gast.AST, number: int, cycle: list[gast.AST]) -> gast.Call | None:
        """The call between two rounds. None for a loop whose state is not all in local names."""
        carried = state_at(self.facts, self.facts.flow.heads[loop], cycle, "carried", number)
        return None if carried is None else hook("head", number, *carried, at=loop)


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
        elif not is_hook(node.iter, "counted", "rounds"):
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
