"""From a `Plan` to a Python function: load its machine code, join that to autograd, and write the Python around it.

What only an unusual run needs, such as a backward pass or a fallback, is planned and linked when it is first called.
"""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import paddle

from astjit import worker
from astjit.autograd import differentiate, engine
from astjit.autograd.bundles import bundle_results
from astjit.autograd.eager_autograd import free_to_change
from astjit.autograd.join import Differentiated
from astjit.autograd.pieces import ListStep, Piece
from astjit.autograd.tape import Pieces, Step, Taped
from astjit.bridge import paddle_watch
from astjit.bridge.paddle_internals import SavedTensorsHooks
from astjit.compiler import masks, profiler, statistics
from astjit.compiler.coverage import has_backward, lower_natively, writes_silently
from astjit.compiler.frozen import are_unfit, with_packed_weights
from astjit.compiler.overlap import overlap_test
from astjit.compiler.plan import NativeBlock, NativeCall, Plan, Settings
from astjit.compiler.reuse import find_plan
from astjit.diagnostics.errors import FallbackWarning
from astjit.ir.dtypes import HALVES
from astjit.ir.graph import Block, Graph, Node, Return
from astjit.ir.rewrite import copy_graph, requires_grad, touches_list
from astjit.ops import OPS, effects
from astjit.ops.registry import Kind
from astjit.passes.outputs import separate_outputs
from astjit.passes.simplify import simplify
from astjit.targets import cpu
from astjit.targets.cpu.retrying import retrying
from astjit.targets.replay.evaluation import compile_for_paddle
from astjit.targets.replay.undo import Log
from astjit.targets.replay.writer import Checked, compile_python

Function = Callable[..., Any]

# The effects that `purify` has parted from their arithmetic, and what compiles each.
_OWN_CALLS = {effects.STORE: statistics.compile_store, effects.DROPOUT_MASK: masks.compile_draw}


@dataclass(eq=False)
class Executable:
    """A linked plan. `run(*inputs)` gives `(index, *values)` of the Return that it reached, or None after an exit."""

    plan: Plan
    checked: Checked | None
    natives: Mapping[Node, Function]

    def __post_init__(self) -> None:
        """Build `run`, with the fallbacks for finer weights, overlaps, NumPy's warnings and `saved_tensors_hooks`."""
        plan, settings = self.plan, self.plan.settings
        if plan.is_one_call:
            (self.run,), self.source = self.natives.values(), f"# {plan.graph.name} is one native call\n"
        else:
            own = (node for node in plan.graph.nodes() if node.op in _OWN_CALLS)
            given = {**self.natives, **{node: _OWN_CALLS[node.op](node) for node in own}}
            self.run, self.source = compile_python(plan.graph, settings.grad_enabled, self.checked, given)
        programs = (program for call in plan.natives.values() for program in call.programs)
        if any(layout.name == HALVES for program in programs for _, layout in program.packed):
            self.run = _until_unfit(self.run, self._other_plan(halves=False))
        if any(node.writes for node in self.natives):
            self.run = partial(_either, self.run, overlap_test(plan.graph), self._other_plan(lowers_writes=False))
        if any(OPS[node.op].kind is Kind.ARRAY for call in plan.natives.values() for node in call.recorded.nodes()):
            # Lowered arithmetic exits even at a NaN that NumPy passes on.
            lowered, through_numpy = self.run, self._other_plan(lowers_arrays=False)
            self.run = lambda *inputs: lowered(*inputs) or through_numpy()(*inputs)
        if any(requires_grad(value) for node in plan.recorded.nodes() for value in node.results):
            # `saved_tensors_hooks` must see what eager saves, in its order: recomputation pairs two runs by position.
            verbatim = worker.once(lambda: compile_python(plan.recorded, settings.grad_enabled, self.checked)[0])
            self.run = partial(_either, self.run, lambda _: not SavedTensorsHooks.are_active, verbatim)

    def _other_plan(self, **changes: Any) -> Callable[[], Function]:
        """Gives what runs the graph under other settings, which is compiled when it is first asked for."""
        plan, checked = self.plan, self.checked

        def make() -> Function:
            other = compile_graph(plan.recorded, replace(plan.settings, **changes), checked)
            if faults := set(other.plan.faults).difference(plan.faults):
                raise RuntimeError(*faults)
            return other.run

        return worker.once(partial(_exiting_at_a_fault, plan.graph.name, make))


def compile_graph(
    graph: Graph, settings: Settings, checked: Checked | None = None, may_borrow: bool = False
) -> Executable:
    """Find or make a plan for the graph, and link it."""
    return link(find_plan(graph, settings, may_borrow), checked)


def link(plan: Plan, checked: Checked | None = None) -> Executable:
    """Make a plan runnable in this process. `checked` gives what to call for a node, with the checks that it needs."""
    if any(map(effects.is_random, plan.recorded.nodes())):
        paddle_watch.watch_draws()
    profiler.install()
    return Executable(plan, checked, {node: _link_call(node, call, checked) for node, call in plan.natives.items()})


def _either(usual: Function, test: Callable[[Any], bool], otherwise: Callable[[], Function], *inputs: Any) -> Any:
    """Call the usual function if the inputs pass the test, and else the one that `otherwise` makes."""
    return (usual if test(inputs) else otherwise())(*inputs)


def _until_unfit(usual: Function, otherwise: Callable[[], Function]) -> Function:
    """The usual function until it exits for a weight that it cannot pack, and from then on the other."""
    is_unfit = False

    def run(*inputs: Any) -> Any:
        nonlocal is_unfit
        results = None if is_unfit else usual(*inputs)
        is_unfit = is_unfit or (results is None and are_unfit(inputs))
        return otherwise()(*inputs) if results is None and is_unfit else results

    return run


def _exiting_at_a_fault(name: str, make: Callable[[], Function]) -> Function:
    """`make()`, or after a fault a function that always exits, as it is too late for a region to fall back."""
    try:
        return make()
    except Exception as error:
        warnings.warn(f"internal fault while compiling {name}: {error!r}", FallbackWarning, stacklevel=1)
        return lambda *inputs: None


def _link_call(node: Node, call: NativeCall, checked: Checked | None) -> Function:
    in_paddle = cache(lambda: compile_python(call.recorded, paddle.is_grad_enabled(), checked)[0])
    if call.is_taped:
        return _link_taped(call, in_paddle, checked)
    (block,) = call.blocks.values()
    if block.halves:
        function: Function = _link_differentiated(node, block, block.halves, in_paddle)
    else:
        function = cpu.load(block.program)
        function = with_packed_weights(function, block.program.packed) if block.program.packed else function
    if node.writes and writes_silently(call.recorded):
        function = partial(_silently, function)
    if opaque := differentiate.opaque_inputs(call.recorded):
        return partial(_either, function, lambda inputs: all(inputs[at].is_leaf for at in opaque), in_paddle)
    return function


def _silently(function: Function, *inputs: Any) -> Any:
    """Call a native function whose last argument is its log, and whose writes count in no tensor's version."""
    if type(inputs[-1]) is Log:
        inputs[-1].is_silent = True
    return function(*inputs)


def _link_differentiated(
    node: Node, block: NativeBlock, halves: differentiate.Split, in_paddle: Callable[[], Function]
) -> Differentiated:
    def native_backward() -> Function:
        backward = copy_graph(halves.backward)
        bundle_results(backward, [list(map(halves.reached_inputs.index, bundle)) for bundle in joined.bundles])
        return _link_backward(block, _plan_backward, backward)

    joined = Differentiated(
        cpu.load(block.program),
        block.recorded,
        node.results,
        list(map(requires_grad, node.results)).index(True),
        halves.output_is_read,
        halves.read_inputs,
        halves.reached_inputs,
        free_to_change(block.recorded, halves.read_inputs),
        shield=engine.install(retrying),
        replay=lambda saved, *inputs: in_paddle()(*inputs),
        native_backward=worker.once(native_backward),
        paddle_backward=worker.once(
            lambda: compile_for_paddle(cpu.cached(_halves_for_paddle, block.recorded).backward)
        ),
        paddle_forward=in_paddle,
    )
    return joined


def _link_taped(call: NativeCall, in_paddle: Callable[[], Function], checked: Checked | None) -> Taped:
    def piece(block: NativeBlock, is_native: bool) -> Piece:
        if is_native:
            compile_backward = partial(_link_backward, block, _plan_restricted_backward)
            return Piece(block.recorded, cpu.load(block.program), block.halves, compile_backward, True)
        halves = cpu.cached(_halves_for_paddle, block.recorded) if has_backward(block.recorded) else None
        return Piece(block.recorded, compile_python(block.recorded, True)[0], halves, compile_for_paddle, False)

    def step(node: Node, is_native: bool) -> Step:
        if node in call.blocks:
            return piece(call.blocks[node], is_native)
        inputs = list(dict.fromkeys(node.operands))
        alone = Graph(inputs, Block([node], Return(0, (node.result,))), call.recorded.name)
        return ListStep(node, inputs, compile_python(alone, True, checked)[0], is_native)

    def steps(is_native: bool) -> Pieces:
        return {
            block: [step(node, is_native) for node in block.nodes if node in call.blocks or touches_list(node)]
            for block in call.recorded.blocks()
        }

    return Taped(call.recorded, steps(True), worker.once(partial(steps, False)), in_paddle, engine.install(retrying))


def _link_backward(block: NativeBlock, plan: Callable[[Graph], cpu.Program], graph: Graph) -> Function:
    def make() -> Function:
        block.backwards.append(cpu.cached(plan, graph))
        return cpu.load(block.backwards[-1])

    return _exiting_at_a_fault(graph.name, make)


def _plan_backward(graph: Graph) -> cpu.Program:
    separate_outputs(graph)
    return cpu.compile_program(graph)


def _plan_restricted_backward(graph: Graph) -> cpu.Program:
    simplify(graph)
    return _plan_backward(graph)


def _halves_for_paddle(graph: Graph) -> differentiate.Split:
    """The backward to run as Paddle calls. It is not simplified, as that takes no notice of where gradients stop."""
    return differentiate.without_saving(lower_natively(differentiate.with_backward(graph)).graph)
