"""From a rewritten tree to a code object."""

import ast
from collections.abc import Mapping
from types import CodeType
from typing import Any

import gast

from astjit.analysis.source import FunctionSource
from astjit.transformers.syntax import OUTCOME, OUTCOME_PARTS, RUNTIME

_PLACEHOLDER = "\0astjit "


class _ToPlaceholders(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        """Spell `rt(x)` as `rt.__call__(x)`: a module, whose attributes Python reads fastest, cannot be called."""
        if isinstance(node.func, ast.Name) and node.func.id == RUNTIME:
            node.func = ast.copy_location(ast.Attribute(node.func, "__call__", ast.Load()), node.func)
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id in OUTCOME_PARTS:
            return ast.copy_location(ast.Constant(OUTCOME_PARTS.index(node.id)), node)
        if node.id.startswith("$") and node.id != OUTCOME:
            return ast.copy_location(ast.Constant(_PLACEHOLDER + node.id[1:]), node)
        return node


def compile_tree(source: FunctionSource, tree: gast.FunctionDef) -> CodeType:
    """Code with a placeholder constant for each generated name, ready for `link`."""
    return source.compile(_ToPlaceholders().visit(gast.gast_to_ast(tree)))


def link(code: CodeType, objects: Mapping[str, Any]) -> CodeType:
    """Put the run-time objects among the constants, where no `globals()`, `locals()` or closure shows them."""

    def linked(constant: Any) -> Any:
        if isinstance(constant, CodeType):
            return link(constant, objects)
        if isinstance(constant, str) and constant.startswith(_PLACEHOLDER):
            return objects[constant.removeprefix(_PLACEHOLDER)]
        return constant

    return code.replace(co_consts=tuple(map(linked, code.co_consts)))
