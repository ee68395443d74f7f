"""Has routines write their results where a concatenation of channels would copy them to.

Such a routine gives a *home*: a tensor of the whole concatenation's shape, of which it has filled its own channels.
The `concat` names the `homes` of its operands, and the schedule makes them all one buffer.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from astjit.ir.graph import Node, Value
from astjit.ir.sizes import Shape
from astjit.targets.cpu.routines.editor import Editor, View


class _Place(NamedTuple):
    concat: Node
    position: int
    start: int  # its first channel


class Placer:
    """Knows the concatenations among some nodes, which are those of one block."""

    def __init__(self, editor: Editor, nodes: Iterable[Node]) -> None:
        self._editor = editor
        self._places: dict[Value, _Place] = {}
        self._planes: dict[Node, Shape] = {}
        for node in nodes:
            if node.op == "concat" and node.kwargs["axis"] == 3 == len(node.result.tensor.shape) - 1:
                widths = [value.tensor.shape[3] for value in node.args]
                for index, value in enumerate(node.args if all(isinstance(width, int) for width in widths) else ()):
                    self._places.setdefault(value, _Place(node, index, sum(widths[:index])))

    def view_of(self, result: Value, axes: Shape) -> View:
        """Where a routine is to write its result, over the axes of its epilogue."""
        if result not in self._places:
            return View.dense(result, axes)
        (concat, index, start), plane = self._places[result], self._editor.shape(result)[:3]
        # That the operands fit each other is checked only when all have been computed, so here it must be certain.
        if self._planes.setdefault(concat, plane) != plane or result.tensor.shape[3] != axes[-1]:
            return View.dense(result, axes)
        width = sum(value.tensor.shape[3] for value in concat.args)
        home = Value(replace(result.tensor, shape=(*result.tensor.shape[:3], width)))
        view = View.dense(home, (*plane, width)).sliced((0, 0, 0, start), (1,) * 4, (*plane, axes[-1])).reshaped(axes)
        if view is None:
            return View.dense(result, axes)
        homes = list(concat.kwargs.get("homes", [None] * len(concat.args)))
        homes[index] = home
        concat.kwargs = {**concat.kwargs, "homes": tuple(homes)}
        return view

    def add_part(self, home: Value, result: Value) -> None:
        """Add the view of its home that a result is."""
        starts = 0, 0, 0, self._places[result].start
        self._editor.append(Node("slice", (home,), {"starts": starts, "steps": (1,) * 4}, result))
