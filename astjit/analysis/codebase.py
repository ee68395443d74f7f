"""The files of a project, searched as text, so that only those which matter to a question are parsed."""

import ast
import os
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from astjit.analysis.files import Unreadable, read_text
from astjit.analysis.structure import first_line

_WORD = re.compile(r"\w+")
_IMPORT = re.compile(r"\bimport\b[ \t]*(\([^)]*\)|(?:.*\\\n)*.*)")
_RENAMING = re.compile(r"(\w+)\s+as\s+(\w+)")
_DOTTED = re.compile(r"\b(\w+)((?:\.\w+)+)")
_QUOTED = re.compile(r"[\"'](\w+)[\"']")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Codebase:
    """Some files, and the folders from which they import. `paths` is not read until a question needs it."""

    def __init__(self, paths: Iterable[str] = (), roots: Iterable[Path] = ()) -> None:
        self._listing = paths
        self._texts: dict[str, str] = {}
        self.roots = list(roots)

    @cached_property
    def paths(self) -> list[str]:
        return list(dict.fromkeys(map(os.path.abspath, self._listing)))

    def text(self, path: str) -> str:
        """The Python in a file. It is empty if the file cannot be read."""
        if path not in self._texts:
            try:
                self._texts[path] = read_text(path).text
            except Unreadable:
                self._texts[path] = ""
        return self._texts[path]

    @cached_property
    def class_files(self) -> dict[str, list[str]]:
        """For each name, the files that define a class of that name at their top level."""
        files: dict[str, list[str]] = {}
        for path in self.paths:
            for name in re.findall(r"\nclass\s+(\w+)", self.text(path)):
                files.setdefault(name, []).append(path)
        return files

    def users_of(self, used: Collection[str]) -> dict[str, set[int]]:
        """The code in other files that may reach what these define: the lines of its top-level statements, by file.

        A statement does if it mentions one of their names, or the name of another statement that does. Imports alone
        would not do, since a package's `__init__` leads from every file to every other.
        """
        if not (others := [path for path in self.paths if path not in used]):
            return {}
        outlines = [_Outline(path, self.text(path)) for path in others]
        statements = (statement for path in used for statement in _Outline(path, self.text(path)).statements)
        seen: set[str] = set()
        names = {name for statement in statements for name in statement.bound}
        while names:
            seen |= names
            names = {name for outline in outlines for name in outline.follow(names)} - seen
        return {outline.path: outline.reaching for outline in outlines if outline.reaching}


@dataclass(frozen=True)
class _Statement:
    lines: range
    bound: set[str]
    words: set[str]


class _Outline:
    """Which names the top-level statements of a file bind and mention."""

    def __init__(self, path: str, text: str) -> None:
        self.path = path
        self.text = text
        self.reaching: set[int] = set()

    def follow(self, foreign: set[str]) -> set[str]:
        """Mark the statements that reach these names of other files, and give the names that they bind in turn."""
        present = {name for name in foreign if name in self.text}
        names = present and present & self._visible
        if not names:
            return set()
        found = {new for old, new in _RENAMING.findall(self._imports) if old in names}
        names |= found
        while names:
            unmarked = (statement for statement in self.statements if statement.lines.start not in self.reaching)
            marked = [statement for statement in unmarked if statement.words & names]
            self.reaching.update(line for statement in marked for line in statement.lines)
            names = {name for statement in marked for name in statement.bound}
            found |= names
        return found

    @cached_property
    def _imports(self) -> str:
        return " ".join(_IMPORT.findall(self.text))

    @cached_property
    def _visible(self) -> set[str]:
        """The words that may stand for something of another file: imported, read from a module, or in a registry."""
        if "*" in self._imports.split():
            return set(_WORD.findall(self.text))
        words = set(_WORD.findall(self._imports))
        attributes = {name for head, rest in _DOTTED.findall(self.text) if head in words for name in rest.split(".")}
        has_registry = "register" in self.text or "create" in words | attributes
        return words.union(attributes, _QUOTED.findall(self.text) if has_registry else ())

    @cached_property
    def statements(self) -> list[_Statement]:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                body = ast.parse(self.text).body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return []
        lines, statements = self.text.split("\n"), []
        for node in body:
            if not isinstance(node, ast.Import | ast.ImportFrom):
                first = first_line(node)
                text = "\n".join(lines[first - 1 : node.end_lineno])
                span = range(first, (node.end_lineno or first) + 1)
                statements.append(_Statement(span, set(_bound(node)) - {"__all__"}, set(_WORD.findall(text))))
        return statements


def _bound(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _DEFINITIONS):
        yield node.name
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    else:
        for child in ast.iter_child_nodes(node):
            yield from _bound(child)
