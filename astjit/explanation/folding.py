"""Folding a large graph by Layer, so that each picture of it stays small."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from astjit.diagnostics.render import counted
from astjit.explanation.report import Box, Fate

MOST_UNFOLDED = 30
_MOST_IN_ONE = 0.9  # of the operations; a box that holds more shows nothing


class Folded(NamedTuple):
    """A picture in which some boxes stand for Layers, and the contents of each of those."""

    boxes: list[Box]
    layers: list[tuple[str, list[Box]]]


def fold(boxes: Sequence[Box]) -> Folded:
    """Fold at the deepest level of Layers that leaves few boxes, or else at the first that divides them at all."""
    if len(boxes) <= MOST_UNFOLDED:
        return Folded(list(boxes), [])
    boxes = _only(boxes, [at for at, box in enumerate(boxes) if not box.is_state])
    levels = [_runs(boxes, depth) for depth in range(1, max(box.layer.count(".") for box in boxes) + 2)]
    levels.append([("", [at]) for at in range(len(boxes))])
    operations = sum(box.fate is not None for box in boxes)
    dividing = [
        runs for runs in levels if all(len(members) <= max(1, _MOST_IN_ONE * operations) for _, members in runs)
    ]
    runs = next((runs for runs in reversed(dividing) if len(runs) <= MOST_UNFOLDED), dividing[0])
    home = {at: number for number, (_, members) in enumerate(runs) for at in members}
    folded = Folded([], [])
    for number, (layer, members) in enumerate(runs):
        after = tuple(sorted({home[source] for at in members for source in boxes[at].after} - {number}))
        box = replace(boxes[members[-1]], after=after)
        if len(members) > 1:
            fate = max((boxes[at].fate or Fate.SETTLED for at in members), key=list(Fate).index)
            box = Box(layer.removeprefix("self."), counted(len(members), "step"), after, fate)
            folded.layers.append((box.label, _only(boxes, members)))
        folded.boxes.append(box)
    return folded


def _runs(boxes: Sequence[Box], depth: int) -> list[tuple[str, list[int]]]:
    """The positions of the boxes, with neighbours together that lie in one Layer of that depth."""

    def layer_of(at: int) -> str | int:
        steps = boxes[at].layer.split(".")
        return ".".join(steps[:depth]) if boxes[at].layer and len(steps) >= depth else at

    return [(str(layer), list(members)) for layer, members in itertools.groupby(range(len(boxes)), layer_of)]


def _only(boxes: Sequence[Box], kept: list[int]) -> list[Box]:
    """The boxes at these positions, and the edges among them."""
    moved = {at: number for number, at in enumerate(kept)}
    return [replace(boxes[at], after=tuple(moved[each] for each in boxes[at].after if each in moved)) for at in kept]
