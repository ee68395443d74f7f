"""Reading a source file the way Python would, for the tools that do not import it."""

import ast
import os
import stat
import warnings
from dataclasses import dataclass
from importlib.util import decode_source

import gast

from astjit.analysis.scopes import levels
from astjit.diagnostics.diagnostic import Diagnostic, Location

MAX_FILE_DEPTH = 1000
MAX_FILE_BYTES = 8 << 20
_NESTING = ("nested parentheses", "nested blocks", "levels of indentation")


@dataclass(frozen=True)
class SourceFile:
    text: str
    lines: list[str]
    tree: gast.Module


class Unreadable(Exception):
    """A file cannot be read, decoded or parsed."""

    def __init__(self, code: str, message: str, location: Location, help: str = "") -> None:
        super().__init__(f"{location}: {message}")
        self.diagnostic = Diagnostic(code, message, location, help, "error")


def read(path: str) -> SourceFile:
    """Read and parse a file. Raises Unreadable for anything but valid Python within the limits."""
    text = _decoded(path)
    too_deep = Unreadable("AJ302", f"the file is nested too deeply (the limit is {MAX_FILE_DEPTH})", Location(path, 1))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text, path)
            if any(depth > MAX_FILE_DEPTH for depth, _ in enumerate(levels(tree), 1)):
                raise too_deep
            compile(tree, path, "exec", dont_inherit=True)  # the parser alone accepts a stray `break` or `nonlocal`
        return SourceFile(text, text.split("\n"), gast.ast_to_gast(tree))
    except SyntaxError as error:
        code = "AJ302" if error.msg.startswith("too many") and error.msg.endswith(_NESTING) else "AJ002"
        column = max(error.offset or 0, 0)
        raise Unreadable(code, error.msg, Location(path, error.lineno or 1, column, column + 1)) from None
    except (RecursionError, MemoryError):
        raise too_deep from None


def _decoded(path: str) -> str:
    def unreadable(message: str, line: int = 1, help: str = "") -> Unreadable:
        return Unreadable("AJ001", message, Location(path, line), help)

    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise unreadable("it is not a regular file", help="name a Python file")
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        message = f"the file cannot be read: {error.strerror}"
        raise unreadable(message, help="check the path and its permissions") from None
    if len(data) > MAX_FILE_BYTES:
        raise Unreadable("AJ302", f"the file is larger than {MAX_FILE_BYTES >> 20} MiB", Location(path, 1))
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise unreadable("the file is UTF-16, which Python does not run")
    if b"\0" in data:
        raise unreadable("the file is binary: it holds null bytes")
    try:
        return decode_source(data)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise unreadable(f"the file is not valid {error.encoding}", line) from None
    except (SyntaxError, LookupError, UnicodeError) as error:
        raise unreadable(f"the file cannot be decoded: {error}") from None
