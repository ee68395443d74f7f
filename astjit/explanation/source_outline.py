"""The functions and statements of a source file, found by line."""

import ast
import linecache
from collections.abc import Iterator


class Outline:
    """One file. It is empty if the file has no source, or was edited into something else meanwhile."""

    def __init__(self, path: str) -> None:
        self.lines = linecache.getlines(path)
        self.functions: dict[range, str] = {}  # the qualified name for the lines of each, decorators included
        self._statements: dict[int, ast.stmt] = {}
        try:
            self._visit(ast.parse("".join(self.lines)), "")
        except (SyntaxError, ValueError, RecursionError):
            self.functions.clear()

    def _visit(self, parent: ast.AST, prefix: str) -> None:
        for node in ast.iter_child_nodes(parent):
            inner = prefix
            if isinstance(node, ast.stmt):
                self._statements.update(dict.fromkeys(_span_of(node), node))
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef):
                name = prefix + getattr(node, "name", "<lambda>")
                inner = f"{name}."
                if not isinstance(node, ast.ClassDef):
                    self.functions.setdefault(_span_of(node), name)
            self._visit(node, inner)

    def function_at(self, line: int) -> range | None:
        """The lines of the innermost function around a line."""
        return min((span for span in self.functions if line in span), key=len, default=None)

    def name_at(self, line: int, function: str) -> str:
        """The qualified name of the function so called that stands around a line."""
        around = (name for span, name in self.functions.items() if line in span)
        return max((name for name in around if name.rpartition(".")[2] == function), key=len, default=function)

    def statement_at(self, line: int) -> ast.stmt | None:
        return self._statements.get(line)

    def header(self, statement: ast.stmt) -> Iterator[int]:
        """The lines of a statement that belong to no statement within it."""
        return (line for line in _span_of(statement) if self._statements[line] is statement)


def _span_of(node: ast.stmt | ast.expr) -> range:
    first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
    return range(first, (node.end_lineno or first) + 1)
