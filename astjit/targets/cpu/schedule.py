"""From a graph to the steps that run it: kernel launches, calls of routines and scalar nodes, block by block."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from astjit.ir.graph import Block, Graph, Loop, Node, Switch, TensorType, Value
from astjit.ir.primitives import SCALARS, VIEWS
from astjit.ir.rewrite import copy_graph, end_operands
from astjit.ir.sizes import Extents, product
from astjit.ops.effects import LENGTH, MEMBER, MEMBER_SIZE, PILED, PUSH
from astjit.targets.cpu.growth import LENGTHENED, lengthen_inputs
from astjit.targets.cpu.kernels.demand import stored_values
from astjit.targets.cpu.kernels.expansions import expand
from astjit.targets.cpu.kernels.fusion import Fuser, Group
from astjit.targets.cpu.kernels.inlining import Inliner
from astjit.targets.cpu.kernels.kernel import Launch, launch_of
from astjit.targets.cpu.kernels.sharing import shared
from astjit.targets.cpu.kernels.stages import Affine, Buffer, Instruction, Stage
from astjit.targets.cpu.updates import IN_PLACE, make_room
from astjit.targets.steps import Step

_CALLS = ("routine", "backup", LENGTHENED, PUSH, PILED, MEMBER)
_NUMBERS = SCALARS | {LENGTH, MEMBER_SIZE}


@dataclass(frozen=True)
class Schedule:
    """The work of each block in order, and the buffer of each tensor that has to be in memory."""

    graph: Graph
    extents: Extents
    buffers: dict[Value, Buffer]
    steps: dict[Block, list[Launch | Node]]  # each block before those below it

    def listed(self) -> Iterator[Step]:
        """The steps, for a plan's readers."""
        for block, steps in self.steps.items():
            yield from (described(step) for step in steps if isinstance(step, Launch) or step.op == "routine")
            if isinstance(block.end, Switch | Loop):
                yield Step("loop" if isinstance(block.end, Loop) else "branch", "native", block.end.location)


def described(step: Launch | Node) -> Step:
    """A kernel's launch or a routine's call, for people."""
    if isinstance(step, Launch):
        return Step("kernel", step.label, step.location)
    return Step("routine", step.kwargs["routine"].name, step.location)


def tensors(values: Iterable[object]) -> list[Value]:
    return [value for value in values if isinstance(value, Value) and isinstance(value.type, TensorType)]


def passed_on(block: Block) -> list[Value]:
    """The tensors that a block's end takes."""
    return tensors(end_operands(block.end))


def in_memory(node: Node) -> list[Value]:
    """The tensors that a node reads from memory because it is no part of any kernel."""
    return tensors(node.args) if node.op in (*_CALLS, "item") else []


def schedule(graph: Graph, lengthens: bool = False) -> Schedule:
    """Choose the values to store, make a stage of each, and fuse the stages into kernels.

    With `lengthens`, results that begin with an input grow as `growth` describes.
    """
    graph = copy_graph(graph)
    for block in graph.blocks():
        block.nodes = list(expand(block.nodes))
    make_room(graph)
    if lengthens:
        lengthen_inputs(graph)
    extents, nodes, in_order = Extents(graph), {block: block.nodes for block in graph.blocks()}, list(graph.nodes())
    updates = [node for node in in_order if node.op in IN_PLACE]
    exported = [value for block in nodes for value in passed_on(block)]
    exported += [value for node in in_order for value in in_memory(node)]
    exported += [node.result for node in updates]
    inliner = Inliner(in_order, stored_values(nodes, set(exported), extents), extents)
    for node in updates:
        inliner.buffers[node.result] = inliner.buffer(node.args[0])
    for node in in_order:
        if homes := tensors(node.kwargs.get("homes", ())):  # parts of a concatenation that routines have written
            inliner.buffers.update(dict.fromkeys([*homes, node.result], inliner.buffer(homes[0])))
            exported += homes
    for value in (*exported, *(value for node in in_order if node.op in _CALLS for value in node.results)):
        inliner.buffer(value)
    not_computed = _NUMBERS.union(_CALLS, ["constant", "empty"])
    computed = (node for node in reversed(in_order) if node.op not in not_computed)
    stages = {node: inliner.stages(node) for node in computed}
    groups = {block: _fuse(nodes[block], stages, inliner.buffers) for block in nodes}

    # A buffer that only its own kernel mentions never has to exist.
    every_group = [step for block in groups for step in groups[block] if isinstance(step, Group)]
    mentions = Counter(buffer for group in every_group for buffer in _mentioned(group))
    needed = {buffer for buffer, count in mentions.items() if count > 1}
    needed.update(inliner.buffers[value].root for value in exported)
    origins = {stage: node for node in stages for stage in stages[node]}

    def launch(group: Group) -> Launch:
        made = [origins[stage] for stage in group.members]
        location = next((node.location for node in reversed(made) if node.location), None)
        return shared(launch_of(group, needed, "+".join(dict.fromkeys(node.op for node in made)), location))

    steps = {block: [launch(step) if isinstance(step, Group) else step for step in groups[block]] for block in groups}
    return Schedule(graph, extents, inliner.buffers, steps)


def _mentioned(group: Group) -> set[Buffer]:
    return {each.detail for stage in group.members for each in stage.body if isinstance(each.detail, Buffer)}


def _fuse(nodes: list[Node], stages: dict[Node, list[Stage]], buffers: dict[Value, Buffer]) -> list[Group | Node]:
    fuser = Fuser()
    early = _early_nodes(nodes)
    for node in nodes:
        reads = [buffers[value].root for value in in_memory(node)]
        if node.op in _CALLS:
            fuser.add_call(node, reads, [buffers[value] for value in (*node.results, *node.writes)])
        elif node.op in _NUMBERS and node not in early:
            fuser.add_barrier(node, reads)
        for stage in stages.get(node, ()):
            stage.body = [_through_alias(instruction) for instruction in stage.body]
            if not ((node.op in VIEWS or node.op == "overwritten") and _became_alias(stage)):
                fuser.add_stage(stage)
    return [*early, *fuser.work()]


def _early_nodes(nodes: list[Node]) -> dict[Node, None]:
    """Constants, and the scalar nodes that wait for no kernel of this block. They go first, out of fusion's way."""
    early: dict[Node, None] = {}
    late: set[Value] = set()
    is_checked = False  # an `expect` that has to wait may be what makes a later `item` safe
    for node in nodes:
        operands = node.args[0].tensor.shape if node.op == "size" else node.args if node.op in SCALARS else ()
        waits = not late.isdisjoint(operands) or (node.op == "item" and is_checked)
        if node.op == "constant" or (node.op in SCALARS and not waits):
            early[node] = None
        else:
            late.update(node.results)
            is_checked |= node.op == "expect"
    return early


def _through_alias(instruction: Instruction) -> Instruction:
    if instruction.op != "load" or instruction.detail.base is None:
        return instruction
    assert instruction.at is not None
    buffer = instruction.detail
    return instruction._replace(detail=buffer.base, at=Affine(instruction.at.offset + buffer.offset, instruction.at[1]))


def _became_alias(stage: Stage) -> bool:
    """If a stage would only copy one run of memory to fill its buffer, point the buffer at that run instead."""
    if [instruction.op for instruction in stage.body] != ["load", "store"]:
        return False
    load, store = stage.body
    assert load.at and store.at
    if load.at.strides not in ((), (1,)) or product(stage.loops) != stage.output.count:
        return False
    stage.output.base, stage.output.offset = load.detail, load.at.offset
    return True
