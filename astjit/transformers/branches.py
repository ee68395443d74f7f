"""The passes for everything that asks whether a value is true."""

import gast

from astjit.transformers.base import Transformer
from astjit.transformers.patterns import restate_patterns
from astjit.transformers.syntax import hook, is_hook


def condition(test: gast.AST) -> gast.AST:
    """The test, with each value whose truth decides it handed to the recorder."""
    if isinstance(test, gast.BoolOp):
        test.values = [condition(value) for value in test.values]
    elif isinstance(test, gast.UnaryOp) and isinstance(test.op, gast.Not):
        test.operand = condition(test.operand)
    elif not _is_plain_bool(test):
        return hook("truth", test, at=test)
    return test


def _is_plain_bool(node: gast.AST) -> bool:
    if isinstance(node, gast.Compare):
        return all(isinstance(op, gast.Is | gast.IsNot | gast.In | gast.NotIn) for op in node.ops)
    return isinstance(node, gast.Constant) or is_hook(node, "truth")


class Branches(Transformer):
    """Shows the recorder each condition of a branch, so that a tensor there becomes a node of the graph.

    The branch stays Python's. Only the arm that is taken is recorded; the other is an exit until a call takes it.

    >>> show(Branches, "if mask is not None and mask.any():\\n    x = x if keep else -x")
    if mask is not None and rt.truth(mask.any()):
        x = x if rt.truth(keep) else -x
    """

    name = "branches"

    def visit_If(self, node: gast.AST) -> gast.AST:
        self.generic_visit(node)
        node.test = condition(node.test)
        return node

    visit_IfExp = visit_While = visit_Assert = visit_If

    def visit_comprehension(self, node: gast.comprehension) -> gast.AST:
        self.generic_visit(node)
        node.ifs = [condition(test) for test in node.ifs]
        return node

    def visit_Match(self, node: gast.Match) -> gast.AST:
        self.generic_visit(node)
        for case in node.cases:
            case.guard = case.guard and condition(case.guard)
        restate_patterns(node)
        return node


class BooleanOperators(Transformer):
    """Shows the recorder each operand of `and`, `or` and `not`. Python still runs them, and so short-circuits.

    >>> show(BooleanOperators, "y = a and b or not c")
    y = rt.chosen(rt.tested(a) and rt.tested(b) or not rt.truth(c))
    """

    name = "booleans"

    def visit_BoolOp(self, node: gast.BoolOp) -> gast.AST:
        if _is_decided(node):
            return self.generic_visit(node)
        return hook("chosen", self.operand(node, is_last=True), at=node)

    def operand(self, node: gast.AST, is_last: bool) -> gast.AST:
        if isinstance(node, gast.BoolOp):
            last = node.values[-1]
            node.values = [self.operand(value, is_last and value is last) for value in node.values]
            return node
        node = self.visit(node)
        return node if is_last else hook("tested", node, at=node)

    def visit_UnaryOp(self, node: gast.UnaryOp) -> gast.AST:
        return self.generic_visit(condition(node) if isinstance(node.op, gast.Not) else node)


def _is_decided(node: gast.AST) -> bool:
    if isinstance(node, gast.BoolOp):
        return all(map(_is_decided, node.values))
    return (isinstance(node, gast.UnaryOp) and isinstance(node.op, gast.Not)) or _is_plain_bool(node)
