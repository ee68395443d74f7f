"""Turn a block with differentiable outputs into a forward graph and a backward graph.

The two are lowered and simplified as one graph, and then cut apart at the values that are worth saving.
"""

from dataclasses import replace
from typing import NamedTuple

from astjit.ir import primitives
from astjit.ir.graph import Block, Graph, Node, Return, Value, values_in
from astjit.ir.rewrite import end_operands, is_scalar_node, is_tensor, requires_grad, size_values
from astjit.ir.verify import verified
from astjit.ops.definitions.differentiation import ABSENT, BACKWARD, PLACEHOLDERS, SEED
from astjit.ops.effects import GRAD
from astjit.ops.registry import argument
from astjit.passes.simplify import remove_dead_code

_CHEAP = primitives.VIEWS | primitives.ELEMENTWISE | primitives.SOURCES
_MOST_READS = 2  # recomputing a value from more large ones than this moves more memory than saving it


class Split(NamedTuple):
    """The two graphs of a differentiated block. `forward` returns the segment's outputs and then what it saves.

    `backward` takes the outputs' gradients, the inputs `read_inputs`, the saved values and perhaps the output,
    and returns the gradients of the inputs `reached_inputs`. Inputs are given by position.
    """

    forward: Graph
    backward: Graph
    read_inputs: list[int]
    reached_inputs: list[int]
    output_is_read: bool


def opaque_inputs(graph: Graph) -> list[int]:
    """The positions of inputs through whose history a `paddle.grad` might reach another input."""
    calls = (node for node in graph.nodes() if node.op == GRAD)
    targets = {value for node in calls for value in values_in(argument(node.args, node.kwargs, 1, "inputs"))}
    targets.intersection_update(graph.inputs)
    inputs = enumerate(graph.inputs)
    return [at for at, value in inputs if requires_grad(value) and not value.is_weight and targets - {value}]


@verified
def with_backward(graph: Graph) -> Graph:
    """Extend a recorded graph of one block, so that it also returns a gradient for each input that requires one."""
    assert isinstance(graph.body.end, Return)
    inputs = list(filter(requires_grad, graph.inputs))
    outputs = list(filter(requires_grad, end_operands(graph.body.end)))
    results = [Value(value.type) for value in inputs]
    nodes = [*graph.body.nodes, Node(BACKWARD, (outputs, inputs), result=results)]
    return replace(graph, body=Block(nodes, Return(0, (*graph.body.end.values, *results))))


@verified
def split(joint: Graph, output_position: int | None = None) -> Split:
    """Cut a lowered and simplified graph from `with_backward` in two. The output that is named is not saved."""
    producers = {node.result: node for node in joint.body.nodes if node.result}
    outputs, found = _results_of(joint)
    output = None if output_position is None else outputs[output_position]
    seeds = _seeds_of(joint)
    early, late, after_seed = [], [], set(seeds)
    for node in joint.body.nodes:
        if not after_seed.isdisjoint(node.operands):
            after_seed.update(node.results)
            late.append(node)
        elif node.op not in PLACEHOLDERS:
            early.append(node)

    needed = [size for seed in seeds for size in size_values(seed)]
    needed += [*(value for node in late for value in _reads(node)), *found.values()]
    recomputed, saved = _plan_saving(early, [value for value in needed if value not in after_seed], set(outputs))
    read_inputs = [position for position, value in enumerate(joint.inputs) if value in saved]
    kept = [value for value in saved if value in producers and value is not output]
    read_output = [value for value in saved if value in producers and value is output]

    forward = replace(joint, body=Block(early, Return(0, (*outputs, *kept))))
    remove_dead_code(forward)
    inputs = [*seeds, *(joint.inputs[position] for position in read_inputs), *kept, *read_output]
    body = Block([node.copy() for node in (*recomputed, *late)], Return(0, tuple(found.values())))
    return Split(forward, Graph(inputs, body, f"{joint.name}_backward"), read_inputs, list(found), bool(read_output))


@verified
def without_saving(joint: Graph) -> Split:
    """Like `split`, but the backward reads every input and computes the rest again. `joint` need not be simplified."""
    nodes = [node for node in joint.body.nodes if node.op not in PLACEHOLDERS]
    found = _results_of(joint)[1]
    backward = Graph([*_seeds_of(joint), *joint.inputs], Block(nodes, Return(0, tuple(found.values()))), "backward")
    remove_dead_code(backward)
    return Split(joint, backward, list(range(len(joint.inputs))), list(found), output_is_read=False)


@verified
def restricted(
    backward: Graph, seed_count: int, given: list[int], wanted: list[int], summed: list[int], may_write: bool
) -> tuple[Graph, list[int]]:
    """A `Split.backward` that takes only the seeds `given`, and gives only the gradients `wanted`, by position.

    After the seeds it takes a term to add to each gradient in `summed`. A backward is linear in its seeds, so what
    comes only from those that are missing is zero, whatever it would be multiplied by.

    If it `may_write`, a gradient that is zero but for some rows is added to its term in place, and not given. The
    positions of those come with the graph.
    """
    seeds, saved = backward.inputs[:seed_count], backward.inputs[seed_count:]
    varying = {seeds[at] for at in given}
    zeros = set(seeds) - varying
    defined: set[Value] = set()
    nodes = []

    def define_zeros(values: list[Value]) -> None:
        for value in values:
            if value in zeros and value not in defined:
                defined.add(value)
                nodes.append(Node("full", (-0.0,), result=value))  # adding a negative zero is simplified away

    for node in backward.body.nodes:
        if zeros.isdisjoint(node.operands) or not varying.isdisjoint(node.operands):
            define_zeros(node.operands)
            varying.update(() if varying.isdisjoint(node.operands) else node.results)
            nodes.append(node.copy())
        else:
            zeros.add(node.result)

    results = end_operands(backward.body.end)
    define_zeros([results[at] for at in wanted])
    terms = [replace(results[at]) for at in summed]
    producers, in_place = {node.result: node for node in nodes}, []
    for at, term in zip(summed, terms):
        if scatters := may_write and _scatters_that_make(results[at], producers):
            in_place.append(at)
            for scatter in scatters:
                total = nodes[-1].result if scatter is not scatters[0] else term
                nodes.append(replace(scatter, args=(total, *scatter.args[1:]), result=replace(term), writes=(term,)))
        else:
            nodes.append(Node("add", (results[at], term), result=replace(term)))
            results[at] = nodes[-1].result
    body = Block(nodes, Return(0, tuple(results[at] for at in wanted if at not in in_place)))
    graph = Graph([*(seeds[at] for at in given), *terms, *saved], body, backward.name)
    remove_dead_code(graph)
    return graph, in_place


def _scatters_that_make(value: Value, producers: dict[Value, Node]) -> list[Node]:
    """The scatters into zeros of which a value is the sum. None at all if anything else goes into it."""
    node = producers.get(value)
    if node and node.op == "add":
        first, second = (_scatters_that_make(operand, producers) for operand in node.args)
        return first and second and first + second
    base = producers.get(node.args[0]) if node and node.op == "scatter_add" else None
    return [node] if node and base and base.op == "full" and base.args[0] == 0 else []


def sources_of(graph: Graph, outputs: list[Value]) -> set[Value]:
    """The values of a recorded graph of one block that gradients of these outputs flow to."""
    sources = set(outputs)
    for node in reversed(graph.body.nodes):
        if not sources.isdisjoint(node.results):
            sources.update(filter(requires_grad, node.operands))
    return sources


def _seeds_of(joint: Graph) -> list[Value]:
    return [node.result for node in joint.body.nodes if node.op == SEED]


def _results_of(joint: Graph) -> tuple[list[Value], dict[int, Value]]:
    """The outputs, and the gradient of each input that has one."""
    absent = {node.result for node in joint.body.nodes if node.op == ABSENT}
    tracked = [position for position, value in enumerate(joint.inputs) if requires_grad(value)]
    returned = end_operands(joint.body.end)
    outputs = returned[: len(returned) - len(tracked)]
    return outputs, {position: g for position, g in zip(tracked, returned[len(outputs) :]) if g not in absent}


def _reads(node: Node) -> list[Value]:
    return [*node.operands, *(size for result in node.results for size in size_values(result))]


def _plan_saving(nodes: list[Node], needed: list[Value], outputs: set[Value]) -> tuple[list[Node], dict[Value, None]]:
    """The forward nodes to run again, and the values to save, so that the backward has what it needs.

    Nothing is recomputed from an input or an output. The caller may change those before `backward` where eager has not
    saved them, so the backward reads them only where a gradient rule names them.
    """
    producers = {node.result: node for node in nodes if node.result}

    def unviewed(value: Value) -> Value:
        while value in producers and producers[value].op in primitives.VIEWS:
            value = producers[value].args[0]
        return value

    wanted = set(map(unviewed, needed))
    contractions = (node for node in nodes if node.op in primitives.CONTRACTIONS)
    in_memory = outputs.union(unviewed(value) for node in contractions for value in node.operands)

    # For each value that the backward can have, the large saved values that it comes from.
    sources: dict[Value, frozenset[Value]] = {}
    to_save: set[Value] = set()
    for value, node in producers.items():
        operands = list(filter(is_tensor, node.operands))
        if is_scalar_node(node):
            to_save.update([value] if operands else [])
            continue
        if node.op in _CHEAP and all(x in sources for x in operands) and not (value in wanted and value in in_memory):
            origins = frozenset().union(*map(sources.__getitem__, operands))
            if len(origins) <= _MOST_READS:
                sources[value] = origins
                continue
        if node.op in primitives.VIEWS:
            continue
        to_save.add(value)
        if value in wanted or (node.op not in _CHEAP and value not in outputs):
            is_small = node.op in primitives.REDUCTIONS
            sources[value] = frozenset() if is_small else frozenset([value])

    saved: dict[Value, None] = {}
    again: set[Node] = set()
    pending = needed[::-1]
    while pending:
        value = pending.pop()
        if value in to_save or value not in producers:
            saved[value] = None
            pending += size_values(value)
        elif producers[value] not in again:
            again.add(producers[value])
            pending += _reads(producers[value])
    return [node for node in nodes if node in again], saved
