"""Adds one node of the graph to the static program."""

from collections.abc import Hashable
from dataclasses import replace
from enum import Enum, auto
from typing import Any

import numpy as np
import paddle

from astjit.bridge import paddle_static
from astjit.bridge.callees import function_of
from astjit.bridge.paddle_static import Program, Static
from astjit.diagnostics.diagnostic import Diagnostic, Location
from astjit.diagnostics.errors import ExportError
from astjit.export import decomposed, detection, lists, numbers, portable, static_calls
from astjit.export.memory import Memory, View
from astjit.export.numbers import dtype_of, typed
from astjit.export.paths import sources_of
from astjit.export.recording import Capture
from astjit.export.refusals import pinned, refusal
from astjit.export.settled import settled_values
from astjit.ir.graph import Graph, Node, Return, Value, map_values
from astjit.ir.primitives import PRIMITIVES
from astjit.ir.rewrite import count_uses, is_scalar_node, touches_list
from astjit.ops import OPS, effects
from astjit.ops.builder import Refusal
from astjit.ops.registry import argument
from astjit.passes.lists import families
from astjit.signals import raise_if_interruption

Faults = dict[str, Diagnostic]  # the compiler's own failures, by their message

_CONSTANTS = ("paddle.to_tensor", "paddle.assign", "paddle.as_tensor", "paddle.linspace", "paddle.logspace")


class Spelling(Enum):
    """The ways to write a model, in the order in which they are tried."""

    FOR_ONNX = auto()  # without the kernels that `detection` can replace
    PLAIN = auto()
    PRIMITIVES = auto()


class Nodes:
    def __init__(self, program: Program, capture: Capture, graph: Graph, spelling: Spelling, faults: Faults) -> None:
        self.program = program
        self.faults = faults
        self.weights = set(capture.constants)
        self.lists = families(graph)
        self.unused = {value for node in graph.nodes() for value in node.results}.difference(count_uses(graph))
        # A size that follows from those of the inputs may be taken for a constant, if it was one while they changed.
        from_sizes = {value for value, sources in sources_of(graph).items() if not sources} - capture.from_data
        self.pinnable = from_sizes if all(each.is_exercised for each in capture.inputs) else set()
        self.settled = settled_values(capture)
        self.spelling = spelling
        self._parameters: dict[Hashable, tuple[Any, Static]] = {}

    def term(self, value: Value, memory: Memory) -> Any:
        """A static value, or a number that is known already."""
        return self._lifted(memory.terms[value])

    def _lifted(self, term: Any) -> Any:
        """The term, with a tensor or an array made a parameter of the program."""
        if not isinstance(term, paddle.Tensor | np.ndarray):
            return term
        key = (term.dtype, term.shape, term.tobytes()) if isinstance(term, np.ndarray) else id(term)
        if key not in self._parameters:
            self._parameters[key] = term, self.program.parameter(term)
        return self._parameters[key][1]

    def emit(self, node: Node, memory: Memory) -> None:
        if node.op == "expect":
            self._expect(node, memory)
        elif touches_list(node):
            family = self.lists.get(node.result) or self.lists[node.args[0]]
            memory.terms[node.result] = lists.emit(node, family, self._arguments(node, memory)[0])
        elif self._is_constant(node, memory):
            self._fold(node, memory)
        elif is_scalar_node(node):
            memory.terms[node.result] = numbers.compute(node, list(self._arguments(node, memory)[0]))
        elif node.op in PRIMITIVES:
            memory.terms[node.result] = self._primitive(node, memory)
        elif node.writes:
            self._write(node, memory)
        else:
            memory.terms.update(self._call(node, memory))
            if base := effects.base_of(node):
                for value in filter(memory.terms.__contains__, node.results):
                    memory.views[value] = self._view(node, base, value, memory)

    def _arguments(self, node: Node, memory: Memory) -> Any:
        return map_values(lambda value: self.term(value, memory), (node.args, node.kwargs))

    def _expect(self, node: Node, memory: Memory) -> None:
        if node.args[0] in self.settled:
            return
        (subject, expected), _ = self._arguments(node, memory)
        if isinstance(subject, Static):
            if type(expected) is not bool and node.location and node.args[0] not in self.pinnable:
                raise pinned(node.location)
            memory.conditions.append(paddle.equal(subject, typed(expected, dtype_of(node.args[0]))))
        elif subject != expected:
            paddle_static.fail()

    def _is_constant(self, node: Node, memory: Memory) -> bool:
        """Whether to compute the node at once: NumPy work on constants, or a constructor that static mode rounds."""
        has_static_operand = any(isinstance(memory.terms[value], Static) for value in node.operands)
        if has_static_operand or not (effects.is_call(node) or is_scalar_node(node)):
            return False
        if node.writes:
            return all(memory.owns(memory.terms[value]) for value in node.writes)
        return node.op in _CONSTANTS or any(map(effects.is_numpy, (*node.operands, *node.results)))

    def _fold(self, node: Node, memory: Memory) -> None:
        with self.program.eagerly():
            args, kwargs = map_values(memory.terms.__getitem__, (node.args, node.kwargs))
            result = function_of(node)(*args, **kwargs)
        terms = dict(zip(node.results, result if isinstance(node.result, tuple | list) else [result]))
        memory.terms.update(terms)
        given, made = _arrays_in(args), _arrays_in(terms.values())
        memory.arrays += [array for array in made if not any(np.may_share_memory(array, other) for other in given)]

    def _primitive(self, node: Node, memory: Memory) -> Any:
        if node.op == "constant":
            return node.args[0]
        shape = map_values(memory.terms.__getitem__, node.result.tensor.shape)
        return decomposed.emit(node.op, dtype_of(node.result), shape, *self._arguments(node, memory))

    def _call(self, node: Node, memory: Memory) -> dict[Value, Any]:
        """Add a call by replaying it or by decomposing it, whichever works, and give the terms of its results."""
        ways = [self._replayed, self._decomposed]
        is_numpy = any(map(effects.is_numpy, node.results))
        is_preferred = is_numpy or self.spelling is Spelling.PRIMITIVES or node.op in portable.NOT_IN_ONNX
        if not static_calls.is_cast(node) and (is_preferred or static_calls.loses_precision(node)):
            ways.reverse()
        if self.spelling is Spelling.FOR_ONNX and detection.is_substituted(node):
            ways.insert(0, self._substituted)
        failures = {}
        for way in ways:
            take_back = paddle_static.checkpoint()
            try:
                return way(node, memory)
            except ExportError:
                raise
            except Exception as error:  # static mode rejects arguments with every class of exception
                raise_if_interruption(error)
                take_back()
                failures[way] = error
        cause = failures[self._replayed]
        reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
        problem = f"`{node.op}` cannot be exported with these arguments: {reason}"
        raise refusal(node.location, problem, "use other operations here, or do this step outside the model") from cause

    def _replayed(self, node: Node, memory: Memory) -> dict[Value, Any]:
        result = static_calls.replay(node, *self._arguments(node, memory))
        return static_calls.matched(node.result, result, set(node.results) - self.unused)

    def _substituted(self, node: Node, memory: Memory) -> dict[Value, Any]:
        args, kwargs = self._arguments(node, memory)
        return static_calls.matched(node.result, detection.SUBSTITUTES[node.op](*args, **kwargs), node.results)

    def _decomposed(self, node: Node, memory: Memory) -> dict[Value, Any]:
        try:
            graph, inputs = decomposed.decompose(node, lambda value: self.term(value, memory))
        except Refusal as refused:
            if refused.fault:
                raise_if_interruption(refused.fault)
                place = node.location or Location(__file__, 1)
                self.faults.setdefault(refused.reason, Diagnostic("AJ901", refused.reason, place))
            raise
        inner = Memory(self.program, dict(zip(graph.inputs, inputs)))
        for primitive in graph.body.nodes:
            self.emit(replace(primitive, location=None), inner)  # with no location, what it expects is no pin
        memory.conditions += inner.conditions
        assert isinstance(graph.body.end, Return)
        return {old: inner.terms[new] for old, new in zip(node.results, graph.body.end.values) if new}

    def _view(self, node: Node, base: Value, value: Value, memory: Memory) -> View:
        others = {operand: memory.terms[operand] for operand in node.operands}

        def take(source: Static) -> Static:
            """The same view of `source`, which may be element numbers and so have another dtype."""
            dtype = numbers.static_dtype(source)
            twins = {old: Value(replace(old.tensor, dtype=dtype)) for old in (base, *node.results)}
            if dtype == dtype_of(base):
                twins = {}
            args, kwargs, result = map_values(lambda old: twins.get(old, old), (node.args, node.kwargs, node.result))
            scope = Memory(self.program, others | {twins.get(base, base): source})
            results = self._call(replace(node, args=args, kwargs=kwargs, result=result), scope)
            return self._lifted(results[twins.get(value, value)])

        return View(base, node, take)

    def _write(self, node: Node, memory: Memory) -> None:
        if node.op == effects.SET_STOP_GRADIENT:
            return
        target = node.writes[0]
        if effects.is_numpy(target):
            problem = "an array is changed in place by values that are known only at run time, or on only some paths"
            raise refusal(node.location, problem, "make it a tensor first")
        owner = memory.owner(target)
        if owner in self.weights or len(node.writes) > 1 or node.results:
            problem = f"`{node.op}` changes `{owner.name}`, and an exported model keeps no state between calls"
            raise refusal(node.location, problem, "call `eval()` first, or pass the state in and return it")
        index: Any = ...
        if node.op == "operator.setitem":
            (_, index, update), _ = self._arguments(node, memory)
        elif node.op in ("Tensor.fill_", "Tensor.zero_", "Tensor.set_value", "paddle.assign"):
            args, kwargs = self._arguments(node, memory)
            update = args[0] if node.op == "paddle.assign" else (*args[1:], *kwargs.values(), 0)[0]
        else:
            twin = _out_of_place(node)
            update = self._lifted(self._call(twin, memory)[twin.result])
        if isinstance(update, list | tuple):
            update = self._lifted(np.asarray(update, dtype_of(target)))
        memory.write(target, typed(update, dtype_of(target)), self.term(owner, memory), index)


def _arrays_in(args: Any) -> list[np.ndarray]:
    return [leaf for leaf in paddle.utils.flatten(list(args)) if isinstance(leaf, np.ndarray)]


def _out_of_place(node: Node) -> Node:
    """The call that gives what this one writes: `x.add(y)` for `x.add_(y)`."""
    pure = replace(node, result=Value(node.writes[0].tensor), writes=())
    if node.op == "paddle.increment":
        amount = argument(node.args, node.kwargs, 1, "value", 1)
        return replace(pure, op="operator.add", callee="", args=(node.writes[0], amount), kwargs={})
    if node.op in ("F.silu", "F.dropout"):
        kwargs = {keyword: value for keyword, value in node.kwargs.items() if keyword != "inplace"}
        return replace(pure, args=node.args[: 1 if node.op == "F.silu" else 4], kwargs=kwargs)
    if (name := OPS[node.op].out_of_place) in OPS:
        return replace(pure, op=name, callee="")
    raise refusal(node.location, f"`{node.op}` has no static form", "build a new tensor instead of changing one")
