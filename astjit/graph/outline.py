"""Cut a graph into segments that run natively, and the Python graph that calls them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from astjit.graph.effects import Aliases
from astjit.graph.ir import Block, End, Graph, Jump, Loop, Node, Return, ScalarType, Switch, Value
from astjit.graph.liveness import Liveness
from astjit.graph.rewrite import end_operands, is_scalar_node, requires_grad
from astjit.graph.schedule import IsNative, Run, schedule


@dataclass(eq=False)
class Segment:
    """A pure graph of recorded nodes, and the node that calls it.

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
    def loops(self) -> list[Loop]:
        return [block.end for block in self.graph.blocks() if isinstance(block.end, Loop)]

    @property
    def differentiable_outputs(self) -> list[Value]:
        return [value for value in self.call.results if requires_grad(value)]


def outline(graph: Graph, is_native: IsNative, may_loop: Callable[[Loop], bool]) -> tuple[Graph, list[Segment]]:
    """`graph` is left as it is, and shares its nodes with the results."""
    outliner = _Outliner(graph, is_native, may_loop)
    return outliner.run(), outliner.segments


class _Outliner:
    def __init__(self, graph: Graph, is_native: IsNative, may_loop: Callable[[Loop], bool]) -> None:
        self.graph = graph
        self.liveness = Liveness(graph)
        self.segments: list[Segment] = []
        self.loops: dict[Loop, Loop] = {}
        self.pending: list[tuple[Block, Block]] = []  # old blocks that run in Python, and the new ones to fill

        blocks = list(graph.blocks())
        aliases = Aliases(graph)
        self.runs = {block: schedule(block.nodes, self.liveness.at_end(block), is_native, aliases) for block in blocks}
        self.native_blocks = {block for block in blocks if all(map(_may_hold_control, self.runs[block]))}
        self.native_loops: set[Loop] = set()
        self.has_work: dict[Block, bool] = {}  # whether a segment that took in the block would gain tensor work
        self.survey(blocks, may_loop)

    def survey(self, blocks: list[Block], may_loop: Callable[[Loop], bool]) -> None:
        """A loop is native if every path from its start to a jump back is."""
        reached: dict[Block, set[Loop]] = {}
        spoilt: dict[Block, set[Loop]] = {}
        for block in reversed(blocks):
            end = block.end
            own = {end.loop} if isinstance(end, Jump) else set()
            reached[block] = own.union(*(reached[child] for child in block.children))
            spoilt[block] = set().union(*(spoilt[child] for child in block.children))
            if isinstance(end, Loop):
                if end not in spoilt[block] and may_loop(end) and not any(map(requires_grad, end.params)):
                    self.native_loops.add(end)
                reached[block].discard(end)
            if block not in self.native_blocks or (isinstance(end, Loop) and end not in self.native_loops):
                spoilt[block] = reached[block]
            self.has_work[block] = not all(map(is_scalar_node, block.nodes)) or self.has_work_below(block)

    def absorbable(self, block: Block) -> list[Block]:
        """The blocks that a segment goes on into from the end of this one."""
        if isinstance(block.end, Loop) and block.end not in self.native_loops:
            return []
        if isinstance(block.end, Switch) and not _has_plain_keys(block.end):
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
        tail = None
        if self.has_work_below(old):
            tail = runs.pop().nodes if runs and _may_hold_control(runs[-1]) else []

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
            new.end = self.python_end(old)
        else:
            self.tree_segment(tail, old, new)

    def python_end(self, old: Block) -> End | None:
        end = old.end
        if isinstance(end, Switch):
            return replace(end, arms={key: self.later(arm) for key, arm in end.arms.items()})
        if isinstance(end, Loop):
            self.loops[end] = replace(end, body=self.later(end.body))
            return self.loops[end]
        return Jump(self.loops[end.loop], end.values) if isinstance(end, Jump) else end

    def later(self, old: Block) -> Block:
        self.pending.append((old, new := Block()))
        return new

    def tree_segment(self, nodes: list[Node], start: Block, caller: Block) -> None:
        """The nodes at the end of a block, with every branch and loop below them that is native."""
        root = Block(list(nodes))
        loops: dict[Loop, Loop] = {}
        defined: dict[Value, None] = {}
        exits: list[tuple[Block, set[Value], Block]] = []  # a leaf, what is needed after it, and where Python goes on
        pending = [(start, root)]
        while pending:
            old, new = pending.pop()
            end = old.end
            defined.update(dict.fromkeys(value for node in new.nodes for value in node.results))
            inside = {child: Block(list(child.nodes)) for child in self.absorbable(old)}
            pending += inside.items()
            if isinstance(end, Jump) and end.loop in loops:
                new.end = Jump(loops[end.loop], end.values)
            elif not inside:
                exits.append((new, self.liveness.at_end(old), Block([], self.python_end(old))))
            elif isinstance(end, Loop):
                defined.update(dict.fromkeys(end.params))
                new.end = loops[end] = replace(end, body=inside[end.body])
            elif isinstance(end, Switch):
                arms = {key: inside.get(arm) or Block() for key, arm in end.arms.items()}
                new.end = replace(end, arms=arms)
                outside = ((key, arm) for key, arm in end.arms.items() if arm not in inside)
                exits += [(arms[key], self.liveness.entry[arm], self.later(arm)) for key, arm in outside]

        needed_anywhere = set().union(*(needed for _, needed, _ in exits))
        slots = tuple(value for value in defined if value in needed_anywhere)
        for index, (leaf, needed, _) in enumerate(exits):
            leaf.end = Return(index, tuple(value if value in needed else None for value in slots))
        onward = [block for _, _, block in exits]
        call = self.add_segment(root, slots, caller, onward)
        caller.end = Switch(call.result[0], dict(enumerate(onward)))

    def add_segment(self, body: Block, slots: tuple[Value, ...], caller: Block, onward: list[Block]) -> Node:
        graph = Graph([], body, f"{self.graph.name}_{len(self.segments)}")
        graph.inputs = _free_values(graph)
        index = Value(ScalarType(int), 0, "path") if onward else None
        location = next((node.location for node in graph.nodes()), None)
        call = Node("native", tuple(graph.inputs), result=(index, *slots), location=location)
        call.grad_enabled = any(map(requires_grad, slots))
        caller.nodes.append(call)
        self.segments.append(Segment(graph, call, caller, onward))
        return call


def _may_hold_control(run: Run) -> bool:
    return run.is_native and not run.is_differentiated


def _has_plain_keys(switch: Switch) -> bool:
    return switch.subject.type in (ScalarType(bool), ScalarType(int))


def _free_values(graph: Graph) -> list[Value]:
    used: dict[Value, None] = {}
    defined: set[Value] = set()
    for block in graph.blocks():
        for node in block.nodes:
            used.update(dict.fromkeys(node.operands))
            defined.update(node.results)
        used.update(dict.fromkeys(end_operands(block.end)))
        defined.update(block.end.params if isinstance(block.end, Loop) else ())
    return [value for value in used if value not in defined]
