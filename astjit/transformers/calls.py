"""The passes for calls."""

import gast

from astjit.transformers.base import Transformer
from astjit.transformers.syntax import hook, is_hook


class NumPyCalls(Transformer):
    """Sends each call that inference traces to NumPy straight to the definitions of NumPy's operations.

    With a definition it is a node of the graph; without one it is host work, reported in NumPy's terms.

    >>> show(NumPyCalls, "y = np.sqrt(n)")
    y = rt.numpy(np).sqrt(n)
    """

    name = "numpy"

    def visit_Call(self, node: gast.Call) -> gast.AST:
        self.generic_visit(node)
        if node in self.facts.numpy_calls and isinstance(node.func, gast.Attribute):
            node.func.value = hook("numpy", node.func.value, at=node.func)
        elif node in self.facts.numpy_calls:
            node.func = hook("call_numpy", node.func, at=node.func)
        return node


class Calls(Transformer):
    """Lets the run time choose each callee. The user's frame makes the call, so `super()` and tracebacks stay right.

    In a region the callee is a node, a model, or the callee's rewritten body. In an eager statement it is the callee
    compiled in its turn, or a Paddle function behind the operand check.

    >>> show(Calls, "y = head(x.sum(1), scale=2)")
    y = rt.call(head)(rt.on(x).sum(1), scale=2)
    """

    name = "calls"
    reaches_eager_statements = True

    def visit_Call(self, node: gast.Call) -> gast.AST:
        self.generic_visit(node)
        if isinstance(node.func, gast.Attribute) and self.recorded:
            if not is_hook(node.func.value, "numpy"):
                node.func.value = hook("on", node.func.value, at=node.func)
            return node
        if isinstance(node.func, gast.Attribute) and node.func.end_lineno != node.lineno:
            # CPython reports a chained method call at the method's name.
            node.lineno = node.func.end_lineno
            node.col_offset = max(node.func.end_col_offset - len(node.func.attr), 0)
        if not is_hook(node.func, "call_numpy"):
            node.func = hook("call", node.func, at=node)
        return node

    def visit_FunctionDef(self, node: gast.AST) -> gast.AST:
        self.generic_visit(node)
        node.decorator_list = [hook("call", decorator, at=decorator) for decorator in node.decorator_list]
        return node

    visit_AsyncFunctionDef = visit_FunctionDef
