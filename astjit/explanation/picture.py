"""A graph's boxes as SVG: rows from top to bottom, each box below all that it depends on."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from html import escape

from astjit.diagnostics.render import printable
from astjit.explanation.profile import place
from astjit.explanation.report import Box

MOST_BOXES = 300
_WIDTH, _HEIGHT, _COLUMN, _ROW, _MARGIN = 176, 38, 196, 58, 12
_LETTERS = 24


def svg(boxes: Sequence[Box]) -> str:
    boxes = boxes[:MOST_BOXES]
    rows = _rows(boxes)
    columns = _columns(boxes, rows)
    corners = [(_MARGIN + columns[index, row] * _COLUMN, _MARGIN + row * _ROW) for index, row in enumerate(rows)]
    edges = [_edge(source, index, rows, columns) for index, box in enumerate(boxes) for source in box.after]
    shapes = [_box(box, *corner) for box, corner in zip(boxes, corners)]
    width = max(columns.values(), default=0) * _COLUMN + _WIDTH + 2 * _MARGIN
    height = max(rows, default=0) * _ROW + _HEIGHT + 2 * _MARGIN
    content = "".join(edges + shapes)
    return f'<svg role="img" aria-label="The recorded graph" width="{width}" height="{height}">{content}</svg>'


def _rows(boxes: Sequence[Box]) -> list[int]:
    rows: list[int] = []
    users = defaultdict(list)
    for index, box in enumerate(boxes):
        rows.append(max((rows[source] + 1 for source in box.after), default=0))
        for source in box.after:
            users[source].append(index)
    for index in reversed(range(len(boxes))):  # inputs and what is made from them move down to their first use
        rows[index] = min((rows[user] - 1 for user in users[index]), default=rows[index])
    return rows


def _columns(boxes: Sequence[Box], rows: list[int]) -> dict[tuple[int, int], int]:
    """The column of each box in each row. A result keeps one free down to its last use, so no edge is hidden."""
    last_use = {source: 0 for box in boxes for source in box.after}
    for index, box in enumerate(boxes):
        last_use.update({source: max(last_use[source], rows[index]) for source in box.after})
    columns: dict[tuple[int, int], int] = {}
    for row in range(max(rows, default=0) + 1):
        placed = [index for index in range(len(boxes)) if rows[index] == row]
        passing = [index for index, last in last_use.items() if rows[index] < row < last]
        wishes = {index: columns[index, row - 1] for index in passing}
        for index in placed:
            wishes[index] = min((columns[source, row - 1] for source in boxes[index].after), default=0)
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


def _box(box: Box, x: int, y: int) -> str:
    def short(words: str) -> str:
        return escape(printable(words if len(words) <= _LETTERS else f"{words[: _LETTERS - 1]}…"))

    line = box.location and place(box.location)
    parts = box.label, box.type, box.fate and box.fate.value, box.reason, box.layer, line
    title = "\n".join(printable(part) for part in parts if part)
    return (
        f'<g class="{box.fate.name.lower() if box.fate else "plain"}" transform="translate({x} {y})">'
        f'<title>{escape(title)}</title><rect width="{_WIDTH}" height="{_HEIGHT}" rx="6"/>'
        f'<text x="{_WIDTH // 2}" y="{16 if box.type else 23}">{short(box.label)}</text>'
        f'<text class="type" x="{_WIDTH // 2}" y="30">{short(box.type)}</text></g>'
    )
