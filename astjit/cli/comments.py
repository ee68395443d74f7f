"""Logical lines, and the `# astjit: ignore` comments on them."""

import io
import re
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass, field

from astjit.diagnostics.diagnostic import Diagnostic, Location

_IGNORE = re.compile(r"#\s*astjit:\s*ignore(?P<file>-file)?(?![\w-])\s*(?:\[(?P<codes>[^\]]*)\])?")
_BETWEEN_STATEMENTS = (tokenize.NL, tokenize.INDENT, tokenize.DEDENT)


def logical_lines(text: str) -> Iterator[tuple[range, list[tokenize.TokenInfo]]]:
    """The physical lines and the comments of each logical line. A comment on a line of its own counts as one."""
    first, comments = 0, []
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if token.type == tokenize.COMMENT and not first:
            yield range(token.start[0], token.start[0] + 1), [token]
        elif token.type == tokenize.COMMENT:
            comments.append(token)
        elif token.type == tokenize.NEWLINE and first:
            yield range(first, token.start[0] + 1), comments
            first, comments = 0, []
        elif not first and token.type not in (*_BETWEEN_STATEMENTS, tokenize.NEWLINE):
            first = token.start[0]


@dataclass
class _Ignore:
    location: Location
    lines: range | None  # None for the whole file
    codes: list[str]  # "*" for every code
    used: set[str] = field(default_factory=set)


class IgnoreComments:
    """The ignore comments of a file, which remember what they have left out."""

    def __init__(self, path: str, text: str) -> None:
        self._comments: list[_Ignore] = []
        for lines, comments in logical_lines(text) if _IGNORE.search(text) else ():
            for comment in comments:
                line, column = comment.start
                for match in _IGNORE.finditer(comment.string):
                    codes = ["*"] if match["codes"] is None else re.findall(r"\w+", match["codes"].upper())
                    location = Location(path, line, column + match.start() + 1, column + match.end() + 1)
                    self._comments.append(_Ignore(location, None if match["file"] else lines, codes))

    def ignores(self, finding: Diagnostic) -> bool:
        is_ignored = False
        for comment in self._comments:
            if comment.lines is None or finding.location.line in comment.lines:
                matching = {finding.code, "*"}.intersection(comment.codes)
                comment.used |= matching
                is_ignored |= bool(matching)
        return is_ignored

    def unused(self) -> Iterator[Diagnostic]:
        """A note for each comment that has left out no finding, or none of one of its codes."""
        for comment in self._comments:
            idle = [code for code in comment.codes if code not in comment.used]
            if idle or not comment.codes:
                what = "nothing is" if idle in ([], ["*"]) else f"no {' or '.join(idle)} is"
                message = f"unused ignore comment: {what} found {'here' if comment.lines else 'in this file'}"
                yield Diagnostic("AJ003", message, comment.location, severity="note")
