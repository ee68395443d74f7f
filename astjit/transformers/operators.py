"""The passes for operators and subscripts."""

from collections.abc import Collection
from typing import Any

import gast

from astjit.analysis.integers import is_integer
from astjit.transformers.base import Transformer
from astjit.transformers.syntax import hook, is_view, name, place, view

ARITHMETIC = {
    gast.Add: "add",
    gast.Sub: "sub",
    gast.Mult: "mul",
    gast.Div: "truediv",
    gast.FloorDiv: "floordiv",
    gast.Mod: "mod",
    gast.Pow: "pow",
    gast.MatMult: "matmul",
    gast.LShift: "lshift",
    gast.RShift: "rshift",
    gast.BitAnd: "and_",
    gast.BitOr: "or_",
    gast.BitXor: "xor",
}

# On integer tensors these can kill or hang the process, so even an eager statement has them checked.
_DANGEROUS = (gast.FloorDiv, gast.Mod, gast.Pow)


class Subscripts(Transformer):
    """Reads, writes and deletes items through a view of their container, which also checks a tensor's indices.

    >>> show(Subscripts, "y[0, 1:] = x[picks]")
    rt(y)[0, 1:] = rt(x)[picks]
    """

    name = "subscripts"
    reaches_eager_statements = True

    def visit_Subscript(self, node: gast.Subscript) -> gast.AST:
        self.generic_visit(node)
        if self.recorded or isinstance(node.ctx, gast.Store) or not _is_plain_index(node.slice, self.facts.integers):
            node.value = view(node.value, at=node)
        return node


class Operators(Transformer):
    """Applies each operator to a view of one operand, so that the recorder sees both before Paddle does.

    It also marks the other uses that look inside a value: formatting it, and hashing it as a key.

    >>> show(Operators, "y = x * 2 + -z\\ny += b ** 2\\nok = 0 < n <= 9")
    y = rt(rt(x) * 2) + -rt(z)
    y = rt.iadd(y, rt.pow(b, 2))
    ok = rt.chosen(rt.link(0) < rt.link(n) <= rt.link(9))
    """

    name = "operators"
    reaches_eager_statements = True

    def wants(self, op: gast.AST) -> bool:
        return self.recorded or isinstance(op, _DANGEROUS)

    def visit_BinOp(self, node: gast.BinOp) -> gast.AST:
        self.generic_visit(node)
        if not self.wants(node.op) or _is_literal(node) or (not self.recorded and _is_harmless(node.right)):
            return node
        if isinstance(node.op, _DANGEROUS):  # the tensor may be either operand
            return hook(ARITHMETIC[type(node.op)], node.left, node.right, at=node)
        node.left = view(node.left, at=node)
        return node

    def visit_UnaryOp(self, node: gast.UnaryOp) -> gast.AST:
        self.generic_visit(node)
        if self.recorded and not isinstance(node.op, gast.Not) and not _is_literal(node):
            node.operand = view(node.operand, at=node)
        return node

    def visit_AugAssign(self, node: gast.AugAssign) -> gast.AST:
        self.generic_visit(node)
        if not self.wants(node.op):
            return node
        if not isinstance(node.target, gast.Name):
            owner = node.target.value
            node.target.value = hook("updating", owner.args[0] if is_view(owner) else owner, at=node)
            return node
        function = "i" + ARITHMETIC[type(node.op)].rstrip("_")
        value = hook(function, name(node.target.id, node.target), node.value, at=node)
        return place(gast.Assign([node.target], value, None), node)

    def visit_Compare(self, node: gast.Compare) -> gast.AST:
        self.generic_visit(node)
        operands = [node.left, *node.comparators]
        is_identity = any(isinstance(op, gast.Is | gast.IsNot) for op in node.ops)
        if not self.recorded or (is_identity and any(map(_is_settled_by_type, operands)) and len(operands) == 2):
            return node
        if len(operands) == 2:
            return _compared(node)
        if is_identity:
            node.left = hook("unconverted", "a chain of comparisons with `is`", node.left, at=node)
            return node
        node.left, *node.comparators = (hook("link", operand, at=operand) for operand in operands)
        return hook("chosen", node, at=node)

    def visit_FormattedValue(self, node: gast.FormattedValue) -> gast.AST:
        self.generic_visit(node)
        node.value = hook("formatted", node.value, at=node.value) if self.recorded else node.value
        return node

    def visit_Dict(self, node: gast.Dict) -> gast.AST:
        self.generic_visit(node)
        node.keys = [self.key(key) for key in node.keys]
        return node

    def visit_Set(self, node: gast.Set) -> gast.AST:
        self.generic_visit(node)
        node.elts = [self.key(key) for key in node.elts]
        return node

    def visit_DictComp(self, node: gast.DictComp) -> gast.AST:
        node.key = self.key(self.generic_visit(node).key)
        return node

    def visit_SetComp(self, node: gast.SetComp) -> gast.AST:
        node.elt = self.key(self.generic_visit(node).elt)
        return node

    def key(self, node: Any) -> Any:
        if not self.recorded or node is None or _is_literal(node):
            return node
        if isinstance(node, gast.Starred):
            node.value = hook("keys", node.value, at=node)
            return node
        return hook("key", node, at=node)


def _compared(node: gast.Compare) -> gast.AST:
    """A comparison of two values. Python asks the right one about `in`, and neither about `is`."""
    (op,), (right,) = node.ops, node.comparators
    if isinstance(op, gast.Is | gast.IsNot):
        return hook("is_" if isinstance(op, gast.Is) else "is_not", node.left, right, at=node)
    if isinstance(op, gast.In | gast.NotIn):
        node.comparators = [view(right, at=node)]
    else:
        node.left = view(node.left, at=node)
    return node


def _is_plain_index(node: gast.AST, integers: Collection[str]) -> bool:
    """Whether it holds only slices, integers and literals, so that reading a tensor with it needs no check."""
    if isinstance(node, gast.Tuple):
        return all(not isinstance(item, gast.Tuple) and _is_plain_index(item, integers) for item in node.elts)
    if isinstance(node, gast.Slice) or is_integer(node, integers):
        return True
    return _is_literal(node) and type(getattr(node, "value", 0)) is not bool


def _is_harmless(node: gast.AST) -> bool:
    """Whether it is a literal divisor or exponent that no tensor can trap or hang on."""
    return isinstance(node, gast.Constant) and type(node.value) in (int, float) and 0 < node.value < 1 << 16


def _is_literal(node: gast.AST) -> bool:
    if isinstance(node, gast.BinOp):
        return _is_literal(node.left) and _is_literal(node.right)
    return _is_literal(node.operand) if isinstance(node, gast.UnaryOp) else isinstance(node, gast.Constant)


def _is_settled_by_type(node: gast.AST) -> bool:
    """Whether the guards on any value already tell if it is this one."""
    return isinstance(node, gast.Constant) or (isinstance(node, gast.Attribute) and node.attr == "UNBOUND")
