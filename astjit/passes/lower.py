"""Replace calls by their decompositions, and every `Varying` size by an int or a scalar Value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from astjit.ir.graph import (
    Block,
    Graph,
    Jump,
    Loop,
    Node,
    Return,
    ScalarType,
    Switch,
    TensorType,
    Value,
    Varying,
    map_values,
    values_in,
)
from astjit.ir.primitives import ARITHMETIC, DTYPES, PRIMITIVES, SCALARS
from astjit.ir.rewrite import is_tensor, requires_grad
from astjit.ir.sizes import Extent
from astjit.ir.verify import verified
from astjit.ops import CALLS, OPS, arguments, effects
from astjit.ops.builder import Refusal, check
from astjit.ops.scalars import Scalar, example, kind_of
from astjit.ops.tensors import Tensor
from astjit.passes.emitter import Emitter, Predicate


class Lowered(NamedTuple):
    graph: Graph
    refusals: dict[Node, Refusal]  # the calls of the old graph that stay, and why


@verified
def lower(graph: Graph, supported: Predicate = lambda node: True) -> Lowered:
    """A new graph, in which each call that has a decomposition into `supported` primitives is replaced by it.

    Inputs keep their order. An input, or the result of a node that stays, is the same Value if its sizes are static.
    """
    first = _Lowering(supported)
    lowered = first.run(graph)
    if not (first.renamed_late and first.input_facts):
        return lowered
    # Kernels do not fuse well across a change of a size's name. So what has turned out to hold of the inputs is assumed
    # from the start, which leaves such changes to the inputs alone.
    return _Lowering(supported).run(graph, first.input_facts)


@verified
def build(inputs: list[Value], function: Callable[..., Any], name: str) -> Graph:
    """The primitives that a function of symbolic terms writes, as a decomposition does, for inputs of static sizes."""
    lowering = _Lowering(lambda node: True)
    with lowering.building():
        results = tuple(result.value for result in function(*map(lowering.term, lowering.define(inputs))))
    return Graph(inputs, Block(lowering.nodes, Return(0, results)), name)


def _has_static_results(node: Node) -> bool:
    """Whether nothing that decides a call's sizes is left to run time, whatever the recorder had to assume."""
    op, operands = CALLS.get(node.op), node.operands
    if op is None or not all(isinstance(x.type, TensorType) and x.type.is_static for x in operands):
        return False
    if node.op == "operator.getitem":  # by a mask, or by a slice whose bounds are tensors
        return len(operands) == 1
    return not op.is_sized(node.args, node.kwargs, lambda argument: any(values_in(argument)))


class _Lowering(Emitter):
    """Walks the graph once."""

    def __init__(self, supported: Predicate) -> None:
        super().__init__(supported)
        self.refusals: dict[Node, Refusal] = {}
        self.terms: dict[Value, Any] = {}  # the Tensor, Scalar or constant that each old Value has become
        self.loops: dict[Loop, Loop] = {}
        self.branched = False  # whether the examples in sight may come from different runs
        self.input_facts: list[Extent] = []  # expressions in the inputs' sizes and numbers that must be 0

    def run(self, graph: Graph, facts: Sequence[Extent] = ()) -> Lowered:
        with self.building():
            return Lowered(self.lower_graph(graph, facts), self.refusals)

    def lower_graph(self, graph: Graph, facts: Sequence[Extent]) -> Graph:
        body = Block(self.nodes)
        inputs = self.define(graph.inputs)
        input_atoms = self.numbers.atom_count
        for zero in facts:
            self.numbers.expect_zero(zero)
        pending: list[tuple[Block, Block, Any, Any]] = [(graph.body, body, self.numbers.mark(), None)]
        while pending:
            old, new, mark, fact = pending.pop()
            self.numbers.forget_since(mark)
            self.nodes = new.nodes
            self.branched = old is not graph.body
            if fact is not None:
                self.numbers.learn(*fact)
            old = self.lower_nodes(old)
            if new is body:
                self.input_facts = self.numbers.zeros_among(input_atoms)
            children = self.lower_end(old, new)
            pending += [(below, copy, self.numbers.mark(), fact) for below, copy, fact in reversed(children)]
        return replace(graph, inputs=inputs, body=body)

    def lower_nodes(self, block: Block) -> Block:
        """Also goes on through Switches that are decided. Gives the block at which it stopped."""
        while True:
            for node in block.nodes:
                self.lower_node(node)
            if not isinstance(block.end, Switch):
                return block
            subject = self.resolve(self.terms[block.end.subject])
            if isinstance(subject, Scalar) or subject not in block.end.arms:
                return block
            block = block.end.arms[subject]
            self.branched = True

    def lower_end(self, old: Block, new: Block) -> list[tuple[Block, Block, Any]]:
        """Gives the blocks below, old and new, and what is known on entering each."""
        end = old.end
        if isinstance(end, Return):
            new.end = replace(end, values=map_values(self.value, end.values))
        elif isinstance(end, Jump):
            new.end = Jump(self.loops[end.loop], self.passed(end.values, end.loop.params))
        elif isinstance(end, Switch):
            arms = {key: Block() for key in end.arms}
            new.end = replace(end, subject=self.value(end.subject), arms=arms)
            return [(end.arms[key], arms[key], (self.terms[end.subject], key)) for key in arms]
        elif isinstance(end, Loop):
            initial = self.passed(end.initial, end.params)
            body = Block()
            self.nodes = body.nodes
            params = tuple(self.define(end.params, trust_sizes=False))
            new.end = self.loops[end] = replace(end, params=params, initial=initial, body=body)
            return [(end.body, body, None)]
        return []

    def passed(self, values: Sequence[Value], params: Sequence[Value]) -> tuple[Value, ...]:
        """The values for a loop's parameters, checked to have the sizes that these take for constant."""
        for value, param in zip(values, params):
            if isinstance(param.type, TensorType):
                for size, declared in zip(self.terms[value].shape, param.type.shape):
                    if isinstance(declared, int):
                        self.expect(size, declared)
        return tuple(map(self.value, values))

    def lower_node(self, node: Node) -> None:
        self.location, self.grad_enabled = node.location, node.grad_enabled
        if node.op in SCALARS and self.fold(node):
            return
        if node.op in PRIMITIVES and node.op not in SCALARS:
            self.copy_primitive(node)
        elif not effects.is_call(node):
            self.keep(node)
        elif refusal := self.try_decomposing(node):
            self.refusals[node] = refusal
            self.keep(node)

    def fold(self, node: Node) -> bool:
        """Take a scalar node into the canonical arithmetic, if it is plain Python arithmetic."""
        args = map_values(self.term, node.args)
        name = OPS[node.op].attribute
        if name == "expect":
            self.expect(*args)
        elif name == "size" and isinstance(args[1], int):
            self.terms[node.result] = args[0].shape[args[1]]
        elif name == "item" and args[0].elements:
            self.terms[node.result] = args[0].elements[0]
        elif name == "constant":
            self.terms[node.result] = args[0]
        elif name in ARITHMETIC and not node.kwargs:
            try:
                check(all(kind_of(arg) in (int, float, bool) for arg in args))
                self.terms[node.result] = self.numbers.compute(name, *args, recorded=node.result)
            except (Refusal, ArithmeticError, ValueError):
                return False
        else:
            return False
        return True

    def keep(self, node: Node) -> None:
        args, kwargs = map_values(self.argument, (node.args, node.kwargs))
        for written in node.writes:
            self.terms[written].elements = None
        kept = replace(node, args=args, kwargs=kwargs, writes=tuple(map(self.value, node.writes)))
        results = dict(zip(node.results, self.define(node.results, by=kept, static=_has_static_results(kept))))
        kept.result = map_values(results.__getitem__, node.result)

    def copy_primitive(self, node: Node) -> None:
        declared = node.result.tensor
        self.differentiable = declared.requires_grad
        shape = [self.terms[size] if isinstance(size, Value) else size for size in declared.shape]
        args, kwargs = map_values(self.term, (node.args, node.kwargs))
        self.terms[node.result] = self.primitive(node.op, args, kwargs, declared.dtype, shape, declared.requires_grad)

    def define(
        self, values: Sequence[Value], by: Node | None = None, trust_sizes: bool = True, static: bool = False
    ) -> list[Value]:
        """Bring in values that no primitive computes, and read those of their sizes that are not known."""
        defined = {value: value for value in values}
        for value in values:
            if isinstance(value.type, ScalarType):
                self.terms[value] = self.numbers.atom(value)
        reads = []
        for value in values:
            if not isinstance(value.type, TensorType):
                continue
            shape: list[Any] = list(value.type.shape)
            if not value.type.is_static:
                defined[value] = replace(value)
            for axis, size in enumerate(shape):
                if static and isinstance(size, Varying):
                    shape[axis] = size.example
                elif trust_sizes and size in self.terms:
                    shape[axis] = self.terms[size]
                elif not isinstance(size, int):
                    read = Value(ScalarType(int), size.example)
                    reads.append(Node("size", (defined[value], axis), result=read))
                    shape[axis] = self.numbers.atom(read, natural=True)
                    if isinstance(size, Value):
                        self.terms.setdefault(size, shape[axis])
            if not value.type.is_static:
                defined[value].type = replace(value.type, shape=tuple(map(self.numbers.argument, shape)))
            self.terms[value] = Tensor(defined[value], value.type.dtype, shape, value.type.requires_grad)
        if by is not None:
            self.nodes.append(by)
        for node in reads:
            self.add(node)
        return list(defined.values())

    def try_decomposing(self, node: Node) -> Refusal | None:
        """Add the call's primitives, or else nothing. A fault costs only this call, and is passed on in the refusal."""
        start, mark = len(self.nodes), self.numbers.mark()
        try:
            self.decompose(node)
            return None
        except Exception as error:
            del self.nodes[start:]
            self.numbers.forget_since(mark)
            self.location = node.location
            if isinstance(error, Refusal):
                return Refusal(error.reason)  # without a traceback, which would keep this lowering alive
            return Refusal(f"internal fault while lowering `{node.op}`: {error!r}", error)

    def decompose(self, node: Node) -> None:
        function, results = OPS[node.op].decomposition, node.results
        if function is None or node.writes or not results:
            raise Refusal("it has no native form")
        types = [value.type for value in node.operands + results if isinstance(value.type, TensorType)]
        check(all(each.dtype in DTYPES and each.device == "cpu" for each in types), "native code lacks its dtype")
        check(all(map(is_tensor, results)), "it gives a number")
        self.dtype, self.shape = results[0].tensor.dtype, results[0].tensor.example_shape
        self.differentiable = any(map(requires_grad, results))
        start = len(self.nodes)
        outcome = arguments.call(function, *map_values(self.term, (node.args, node.kwargs)))
        terms = list(outcome) if isinstance(outcome, tuple | list) else [outcome]
        check(len(terms) == len(results), "it gives further results")
        made = {made.result for made in self.nodes[start:]}
        terms = [self.as_recorded(term, value, made) for term, value in zip(terms, results)]
        self.check_supported(self.nodes[start:])
        self.terms.update(zip(results, terms))

    def as_recorded(self, term: Tensor, recorded: Value, made: set[Value]) -> Tensor:
        """A result of its own, if it has the type that eager gave."""
        check(isinstance(term, Tensor) and term.dtype == recorded.tensor.dtype, "eager gives another dtype")
        check(term.ndim == len(recorded.tensor.shape), "eager gives another shape")
        for size, seen in zip(term.shape, recorded.tensor.example_shape):
            check(example(size) == seen or (self.branched and isinstance(size, Scalar)), "eager gives another shape")
        is_tracked = recorded.tensor.requires_grad
        check(term.requires_grad or not is_tracked, "eager gives it a gradient")
        if term.value not in made or term.requires_grad != is_tracked:
            elements = term.elements
            term = self.emit("reshape", [term], {}, term.dtype, term.shape, detach=not is_tracked)
            term.elements = elements
        made.discard(term.value)
        return term

    def term(self, value: Value) -> Any:
        return self.resolve(self.terms[value])

    def argument(self, value: Value) -> Any:
        term = self.terms[value]
        return term.value if isinstance(term, Tensor) else self.numbers.argument(term)

    def value(self, value: Value) -> Value:
        term = self.terms[value]
        return term.value if isinstance(term, Tensor) else self.numbers.value(term)
