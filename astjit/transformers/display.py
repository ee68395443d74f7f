"""Rewritten trees as text, for people. Code is always compiled from the tree.

Ruff's formatter lays the text out. The user's comments are then put back, by pairing the statements of the text with
those of the tree, which know their lines.
"""

import ast
import re
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gast

from astjit.analysis.structure import first_line
from astjit.diagnostics.render import printable

_FORMAT = "format --isolated --no-cache --line-length 120 --config format.skip-magic-trailing-comma=true -".split()
CODING = re.compile(r"#.*coding[:=]")  # the text is not in the file's encoding


def unparse(tree: gast.AST, source: Sequence[str] = (), notes: Mapping[int, str] = {}) -> str:
    """Python that parses to the tree, with the comments and blank lines of `source`, the lines that it came from.

    Each of the `notes` becomes a comment above the statement that holds its line.
    """
    plain = ast.fix_missing_locations(gast.gast_to_ast(tree))
    hooks = set(filter(_is_hook, _statements(plain)))
    _spell_generated_names(plain)
    exact = ast.unparse(plain)
    try:
        text = _formatted(exact)
        pairs = zip(_statements(plain), _statements(ast.parse(text)))
    except (SyntaxError, MemoryError, RecursionError):  # it is nested more deeply than Python's parser allows
        return exact
    shown = sorted(((node, twin) for node, twin in pairs if node not in hooks), key=lambda pair: pair[1].lineno)
    return _with_comments(text, shown, source, notes)


def _statements(tree: ast.AST) -> list[Any]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]


def _is_hook(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(owner)))):
            return owner.startswith("$")
    return False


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


def _formatted(exact: str) -> str:
    """The text with its long lines broken, or as it came if Ruff is missing or refuses it."""
    try:
        from ruff.__main__ import find_ruff_bin

        done = subprocess.run([find_ruff_bin(), *_FORMAT], input=exact.encode(), capture_output=True, check=True)
    except (ImportError, OSError, subprocess.CalledProcessError):
        return exact
    text = done.stdout.decode().replace("\r\n", "\n").rstrip()
    lines, exact_lines = text.split("\n"), exact.split("\n")
    for right, tidied in reversed(list(zip(_strings(exact), _strings(text)))):
        if right.value.value != tidied.value.value:  # Ruff indents a docstring anew, which changes its value
            lines[tidied.lineno - 1 : tidied.end_lineno] = exact_lines[right.lineno - 1 : right.end_lineno]
    return "\n".join(lines)


def _strings(text: str) -> list[Any]:
    """The statements that are only a constant, such as docstrings, in the order of the text."""
    expressions = (node for node in _statements(ast.parse(text)) if isinstance(node, ast.Expr))
    return sorted((node for node in expressions if isinstance(node.value, ast.Constant)), key=first_line)


def _with_comments(text: str, shown: list[tuple[Any, Any]], source: Sequence[str], notes: Mapping[int, str]) -> str:
    """`shown` pairs each statement of the tree with its twin in the text, in the order of the text."""
    lines = text.split("\n")
    # A region's own statements come before the user's first one, and have its position.
    first = {(first_line(node), node.col_offset): twin for node, twin in reversed(shown)}
    last = {(first_line(node), node.col_offset): (node, twin) for node, twin in shown}
    above: dict[int, list[str]] = {}
    spaced = set()
    for (line, column), (node, twin) in last.items():
        if node.end_lineno > len(source):
            continue
        if not source[line - 1][:column].strip():
            gap = list(_gap_above(source, line))[::-1]
            above[first_line(twin)] = [comment for comment in gap if comment and not CODING.match(comment)]
            if "" in gap:
                spaced.add(first_line(first[line, column]))
        rest = source[node.end_lineno - 1].encode()[node.end_col_offset :].decode(errors="replace").strip()
        if rest.startswith("#") and not hasattr(node, "body") and not hasattr(node, "cases"):
            lines[twin.end_lineno - 1] += f"  {printable(rest)}"
    for line, note in sorted(notes.items()):
        _, twin = last[max(position for position in last if position[0] <= line)]
        above.setdefault(first_line(twin), []).append(f"# {note}")

    result: list[str] = []
    for number, code in enumerate(lines, 1):
        margin = code.removesuffix(code.lstrip())
        if number in spaced and result and result[-1].startswith(margin) and result[-1]:
            result.append("")
        result += [*(margin + printable(comment) for comment in above.get(number, ())), code]
    return "\n".join(result)


def _gap_above(source: Sequence[str], line: int) -> Iterator[str]:
    """The comments and blank lines right above a line, from there upwards."""
    for index in reversed(range(line - 1)):
        if (text := source[index].strip()) and not text.startswith("#"):
            return
        yield text
