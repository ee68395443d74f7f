"""Rewritten trees as text, for people. Code is always compiled from the tree."""

import ast
import contextlib

import gast


def unparse(tree: gast.AST) -> str:
    """Valid Python, with long lines wrapped where astor can do so faithfully."""
    plain = gast.gast_to_ast(tree)
    _spell_generated_names(plain)
    exact = ast.unparse(ast.fix_missing_locations(plain))
    if max(map(len, exact.splitlines()), default=0) <= 100:
        return exact
    with contextlib.suppress(Exception):  # astor predates `match`, `except*` and type parameters
        import astor

        wrapped = astor.to_source(ast.parse(exact)).strip()
        if ast.dump(ast.parse(wrapped)) == ast.dump(ast.parse(exact)):
            return wrapped
    return exact


def _spell_generated_names(tree: ast.AST) -> None:
    nodes = list(ast.walk(tree))
    taken = {getattr(node, field, None) for node in nodes for field in ("id", "arg", "name", "asname")}
    for node in nodes:
        if isinstance(node, ast.Name) and node.id.startswith("$"):
            node.id = node.id[1:]
            while node.id in taken:
                node.id += "_"
        elif isinstance(node, ast.FunctionDef) and node.name == "<lambda>":
            node.name = "lambda_"
