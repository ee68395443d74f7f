"""A graph's steps as SVG: rows from top to bottom, each step below all that it depends on."""

import itertools
import os
from collections import defaultdict
from collections.abc import Sequence
from html import escape

from astjit.diagnostics.render import printable
from astjit.explanation.report import Box

MOST_STEPS = 300
_WIDTH, _HEIGHT, _COLUMN, _ROW, _MARGIN = 176, 38, 196, 58, 12
_LETTERS = 24


def svg(steps: Sequence[Box]) -> str:
    steps = steps[:MOST_STEPS]
    rows = _rows(steps)
    columns = _columns(steps, rows)
    places = [(_MARGIN + columns[index, row] * _COLUMN, _MARGIN + row * _ROW) for index, row in enumerate(rows)]
    edges = [_edge(source, index, rows, columns) for index, step in enumerate(steps) for source in step.after]
    boxes = [_box(step, *place) for step, place in zip(steps, places)]
    width = max(columns.values(), default=0) * _COLUMN + _WIDTH + 2 * _MARGIN
    height = max(rows, default=0) * _ROW + _HEIGHT + 2 * _MARGIN
    content = "".join(edges + boxes)
    return f'<svg role="img" aria-label="The recorded graph" width="{width}" height="{height}">{content}</svg>'


def _rows(steps: Sequence[Box]) -> list[int]:
    rows: list[int] = []
    users = defaultdict(list)
    for index, step in enumerate(steps):
        rows.append(max((rows[source] + 1 for source in step.after), default=0))
        for source in step.after:
            users[source].append(index)
    for index in reversed(range(len(steps))):  # inputs and what is made from them move down to their first use
        rows[index] = min((rows[user] - 1 for user in users[index]), default=rows[index])
    return rows


def _columns(steps: Sequence[Box], rows: list[int]) -> dict[tuple[int, int], int]:
    """By step and row. A result keeps a free column down to its last use, so that no edge runs behind a box."""
    last_use = {source: 0 for step in steps for source in step.after}
    for index, step in enumerate(steps):
        last_use.update({source: max(last_use[source], rows[index]) for source in step.after})
    columns: dict[tuple[int, int], int] = {}
    for row in range(max(rows, default=0) + 1):
        boxes = [index for index in range(len(steps)) if rows[index] == row]
        passing = [index for index, last in last_use.items() if rows[index] < row < last]
        wishes = {index: columns[index, row - 1] for index in passing}
        wishes |= {
            index: min((columns[source, row - 1] for source in steps[index].after), default=0) for index in boxes
        }
        taken: set[int] = set()
        for index in sorted(wishes, key=lambda index: (wishes[index], index in passing)):
            columns[index, row] = next(column for column in itertools.count(wishes[index]) if column not in taken)
            taken.add(columns[index, row])
    return columns


def _edge(source: int, target: int, rows: list[int], columns: dict[tuple[int, int], int]) -> str:
    def centre(index: int, row: int) -> int:
        return _MARGIN + columns[index, row] * _COLUMN + _WIDTH // 2

    x = centre(source, rows[source])
    path = [f"M{x} {_MARGIN + rows[source] * _ROW + _HEIGHT}"]
    for row in range(rows[source] + 1, rows[target] + 1):
        previous, x, y = x, centre(target if row == rows[target] else source, row), _MARGIN + row * _ROW
        middle = y - (_ROW - _HEIGHT) // 2
        path.append(f"C{previous} {middle} {x} {middle} {x} {y}" + f"v{_HEIGHT}" * (row < rows[target]))
    return f'<path d="{"".join(path)}"/>'


def _box(step: Box, x: int, y: int) -> str:
    def short(words: str) -> str:
        return escape(printable(words if len(words) <= _LETTERS else f"{words[: _LETTERS - 1]}…"))

    place = step.location and f"{os.path.basename(step.location.path)}:{step.location.line}"
    title = "\n".join(printable(part) for part in (step.label, step.type, step.fate and step.fate.value, place) if part)
    return (
        f'<g class="{step.fate.name.lower() if step.fate else "plain"}" transform="translate({x} {y})">'
        f'<title>{escape(title)}</title><rect width="{_WIDTH}" height="{_HEIGHT}" rx="6"/>'
        f'<text x="{_WIDTH // 2}" y="{16 if step.type else 23}">{short(step.label)}</text>'
        f'<text class="type" x="{_WIDTH // 2}" y="30">{short(step.type)}</text></g>'
    )
