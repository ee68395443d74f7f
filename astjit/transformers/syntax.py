"""Building the nodes that passes insert, at the positions of the user's code.

Generated names start with `$`, so none can clash with a user's. Compilation turns them into constants of the code
object, and display gives them free spellings.
"""

from collections.abc import Iterable
from typing import Any

import gast

RUNTIME = "$rt"
OUTCOME = "$outcome"  # the one generated name that is a local variable
OUTCOME_PARTS = ("$EXIT", "$RESULT", "$OUTPUTS")  # each stands for its index in an outcome

_IN_TEMPLATES = {generated[1:]: generated for generated in (RUNTIME, OUTCOME, *OUTCOME_PARTS)}


def is_generated(node: gast.AST) -> bool:
    """Whether an expression is a generated name, or a call, attribute or item of one."""
    node = node.func if isinstance(node, gast.Call) else node
    return _is_generated_name(node.value if isinstance(node, gast.Attribute | gast.Subscript) else node)


def is_hook(node: gast.AST, *functions: str) -> bool:
    return isinstance(node, gast.Call) and is_generated(node) and getattr(node.func, "attr", None) in functions


def is_view(node: gast.AST) -> bool:
    return isinstance(node, gast.Call) and _is_generated_name(node.func)


def _is_generated_name(node: gast.AST) -> bool:
    return isinstance(node, gast.Name) and node.id.startswith("$")


def place(node: gast.AST, at: gast.AST) -> Any:
    """Put a node at the start of `at`. It stays on one line, or CPython would report a method call at the last."""
    node.lineno = node.end_lineno = at.lineno
    node.col_offset = at.col_offset
    node.end_col_offset = at.end_col_offset if at.end_lineno == at.lineno else at.col_offset
    return node


def name(identifier: str, at: gast.AST, context: type = gast.Load) -> gast.Name:
    return place(gast.Name(identifier, context(), None, None), at)


def names(identifiers: Iterable[str], at: gast.AST, context: type = gast.Load) -> gast.Tuple:
    return place(gast.Tuple([name(identifier, at, context) for identifier in identifiers], context()), at)


def constant(value: Any, at: gast.AST) -> gast.AST:
    """The expression for a value. A node, alone or in a tuple, stays as it is."""
    if isinstance(value, gast.AST):
        return value
    if isinstance(value, tuple):
        return place(gast.Tuple([constant(item, at) for item in value], gast.Load()), at)
    return place(gast.Constant(value, None), at)


def hook(function: str, *arguments: Any, at: gast.AST, owner: str = RUNTIME) -> gast.Call:
    """`rt.function(*arguments)`. An argument that is no node becomes a constant."""
    nodes = [constant(argument, at) for argument in arguments]
    return place(gast.Call(place(gast.Attribute(name(owner, at), function, gast.Load()), at), nodes, []), at)


def view(owner: gast.AST, at: gast.AST) -> gast.Call:
    """`rt(owner)`, which shows the run time the one attribute, subscript or operator that is applied to it."""
    return place(gast.Call(name(RUNTIME, at), [owner], []), at)


def statement(expression: gast.AST) -> gast.Expr:
    return place(gast.Expr(expression), expression)


def template(text: str, at: gast.AST, **holes: Any) -> list[gast.AST]:
    """Statements from text, where generated names have no `$` and each hole is a node or statements.

    >>> from astjit.transformers.display import unparse
    >>> user = gast.parse("total").body[0].value
    >>> print(unparse(template("outcome = rt.truth(operand)", user, operand=user)[0]))
    outcome = rt.truth(total)
    """

    class Fill(gast.NodeTransformer):
        def visit_Expr(self, node: gast.Expr) -> Any:
            filling = holes.get(getattr(node.value, "id", ""))
            return filling if isinstance(filling, list) else self.generic_visit(node)

        def visit_Name(self, node: gast.Name) -> gast.AST:
            node.id = _IN_TEMPLATES.get(node.id, node.id)
            return holes.get(node.id, node)

    module = gast.parse(text)
    for node in gast.walk(module):
        place(node, at)
    return Fill().visit(module).body
