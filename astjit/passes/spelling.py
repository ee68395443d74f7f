"""Give calls another spelling that does the same: one that later passes know, or one that replays faster."""

from astjit.ir.graph import Graph
from astjit.ir.liveness import Liveness
from astjit.ir.rewrite import count_uses
from astjit.ir.verify import verified
from astjit.ops import OPS, effects
from astjit.passes.aliases import Aliases


@verified
def respell(graph: Graph) -> None:
    """Apply each operation's own `respell`."""
    used = set(count_uses(graph))
    for node in graph.nodes():
        if edit := OPS[node.op].respell:
            edit(node, used)


@verified
def write_in_place(graph: Graph) -> None:
    """Let NumPy write into an array itself, and not into the recorded copy, where the old contents are not read again.

    The graph is then no longer pure, so this comes last.
    """
    if not any(OPS[node.op].namespace == "changed" for node in graph.nodes()):
        return
    aliases, liveness = Aliases(graph), Liveness(graph)
    for block in graph.blocks():
        calls = filter(effects.is_call, block.nodes)
        fresh = {value for node in calls if not effects.is_view(node) for value in node.results}
        read_later = set(map(aliases.class_of, liveness.at_end(block)))
        for node in reversed(block.nodes):
            array = node.args[0] if OPS[node.op].namespace == "changed" else None
            if array in fresh and aliases.class_of(array) not in read_later:
                node.kwargs = {"in_place": True}
            read_later.update(map(aliases.class_of, node.operands))
