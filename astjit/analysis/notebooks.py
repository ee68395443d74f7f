"""The code cells of a Jupyter notebook, as the Python that IPython runs for them."""

import ast
import json
import re
import textwrap
import tokenize
from collections.abc import Iterator
from typing import Any

_RUN_THEIR_CELL = ("%%capture", "%%debug", "%%prun", "%%time", "%%timeit")
_CELL_MAGIC = re.compile(r"\s*(%%\w*)")
_TARGETS = r"(?P<head>\s*(?:[\w.,*()\[\]'\"\s]+=\s*)?)"
_TIMED = re.compile(_TARGETS + r"%time\s+(?P<code>.+)")
_COMMAND = re.compile(_TARGETS + r"(?P<escape>[!%])(?P<rest>.*)", re.DOTALL)
_HELP = re.compile(r"(?P<head>\s*)(?:\?.*|[\w.*\[\]'\"-]+\?\??\s*)")
# In a cell of one line, IPython takes these for magics even without their `%`.
_AUTOMATIC = re.compile(r"(cat|cd|conda|cp|env|load_ext|ls|matplotlib|mkdir|mv|pip|rm|run|time|timeit) +[^=\s]")


class Malformed(ValueError):
    """The file is not a notebook of nbformat 4."""


class OtherLanguage(Malformed):
    """The notebook's kernel is not Python."""


def code_cells(data: bytes) -> dict[int, list[str]]:
    """The lines of Python in each code cell, by the cell's place among all cells, from 1. Raises Malformed."""
    try:
        notebook = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise Malformed(f"it is not valid JSON: {error}") from None
    if (version := _field(notebook, "nbformat")) != 4:
        raise Malformed("it has no `nbformat`" if version is None else f"its `nbformat` is {version!r:.20}, not 4")
    language = _field(notebook, "metadata", "kernelspec", "language")
    language = language or _field(notebook, "metadata", "language_info", "name") or "python"
    if "python" not in str(language).lower():
        raise OtherLanguage(f"its language is {language!r:.40}, not Python")
    if not isinstance(cells := notebook.get("cells"), list):
        raise Malformed("it has no list of `cells`")
    sources = {number: _source(number, cell) for number, cell in enumerate(cells, 1)}
    return {number: _as_python(source) for number, source in sources.items() if source.strip()}


def _field(document: Any, *keys: str) -> Any:
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document


def _source(number: int, cell: Any) -> str:
    """The text of a code cell. It is empty for a cell of another type."""
    if not isinstance(kind := _field(cell, "cell_type"), str):
        raise Malformed(f"cell {number} has no `cell_type`")
    source = cell.get("source") if kind == "code" else ""
    parts = source if isinstance(source, list) else [source]
    if not all(isinstance(part, str) for part in parts):
        raise Malformed(f"the `source` of cell {number} is neither a string nor a list of strings")
    return "".join(parts)


def _as_python(source: str) -> list[str]:
    """A cell with a call in place of each of IPython's own forms. Every line keeps its number."""
    lines = re.split(r"\r\n?|\n", source.rstrip())
    first = next(index for index, line in enumerate(lines) if line.strip())
    if magic := _CELL_MAGIC.match(lines[first]):
        body = "\n".join(lines[first + 1 :]) if magic[1] in _RUN_THEIR_CELL else ""
        return [*lines[:first], f"# {lines[first].strip()}", *(_as_python(body) if body else ())]
    margin = lines[first].removesuffix(lines[first].lstrip())
    lines = [line.removeprefix(margin) for line in lines]
    if first == len(lines) - 1 and _AUTOMATIC.match(lines[first]) and not _is_python(lines[first]):
        lines[first] = f"%{lines[first]}"
    return list(_translated(lines))


def _translated(lines: list[str]) -> Iterator[str]:
    start = 0
    while start < len(lines):
        stop = start + 1
        if _COMMAND.fullmatch(lines[start]) or _HELP.fullmatch(lines[start]):
            while stop < len(lines) and lines[stop - 1].endswith("\\"):
                stop += 1
            if call := _call("".join(line.removesuffix("\\") for line in lines[start:stop])):
                yield from [call, *[""] * (stop - start - 1)]
                start = stop
                continue
        stop = _end_of_statement(lines, start)
        yield from lines[start:stop]
        start = stop


def _call(line: str) -> str:
    """The Python for a magic, a shell command or a request for help. It is empty if the line is none of them."""
    if (timed := _TIMED.fullmatch(line)) and _is_python(timed["head"] + timed["code"]):
        return timed["head"] + timed["code"]
    if asked := _HELP.fullmatch(line):
        return f"{asked['head']}get_ipython().run_line_magic('pinfo', {line.strip().strip('?')!r})"
    command = _COMMAND.fullmatch(line)
    if not command or not _is_python(f"{command['head']}None"):  # as in `print(end="!")`
        return ""
    if command["escape"] == "%":
        name, _, rest = command["rest"].partition(" ")
        return f"{command['head']}get_ipython().run_line_magic({name!r}, {rest!r})"
    return f"{command['head']}get_ipython().{'getoutput' if '=' in command['head'] else 'system'}({command['rest']!r})"


def _is_python(line: str) -> bool:
    try:
        ast.parse(textwrap.dedent(line))
    except (SyntaxError, ValueError):
        return False
    return True


def _end_of_statement(lines: list[str], start: int) -> int:
    """The index after the logical line that begins at `start`. Within it, `%` and `!` are Python's."""
    if lines[start].lstrip()[:1] in ("", "#"):
        return start + 1
    rest = (f"{lines[index]}\n" for index in range(start, len(lines)))
    try:
        ends = (token.end[0] for token in tokenize.generate_tokens(rest.__next__) if token.type == tokenize.NEWLINE)
        return start + next(ends, len(lines))
    except (tokenize.TokenError, SyntaxError, ValueError):  # the parser says what is wrong
        return len(lines)
