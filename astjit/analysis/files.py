"""Reading a source file or a notebook the way Python would, for the tools that do not import it."""

import ast
import os
import re
import stat
import warnings
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.util import decode_source

import gast

from astjit.analysis import notebooks
from astjit.analysis.structure import levels
from astjit.diagnostics.diagnostic import Diagnostic, Location, character_column

MAX_FILE_DEPTH = 1000
MAX_FILE_BYTES = 8 << 20
MAX_NOTEBOOK_BYTES = 256 << 20  # with its outputs
_NESTING = ("nested parentheses", "nested blocks", "levels of indentation")
_PYTHON_SUFFIXES = (".py", ".pyi", ".pyw")
_SHEBANG = re.compile(rb"#!.*\b(python|pypy|uv run)")


@dataclass(frozen=True)
class SourceText:
    """The Python in a file. That of a notebook is its code cells in order, each below a comment with its number."""

    text: str
    cells: dict[int, range] = field(default_factory=dict)  # the lines of each

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    def in_cell(self, location: Location) -> Location:
        """A place in the text as the user knows it: in a notebook, by its cell and the line in that."""
        for cell, lines in self.cells.items():
            if location.line in lines:
                return replace(location, cell=cell, line=lines.index(location.line) + 1)
        return location

    def name_of(self, line: int) -> str:
        """A line of the text in words: "line 7", or "cell 2, line 3"."""
        return self.in_cell(Location("", line)).line_in_words


@dataclass(frozen=True, kw_only=True)
class SourceFile(SourceText):
    tree: gast.Module


class Unreadable(Exception):
    """A file cannot be read, decoded or parsed. `line` is the text at the location, where there is any."""

    def __init__(self, code: str, message: str, location: Location, help: str = "", line: str = "") -> None:
        super().__init__(f"{location}: {message}")
        self.diagnostic = Diagnostic(code, message, location, help, "error")
        self.line = line


class NotPython(Unreadable):
    """A file, or a notebook, is in another language."""


def read(path: str) -> SourceFile:
    """Read and parse a file. Raises Unreadable for anything but valid Python within the limits."""
    source = read_text(path)
    trees = [_parsed(path, source, lines) for lines in source.cells.values() or [range(1, len(source.lines) + 1)]]
    module = ast.Module([statement for tree in trees for statement in tree.body], [])
    return SourceFile(source.text, source.cells, tree=gast.ast_to_gast(module))


def read_text(path: str) -> SourceText:
    """Read a file without parsing it. Raises Unreadable."""
    name = os.path.basename(path)
    if name.lower().endswith(".ipynb"):
        return _notebook(path)
    data = _bytes(path, MAX_FILE_BYTES + 1)
    if not name.lower().endswith(_PYTHON_SUFFIXES) and not _SHEBANG.match(data):
        help = "name a `.py` or `.ipynb` file, or a script whose `#!` line names Python"
        raise NotPython("AJ001", f"{name} is neither a Python file nor a notebook", Location(path, 1), help)
    _require_within(path, "file", len(data), MAX_FILE_BYTES)
    return SourceText(_decoded(path, data))


def _parsed(path: str, source: SourceText, lines: range) -> ast.Module:
    """The tree of some lines: all of a file, or one cell, which Python compiles apart from the others."""
    too_deep = Unreadable("AJ302", f"the file is nested too deeply (the limit is {MAX_FILE_DEPTH})", Location(path, 1))
    text = "\n" * (lines.start - 1) + "\n".join(source.lines[lines.start - 1 : lines.stop - 1])
    flags, tree = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT if source.cells else 0, None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text, "")  # given a path, Python would measure columns on what it reads from there
            if any(depth > MAX_FILE_DEPTH for depth, _ in enumerate(levels(tree), 1)):
                raise too_deep
            compile(tree, "", "exec", flags, dont_inherit=True)  # the parser alone accepts a stray `break`
        return tree
    except SyntaxError as error:
        code = "AJ302" if error.msg.startswith("too many") and error.msg.endswith(_NESTING) else "AJ002"
        number = min(max(error.lineno or 0, lines.start), lines[-1])
        line, column = source.lines[number - 1], max(error.offset or 0, 0)
        if tree and column:  # the parser counts characters, and the compiler bytes
            column = character_column(line, column - 1)
        location = source.in_cell(Location(path, number, column, column + 1))
        message = re.sub(r"(?<=line )\d+(?=\)?$)", lambda cited: str(int(cited[0]) - lines.start + 1), error.msg)
        raise Unreadable(code, message, location, line=line) from None
    except ValueError as error:  # a notebook's JSON can spell a null or half of a surrogate pair
        raise Unreadable("AJ002", str(error), source.in_cell(Location(path, lines.start))) from None
    except (RecursionError, MemoryError):
        raise too_deep from None


def _notebook(path: str) -> SourceText:
    data = _bytes(path, MAX_NOTEBOOK_BYTES + 1)
    _require_within(path, "notebook", len(data), MAX_NOTEBOOK_BYTES)
    try:
        cells = notebooks.code_cells(data)
    except notebooks.OtherLanguage as error:
        help = "name a notebook with a Python kernel"
        raise NotPython("AJ001", f"the notebook cannot be checked: {error}", Location(path, 1), help) from None
    except notebooks.Malformed as error:
        help = "open it in Jupyter and save it again"
        raise Unreadable("AJ001", f"the notebook is malformed: {error}", Location(path, 1), help) from None
    lines: list[str] = []
    spans = {}
    for number, cell in cells.items():
        lines.append(f"# %% cell {number}")
        spans[number] = range(len(lines) + 1, len(lines) + len(cell) + 1)
        lines += [*cell, ""]
    _require_within(path, "notebook's code", sum(map(len, lines)), MAX_FILE_BYTES)
    return SourceText("\n".join(lines), spans)


def _bytes(path: str, most: int) -> bytes:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise Unreadable("AJ001", "it is not a regular file", Location(path, 1), "name a Python file")
        with open(path, "rb") as file:
            return file.read(min(most, status.st_size))
    except OSError as error:
        message = f"the file cannot be read: {error.strerror}"
        raise Unreadable("AJ001", message, Location(path, 1), "check the path and its permissions") from None


def _require_within(path: str, what: str, size: int, limit: int) -> None:
    if size > limit:
        raise Unreadable("AJ302", f"the {what} is larger than {limit >> 20} MiB", Location(path, 1))


def _decoded(path: str, data: bytes) -> str:
    def unreadable(message: str, line: int = 1) -> Unreadable:
        return Unreadable("AJ001", message, Location(path, line))

    if b"\0" in data:
        raise unreadable("the file holds null bytes: it is binary, or UTF-16, which Python does not run")
    try:
        return decode_source(data)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise unreadable(f"the file is not valid {error.encoding}", line) from None
    except (SyntaxError, LookupError, UnicodeError) as error:
        raise unreadable(f"the file cannot be decoded: {error}") from None
