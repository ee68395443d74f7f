"""Which values are still needed where."""

from astjit.ir.graph import Block, Graph, Value
from astjit.ir.rewrite import end_operands


class Liveness:
    """For each block, the values needed on `entry`, and those needed `after` its terminator has read its own."""

    def __init__(self, graph: Graph) -> None:
        blocks = list(graph.blocks())
        self.entry: dict[Block, set[Value]] = {}
        self.after: dict[Block, set[Value]] = {}
        defined = {block: {value for node in block.nodes for value in node.results} for block in blocks}
        for block in blocks:
            used = {value for node in block.nodes for value in node.operands}
            self.entry[block] = used.union(end_operands(block.end)) - defined[block]

        changed = True
        while changed:
            changed = False
            for block in reversed(blocks):
                if target := block.target:
                    self.after[block] = self.entry[target.entry].difference(target.params)
                else:
                    self.after[block] = {value for child in block.successors for value in self.entry[child]}
                more = self.after[block] - defined[block] - self.entry[block]
                self.entry[block] |= more
                changed |= bool(more)

    def at_end(self, block: Block) -> set[Value]:
        return self.after[block].union(end_operands(block.end))
