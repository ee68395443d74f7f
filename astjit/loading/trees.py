"""Building Python as a tree. Only astjit's own templates are ever parsed: what a file holds enters as a constant."""

import ast
import keyword
import math
import re
from collections.abc import Container, Mapping
from typing import Any

_LONGEST_NAME = 60


def node(data: Any) -> ast.expr:
    """The expression for plain data, which may have expressions in it."""
    match data:
        case ast.expr():
            return data
        case list():
            return ast.List([node(item) for item in data], ast.Load())
        case tuple():
            return ast.Tuple([node(item) for item in data], ast.Load())
        case slice():
            return ast.Slice(*(None if part is None else node(part) for part in (data.start, data.stop, data.step)))
        case float() if not math.isfinite(data):
            return expression("float(text)", text=repr(data))
        case None | int() | float() | complex() | str():
            return ast.Constant(data)
    raise TypeError(f"a {type(data).__name__} cannot be written in Python")


class _Filler(ast.NodeTransformer):
    def __init__(self, holes: Mapping[str, Any]) -> None:
        self.holes = holes

    def visit_Name(self, name: ast.Name) -> ast.expr:
        return node(self.holes[name.id]) if name.id in self.holes else name


def statement(template: str, /, **holes: Any) -> Any:
    """The statement of a template, with data or expressions in place of the names that `holes` has."""
    return _Filler(holes).visit(ast.parse(template).body[0])


def expression(template: str, /, **holes: Any) -> ast.expr:
    return statement(template, **holes).value


def identifier(text: str, taken: Container[str]) -> str:
    """A plain, public Python name that resembles the text, and is not taken."""
    stem = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:_LONGEST_NAME]
    stem = stem if stem[:1].isalpha() else f"x{stem}"
    name, count = stem, 0
    while name in taken or keyword.iskeyword(name):
        count += 1
        name = f"{stem}_{count}"
    return name
