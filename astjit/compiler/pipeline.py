"""From a recorded graph to a `Plan`: tidy it, place its nodes, and compile each native segment."""

from astjit.autograd import differentiate
from astjit.autograd.bundles import bundle_saved
from astjit.compiler.coverage import has_backward
from astjit.compiler.placement import Placement, place
from astjit.compiler.plan import NativeBlock, NativeCall, Plan, Settings
from astjit.compiler.twins import adapted
from astjit.ir.graph import Graph, Value
from astjit.ir.rewrite import copy_graph, end_operands
from astjit.passes.lists import end_blocks_at_lists
from astjit.passes.outline import Segment
from astjit.passes.outputs import separate_outputs
from astjit.passes.rows import read_rows_together
from astjit.passes.simplify import hoist_expectations, remove_dead_code, simplify
from astjit.passes.spelling import respell, write_in_place
from astjit.passes.strides import retake_returned_views
from astjit.targets.cpu import compile_program, with_log


def plan_graph(recorded: Graph, settings: Settings) -> Plan:
    """Decide how a graph will run. The plan keeps the graph, and leaves it as it is."""
    graph = copy_graph(recorded)
    respell(graph)
    retake_returned_views(graph)
    remove_dead_code(graph)
    hoist_expectations(graph)
    end_blocks_at_lists(graph)
    placed = place(graph, settings) if settings.native else Placement(graph)
    write_in_place(placed.graph)
    read_rows_together(placed.graph)
    frozen = {graph.inputs[at] for at in settings.frozen}
    lowerings = dict.fromkeys(placed.segments.values())
    calls = {each: _plan_segment(each.segment, each.pieces, frozen, settings) for each in lowerings}
    natives = {segment.call: adapted(calls[each], each.segment, segment) for segment, each in placed.segments.items()}
    return Plan(recorded, settings, placed.graph, natives, placed.reasons, placed.faults, placed.is_one_call)


def _plan_segment(segment: Segment, pieces: list[Graph], frozen: set[Value], settings: Settings) -> NativeCall:
    blocks = {}
    for (start, recorded), lowered in zip(segment.pieces.items(), pieces):
        simplify(lowered)
        if segment.is_taped:
            halves = differentiate.split(lowered) if has_backward(recorded) else None
        else:
            halves = _split_at_output(segment, lowered) if segment.differentiable_outputs else None
            separate_outputs(halves.forward if halves else lowered)
        forward = halves.forward if halves else lowered
        weights = [at for at, value in enumerate(recorded.inputs) if value in frozen]
        forward = with_log(forward) if segment.call.writes else forward
        program = compile_program(
            forward,
            () if segment.differentiable_outputs else weights,
            precision=settings.precision,
            halves=settings.halves,
        )
        blocks[start] = NativeBlock(recorded, forward, program, halves)
    return NativeCall(segment.graph, blocks, segment.is_taped)


def _split_at_output(segment: Segment, joint: Graph) -> differentiate.Split:
    (output,), outputs = segment.differentiable_outputs, segment.call.results
    halves = differentiate.split(joint, outputs.index(output))
    bundle_saved(halves.forward, halves.backward, end_operands(halves.forward.body.end)[len(outputs) :])
    return halves
