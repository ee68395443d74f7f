"""A diagnostic as a person reads it: code, place, the line with a caret, and help."""

import linecache
import unicodedata

from astjit.diagnostics.diagnostic import Diagnostic, Location

_WIDEST_EXCERPT = 160
_STYLES = {"error": "1;31", "warning": "1;33", "note": "1", "frame": "1;34", "help": "1;36"}


def text(diagnostic: Diagnostic, *, colour: bool = False, line: str | None = None) -> str:
    """Render a diagnostic. Its source `line` is read through linecache unless it is given."""

    def paint(style: str, words: str) -> str:
        return f"\x1b[{_STYLES[style]}m{words}\x1b[0m" if colour else words

    location = diagnostic.location
    gutter = " " * len(str(location.line))
    label = diagnostic.code + ("" if diagnostic.severity == "warning" else f" {diagnostic.severity}:")
    place = str(location) + (f" in {location.function}" if location.function else "")
    rows = [f"{paint(diagnostic.severity, label)} {printable(diagnostic.message)}"]
    rows.append(f"{gutter}{paint('frame', '-->')} {printable(place)}")
    if line is None:
        line = linecache.getline(location.path, location.line)
    if line.strip():
        before, marked, after = _excerpt(line.rstrip(), location)
        rows.append(f"{paint('frame', f'{location.line} |')} {before}{marked}{after}")
        carets = paint(diagnostic.severity, "^" * max(_width(marked), 1))
        rows.append(f"{gutter} {paint('frame', '|')} {' ' * _width(before)}{carets}")
    if words := advice(diagnostic):
        rows.append(f"{paint('help', 'help:')} {printable(words)}")
    return "\n".join(rows)


def advice(diagnostic: Diagnostic) -> str:
    """The diagnostic's own help, or else its rule's."""
    from astjit.diagnostics.rules import RULES  # a first call with nothing to report need not load them

    rule = RULES.get(diagnostic.code)
    return diagnostic.help or (rule.advice if rule else "")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def printable(words: str) -> str:
    """Spell out control characters, so that source text and paths cannot steer a terminal."""
    if words.isprintable():
        return words
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in words)


def _excerpt(line: str, location: Location) -> tuple[str, str, str]:
    """The line before, under and after the carets, each cut to a readable length."""
    start = location.column - 1 if location.column else len(line) - len(line.lstrip())
    end = location.end_column - 1 if location.column and location.end_column > location.column else len(line)
    parts = line[:start], line[start:end], line[end:]
    before, marked, after = (printable(part.replace("\t", "    ")) for part in parts)
    if len(before) > _WIDEST_EXCERPT:
        before = "..." + before[-_WIDEST_EXCERPT // 4 :]
    if len(marked) > _WIDEST_EXCERPT:
        return before, marked[:_WIDEST_EXCERPT], "..."
    return before, marked, after if len(after) <= _WIDEST_EXCERPT else after[: _WIDEST_EXCERPT // 4] + "..."


def _width(words: str) -> int:
    """How many cells of a terminal the text takes: two for a Chinese character, none for a combining mark."""
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in words)
