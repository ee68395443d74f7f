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
    rt.protects(4, True)
    try:
        while not rt.polled(rt.polling(), job.done):
            x = f(x)
    except TimeoutError:
        rt.caught()
        x = None
    """

    name = "concurrency"

    def run(self, function: gast.FunctionDef) -> None:
        used = names_in(function.body)
        self.rebound = {name for name in used.written - self.facts.scope.local if not name.startswith("$")}
        self.updated = self.rebound & used.read
        super().run(function)

    def visit_Try(self, node: gast.Try) -> Any:
        has_handler = not all(_is_mistake(handler.type) for handler in node.handlers)
        protected = [*node.body, *node.handlers, *node.orelse] if node.finalbody else node.body
        marker = statement(hook("protects", protected[-1].end_lineno, has_handler, at=node))
        self.generic_visit(node)
        for block in filter(None, (*(handler.body for handler in node.handlers), node.finalbody)):
            block.insert(0, statement(hook("caught", at=block[0])))
        return [marker, node] if has_handler or node.finalbody else node

    visit_TryStar = visit_Try

    def visit_Assign(self, node: gast.AST) -> Any:
        """Mark an update of a shared name. It may take two statements, the first of which only fetches the value."""
        used = names_in([node])
        shared = used.written & (self.rebound if isinstance(node.value, gast.Constant) else self.updated)
        if isinstance(node.value, gast.Name):
            shared |= used.read & self.updated
        stored = [mangle(name, self.facts.class_name) for name in sorted(shared)]
        return [statement(hook("updates", *stored, at=node)), node] if stored else node

    visit_AugAssign = visit_Assign

    def visit_While(self, node: gast.AST) -> gast.AST:
        """Mark the tests by which a flag can end the loop."""
        poller = _Poller(names_in([node]).written, self.facts.scope.local)
        inside = list(_statements(node.body))
        branches = [each for each in inside if isinstance(each, gast.If)]
        if isinstance(node, gast.While):
            node.test = poller.mark(node.test, ends_if=False)
        for branch in branches:
            if any(isinstance(each, gast.Break | gast.Return | gast.Raise) for each in _statements([branch])):
                is_direct = isinstance(branch.body[-1], gast.Break | gast.Return)
                branch.test = poller.mark(branch.test, ends_if=True if is_direct else None)
        # What those tests read may have been set from a flag, as in `stop = job.stop` or `if job.stop: done = True`.
        for each in inside:
            if isinstance(each, gast.Assign | gast.If) and not poller.locals.isdisjoint(names_in([each]).written):
                field = "test" if isinstance(each, gast.If) else "value"
                setattr(each, field, poller.mark(getattr(each, field), ends_if=True))
        return self.generic_visit(node)

    visit_For = visit_While


class _Poller:
    """Marks the flags in the tests of one loop."""

    def __init__(self, changing: set[str], local: frozenset[str]) -> None:
        self.changing = changing
        self.local = local
        self.locals: set[str] = set()  # the loop's own variables that serve as flags

    def mark(self, test: gast.AST, ends_if: bool | None) -> gast.AST:
        """Mark the flags in a test. `ends_if` is the outcome that ends the loop, or None if others have a say."""
        if isinstance(test, gast.UnaryOp) and isinstance(test.op, gast.Not):
            test.operand = self.mark(test.operand, None if ends_if is None else not ends_if)
        elif isinstance(test, gast.BoolOp):
            each_ends_if = ends_if if isinstance(test.op, gast.Or) == ends_if else None
            test.values = [self.mark(value, each_ends_if) for value in test.values]
        elif isinstance(test, gast.Name) and test.id in self.changing:
            self.locals.add(test.id)
        else:
            sides = [test.left, *test.comparators] if isinstance(test, gast.Compare) else [test]
            places = [side for side in sides if not isinstance(side, gast.Constant)]
            roots = list(map(_root, places))
            if roots and None not in roots and self.changing.isdisjoint(roots):
                if len(places) == 1 and isinstance(places[0], gast.Name) and roots[0] not in self.local:
                    return hook("polled", None, test, at=test)
                return hook("polled", hook("polling", at=test), test, *[False] * (ends_if is None), at=test)
        return test


def _is_mistake(kind: gast.AST | None) -> bool:
    if isinstance(kind, gast.Tuple):
        return all(map(_is_mistake, kind.elts))
    found = vars(builtins).get(kind.id) if isinstance(kind, gast.Name) else None
    return isinstance(found, type) and issubclass(found, _MISTAKES)


def _statements(block: list[gast.AST]) -> Iterator[gast.AST]:
    """The statements of a loop's body that are in no inner loop."""
    for node in block:
        yield node
        if isinstance(node, gast.If | gast.With | gast.Try):
            yield from _statements([*node.body, *getattr(node, "orelse", ())])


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
