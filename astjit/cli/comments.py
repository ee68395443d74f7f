"""Logical lines, and the `# astjit: ignore` comments on them."""

import io
import re
import tokenize
from collections.abc import Iterator

_IGNORE = re.compile(r"#\s*astjit:\s*ignore(?P<file>-file)?(?![\w-])\s*(?:\[(?P<codes>[^\]]*)\])?")
_BETWEEN_STATEMENTS = (tokenize.NL, tokenize.INDENT, tokenize.DEDENT)


def logical_lines(text: str) -> Iterator[tuple[range, list[str]]]:
    """The physical lines and the comments of each logical line. A comment on a line of its own counts as one."""
    first, comments = 0, []
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if token.type == tokenize.COMMENT and not first:
            yield range(token.start[0], token.start[0] + 1), [token.string]
        elif token.type == tokenize.COMMENT:
            comments.append(token.string)
        elif token.type == tokenize.NEWLINE and first:
            yield range(first, token.start[0] + 1), comments
            first, comments = 0, []
        elif not first and token.type not in (*_BETWEEN_STATEMENTS, tokenize.NEWLINE):
            first = token.start[0]


class IgnoreComments:
    def __init__(self, text: str) -> None:
        self._codes: dict[int, set[str]] = {}  # by line, with 0 for the whole file and "*" for every code
        for lines, comments in logical_lines(text) if _IGNORE.search(text) else ():
            for match in _IGNORE.finditer(" ".join(comments)):
                codes = ["*"] if match["codes"] is None else re.findall(r"\w+", match["codes"].upper())
                for line in [0] if match["file"] else lines:
                    self._codes.setdefault(line, set()).update(codes)

    def ignores(self, line: int, code: str) -> bool:
        return any(self._codes.get(place, set()) & {code, "*"} for place in (0, line))
