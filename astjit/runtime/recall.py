"""Starting a region with the sizes and numbers that varied in the script's earlier runs, which saves recordings."""

from collections import Counter
from typing import Any

from astjit.compiler import notes
from astjit.ir.graph import Graph
from astjit.ir.rewrite import requires_grad
from astjit.runtime.guards import Varied

_met: Counter[Any] = Counter()


class Recall:
    """One region's note. Many models share a `Sequential`'s lines, so regions there are told apart by their order."""

    def __init__(self, *place: Any) -> None:
        _met[place] += 1
        self._key = *place, _met[place]

    def varied(self) -> frozenset[Varied]:
        return notes.of_script().recall(self._key) or frozenset()

    def keep(self, varied: set[Varied], graph: Graph) -> None:
        """Note what varies in a region that has recorded this graph."""
        if any(requires_grad(value) for node in graph.nodes() for value in node.results):
            notes.of_script().close()
        elif varied:
            notes.of_script().add(self._key, frozenset(varied))
