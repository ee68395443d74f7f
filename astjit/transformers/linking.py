"""From a rewritten tree to a code object."""

import ast
from collections.abc import Mapping
from types import CodeType
from typing import Any

import gast

from astjit.analysis.source import FunctionSource
from astjit.transformers.syntax import OUTCOME

_PLACEHOLDER = "\0astjit "


class _ToPlaceholders(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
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
