"""Cut a graph into segments that run natively, and the Python graph that calls them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from astjit.ir.graph import Block, Graph, Jump, Node, Return, ScalarType, Switch, Target, Value
from astjit.ir.liveness import Liveness
from astjit.ir.rewrite import blocks_leading_to, copy_end, end_operands, is_scalar_node, requires_grad, touches_list
from astjit.ir.verify import verified
from astjit.ops.effects import GRAD, NATIVE
from astjit.passes.aliases import Aliases, written_owners
from astjit.passes.ordering import IsNative, Run, schedule


@dataclass(eq=False)
class Segment:
    """A graph of recorded nodes, and the node that calls it, whose `writes` are the inputs that the graph writes.

    The call gives `(index, *slots)`. A Return fills the slots that are needed after it, and leaves None in the others.
    """

    graph: Graph
    call: Node
    caller: Block
    onward: list[Block]  # for each Return, where the caller goes on; empty if that is just after the call

    @property
    def returns(self) -> list[Return]:
        return [block.end for block in self.graph.blocks() if isinstance(block.end, Return)]

    @property
    def differentiable_outputs(self) -> list[Value]:
        return [value for value in self.call.results if requires_grad(value)]

    @property
    def is_taped(self) -> bool:
        """Whether gradients flow through its branches or loops. Each Return then has at most one such output."""
        return bool(self.onward and self.differentiable_outputs)

    @cached_property
    def pieces(self) -> dict[Node, Graph]:
        """What is lowered as one graph, by its first node: the whole segment, or parts of its blocks if it is taped.

        A tape keeps real lists, so their nodes are in no piece.
        """
        if not self.is_taped:
            return {next(self.graph.nodes()): self.graph}
        liveness = Liveness(self.graph)
        pieces: dict[Node, Graph] = {}
        for block in self.graph.blocks():
            needed = liveness.at_end(block)
            for has_list, group in groupby(reversed(block.nodes), touches_list):
                nodes = list(group)[::-1]
                outputs = tuple(value for node in nodes for value in node.results if value in needed)
                needed.update(value for node in nodes for value in node.operands)
                if not has_list:
                    pieces[nodes[0]] = _closed(Block(nodes, Return(0, outputs)), self.graph, len(pieces))
        return pieces


@verified
def outline(graph: Graph, is_native: IsNative, may_jump: Callable[[Target], bool]) -> tuple[Graph, list[Segment]]:
    """Give the graph that runs in Python, and the segments that it calls. They share `graph`'s nodes."""
    blocks, liveness, aliases = list(graph.blocks()), Liveness(graph), Aliases(graph)
    runs = {block: schedule(block.nodes, liveness.at_end(block), is_native, aliases) for block in blocks}
    # A native `paddle.grad` could not see past the start of its block.
    untaped = set(blocks) if any(node.op == GRAD for node in graph.nodes()) else set()
    while True:
        outliner = _Outliner(graph, liveness, runs, untaped, may_jump)
        outer = outliner.run()
        if not outliner.overreaching:
            return outer, outliner.segments
        untaped |= outliner.overreaching


@dataclass
class _Outliner:
    """One attempt at an outline. Gradients may flow through a segment's control flow, but past no `untaped` block."""

    graph: Graph
    liveness: Liveness
    runs: dict[Block, list[Run]]
    untaped: set[Block]
    may_jump: Callable[[Target], bool]

    def __post_init__(self) -> None:
        self.overreaching: set[Block] = set()  # after these, a segment would give several tensors that need gradients
        self.segments: list[Segment] = []
        self.targets: dict[Target, Target] = {}
        self.pending: list[tuple[Block, Block]] = []  # old blocks that run in Python, and the new ones to fill
        self.native_blocks = {
            block for block, runs in self.runs.items() if all(self.may_absorb(block, run) for run in runs)
        }
        self.native_targets: set[Target] = set()
        self.has_work: dict[Block, bool] = {}  # whether a segment that took in the block would gain tensor work
        self.survey()

    def may_absorb(self, block: Block, run: Run) -> bool:
        return run.is_native and not (run.is_differentiated and block in self.untaped)

    def survey(self) -> None:
        """Find the blocks with work, and the native loops and joins: those to which only native blocks lead."""
        for block in reversed(self.runs):
            if isinstance(end := block.end, Target):
                cuts_gradients = block in self.untaped and any(map(requires_grad, end.params))
                if self.may_jump(end) and not cuts_gradients and all(map(self.is_all_native, blocks_leading_to(end))):
                    self.native_targets.add(end)
            self.has_work[block] = not all(map(is_scalar_node, block.nodes)) or self.has_work_below(block)

    def is_all_native(self, block: Block) -> bool:
        return block in self.native_blocks and (not isinstance(block.end, Target) or block.end in self.native_targets)

    def absorbable(self, block: Block) -> list[Block]:
        """The blocks that a segment goes on into from the end of this one."""
        if isinstance(block.end, Target) and block.end not in self.native_targets:
            return []
        if isinstance(block.end, Switch) and block.end.subject.type not in (ScalarType(bool), ScalarType(int)):
            return []
        return [child for child in block.children if child in self.native_blocks]

    def has_work_below(self, block: Block) -> bool:
        return any(self.has_work[child] for child in self.absorbable(block))

    def run(self) -> Graph:
        outer = Graph(list(self.graph.inputs), Block(), self.graph.name)
        self.pending.append((self.graph.body, outer.body))
        while self.pending:
            self.python_block(*self.pending.pop())
        return outer

    def python_block(self, old: Block, new: Block) -> None:
        runs = list(self.runs[old])
        tail: list[Node] | None = None
        if self.has_work_below(old):
            tail = []
            while runs and self.may_absorb(old, runs[-1]):
                tail[:0] = runs.pop().nodes

        needed = self.liveness.at_end(old).union(*(node.operands for node in tail or ()))
        outputs = {}
        for run in reversed(runs):
            outputs[run] = tuple(value for node in run.nodes for value in node.results if value in needed)
            needed.update(value for node in run.nodes for value in node.operands)
        for run in runs:
            if run.is_native and not all(map(is_scalar_node, run.nodes)):
                self.add_segment(Block(run.nodes, Return(0, outputs[run])), outputs[run], new, [])
            else:
                new.nodes += run.nodes

        if tail is None:
            new.end = copy_end(old.end, self.later, self.targets)
        else:
            self.tree_segment(tail, old, new)

    def later(self, old: Block) -> Block:
        self.pending.append((old, new := Block()))
        return new

    def tree_segment(self, nodes: list[Node], start: Block, caller: Block) -> None:
        """Make one segment of the nodes at the end of a block, and every native branch and loop below them."""
        root = Block(list(nodes))
        targets: dict[Target, Target] = {}
        defined: dict[Value, None] = {}
        exits: list[tuple[Block, set[Value], Block]] = []  # a leaf, what is needed after it, and where Python goes on
        last_taped: dict[Block, Block] = {}  # for each new block, the old one nearest above it that is not `untaped`
        pending = [(start, root, start)]
        while pending:
            old, new, above = pending.pop()
            last_taped[new] = above if old in self.untaped else old
            end = old.end
            defined.update(dict.fromkeys(value for node in new.nodes for value in node.results))
            inside = {child: Block(list(child.nodes)) for child in self.absorbable(old)}
            pending += [(*pair, last_taped[new]) for pair in inside.items()]
            if not inside and not (isinstance(end, Jump) and end.target in targets):
                exits.append((new, self.liveness.at_end(old), Block([], copy_end(end, self.later, self.targets))))
                continue
            leaves = {child: Block() for child in old.children if child not in inside}
            new.end = copy_end(end, (inside | leaves).__getitem__, targets)
            defined.update(dict.fromkeys(end.params if isinstance(end, Target) else ()))
            last_taped.update(dict.fromkeys(leaves.values(), last_taped[new]))
            exits += [(leaf, self.liveness.entry[child], self.later(child)) for child, leaf in leaves.items()]

        needed_anywhere = set().union(*(needed for _, needed, _ in exits))
        slots = tuple(value for value in defined if value in needed_anywhere)
        for index, (leaf, needed, _) in enumerate(exits):
            leaf.end = Return(index, tuple(value if value in needed else None for value in slots))
            if sum(map(requires_grad, end_operands(leaf.end))) > 1:
                self.overreaching.add(last_taped[leaf])
        onward = [block for _, _, block in exits]
        call = self.add_segment(root, slots, caller, onward)
        caller.end = Switch(call.result[0], dict(enumerate(onward)))

    def add_segment(self, body: Block, slots: tuple[Value, ...], caller: Block, onward: list[Block]) -> Node:
        graph = _closed(body, self.graph, len(self.segments))
        index = Value(ScalarType(int), 0, "path") if onward else None
        location = next((node.location for node in graph.nodes()), None)
        call = Node(NATIVE, tuple(graph.inputs), result=(index, *slots), location=location)
        call.grad_enabled = any(map(requires_grad, slots))
        call.writes = tuple(filter(set(written_owners(graph).values()).__contains__, graph.inputs))
        caller.nodes.append(call)
        self.segments.append(Segment(graph, call, caller, onward))
        return call


def _closed(body: Block, whole: Graph, number: int) -> Graph:
    """The graph whose inputs are what the body reads and does not define."""
    graph = Graph([], body, f"{whole.name}_{number}", whole.is_mixed or bool(whole.body.children))
    used: dict[Value, None] = {}
    defined: set[Value] = set()
    for block in graph.blocks():
        for node in block.nodes:
            used.update(dict.fromkeys(node.operands))
            defined.update(node.results)
        used.update(dict.fromkeys(end_operands(block.end)))
        defined.update(block.end.params if isinstance(block.end, Target) else ())
    graph.inputs = [value for value in used if value not in defined]
    return graph
