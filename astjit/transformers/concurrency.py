"""The pass for the statements that a signal handler or another thread can reach into."""

import builtins
from collections.abc import Iterator
from typing import Any

import gast

from astjit.analysis.scopes import mangle, names_in
from astjit.transformers.base import Transformer
from astjit.transformers.syntax import hook, statement

# The errors of a mistaken call. Any other class could be that of a deadline.
_MISTAKES = (
    *(ArithmeticError, AssertionError, AttributeError, ImportError, LookupError, NameError, NotImplementedError),
    *(StopIteration, TypeError, ValueError),
)


class Concurrency(Transformer):
    """Marks what a graph cannot do on behalf of Python: catch an interruption, count for threads, or watch a flag.

    The recorder decides whether a marked statement must become Python control.

    >>> show(Concurrency, "try:\\n    while not job.done:\\n        x = f(x)\\nexcept TimeoutError:\\n    x = None")
    rt.protects(4)
    try:
        while not rt.polled(rt.polling(), job.done):
            x = f(x)
    except TimeoutError:
        rt.caught()
        x = None
    """

    name = "concurrency"

    def visit_Try(self, node: gast.Try) -> Any:
        is_watchful = node.finalbody or not all(_is_mistake(handler.type) for handler in node.handlers)
        protected = [*node.body, *node.handlers, *node.orelse] if node.finalbody else node.body
        marker = statement(hook("protects", protected[-1].end_lineno, at=node))
        self.generic_visit(node)
        for block in filter(None, (*(handler.body for handler in node.handlers), node.finalbody)):
            block.insert(0, statement(hook("caught", at=block[0])))
        return [marker, node] if is_watchful else node

    visit_TryStar = visit_Try

    def visit_With(self, node: gast.With) -> Any:
        managers = (item.context_expr for item in node.items if isinstance(item.context_expr, gast.Call))
        suppressed = [kind for manager in managers if _last_name(manager.func) == "suppress" for kind in manager.args]
        self.generic_visit(node)
        if all(map(_is_mistake, suppressed)):
            return node
        return [statement(hook("protects", node.end_lineno, at=node)), node]

    def visit_AugAssign(self, node: gast.AST) -> Any:
        used = names_in([node])
        shared = sorted((used.read & used.written) - self.facts.scope.local)
        stored = [mangle(name, self.facts.class_name) for name in shared if not name.startswith("$")]
        return [statement(hook("updates", *stored, at=node)), node] if stored else node

    visit_Assign = visit_AugAssign

    def visit_While(self, node: gast.AST) -> gast.AST:
        changing = names_in([node]).written
        if isinstance(node, gast.While):
            node.test = self.polled(node.test, changing, ends_if=False)
        for branch in _branches(node.body):
            if isinstance(branch.body[-1], gast.Break | gast.Return):
                branch.test = self.polled(branch.test, changing, ends_if=True)
        return self.generic_visit(node)

    visit_For = visit_While

    def polled(self, test: gast.AST, changing: set[str], ends_if: bool) -> gast.AST:
        """The test, with a hook around each part that the loop does not change and that alone can end it."""
        if isinstance(test, gast.UnaryOp) and isinstance(test.op, gast.Not):
            test.operand = self.polled(test.operand, changing, not ends_if)
        elif isinstance(test, gast.BoolOp) and isinstance(test.op, gast.Or) == ends_if:
            test.values = [self.polled(value, changing, ends_if) for value in test.values]
        else:
            sides = [test.left, *test.comparators] if isinstance(test, gast.Compare) else [test]
            places = [side for side in sides if not isinstance(side, gast.Constant)]
            roots = list(map(_root, places))
            if roots and None not in roots and changing.isdisjoint(roots):
                if not all(isinstance(place, gast.Name) for place in places):
                    return hook("polled", hook("polling", at=test), test, at=test)
                if len(roots) == 1 and roots[0] not in self.facts.scope.local:
                    return hook("polled", None, test, at=test)
        return test


def _last_name(node: gast.AST) -> str:
    return str(getattr(node, "attr", getattr(node, "id", "")))


def _is_mistake(kind: gast.AST | None) -> bool:
    if isinstance(kind, gast.Tuple):
        return all(map(_is_mistake, kind.elts))
    found = vars(builtins).get(kind.id) if isinstance(kind, gast.Name) else None
    return isinstance(found, type) and issubclass(found, _MISTAKES)


def _branches(statements: list[gast.AST]) -> Iterator[gast.If]:
    """The `if` statements of a loop's body that are in no inner loop."""
    for node in statements:
        if isinstance(node, gast.If):
            yield node
        if isinstance(node, gast.If | gast.With | gast.Try):
            yield from _branches([*node.body, *getattr(node, "orelse", ())])


def _root(place: gast.AST) -> str | None:
    """The name that `job.flags["stop"]` or `job.is_done()` starts from; None for any other kind of expression."""
    match place:
        case gast.Name(id=name) if not name.startswith("$"):
            return str(name)
        case gast.Attribute(value=owner) | gast.Subscript(value=owner, slice=gast.Constant()):
            return _root(owner)
        case gast.Call(func=function, args=arguments, keywords=[]):
            return _root(function) if all(isinstance(each, gast.Constant) for each in arguments) else None
    return None
