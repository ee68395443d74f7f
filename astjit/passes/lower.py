"""Replace calls by their decompositions, and every `Varying` size by an int or a scalar Value."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import filterfalse
from typing import Any, NamedTuple

from astjit.bridge.paddle_internals import IS_OLD
from astjit.ir.graph import (
    Block,
    Graph,
    Join,
    Jump,
    Loop,
    Node,
    Return,
    ScalarType,
    Switch,
    Target,
    TensorType,
    Value,
    map_values,
)
from astjit.ir.primitives import ARITHMETIC, DTYPES, SCALARS
from astjit.ir.rewrite import is_list, is_tensor, requires_grad, touches_list
from astjit.ir.sizes import Extent, atoms_of
from astjit.ir.verify import verified
from astjit.ops import OPS, arguments, effects
from astjit.ops.builder import Refusal, check
from astjit.ops.emitter import Emitter, Predicate
from astjit.ops.scalars import Scalar, example, extent_of, kind_of, same
from astjit.ops.strided_places import Write, place_of, retaken, updated
from astjit.ops.tensors import Tensor
from astjit.passes.equal_sizes import like_facts
from astjit.passes.lists import Family, families, rank_of
from astjit.passes.piles import Pile, lower_list_node
from astjit.passes.purify import has_pure_form, reads_while_writing

_LEAST_SAMPLED, _SAMPLED_PART = 256, 6  # of a graph with so many nodes, one part in so many is lowered on trial


class Lowered(NamedTuple):
    graph: Graph
    refusals: dict[Node, Refusal]  # the calls of the old graph that stay, and why


class _Origin(NamedTuple):
    """Where a tensor's elements lie."""

    owner: Value  # of the memory
    version: Tensor  # what the owner held when the tensor was taken of it
    is_sure: bool = True  # or else the tensor may be a copy


class _Meeting(NamedTuple):
    """A join whose body is being lowered. Its parameters are still the old graph's."""

    join: Join
    block: Block  # that it ends
    atoms: int  # how many there were before its body
    arrivals: list[tuple[Jump, list[list[tuple[Any, Value]]]]]  # with each size of each value, as a term and as a Value


class _ListRefused(Exception):
    """Ends a lowering, since no node that stays could take a pile."""


@verified
def lower(graph: Graph, supported: Predicate = lambda node: True) -> Lowered:
    """A new graph, in which each call that has a decomposition into `supported` primitives is replaced by it.

    Inputs keep their order. An input, or the result of a node that stays, is the same Value if its sizes are static.
    A write gives the owner of the memory a new version, of which its views are taken again when they are next read. So
    the result of a graph that writes is right only if nothing is refused.
    """
    first = _Lowering(supported)
    try:
        lowered = first.run(graph, _early_facts(graph, supported))
    except _ListRefused:
        return Lowered(Graph(body=Block([], Return(0, ()))), first.refusals)
    if not (first.renamed_late and len(first.input_facts) > first.assumed):
        return lowered
    # Kernels do not fuse well across a change of a size's name. So what has turned out to hold of the inputs is assumed
    # from the start, which leaves such changes to the inputs alone.
    return _Lowering(supported).run(graph, first.input_facts)


def _early_facts(graph: Graph, supported: Predicate) -> list[Extent]:
    """What the start of a long graph shows of its inputs' sizes, which mostly spares lowering all of it twice."""
    tensors = [value for value in graph.inputs if is_tensor(value) and not value.tensor.is_static]
    if len(tensors) < 2 or len(graph.body.nodes) < _LEAST_SAMPLED or families(graph):
        return []
    start = _Lowering(supported)
    start.run(replace(graph, body=Block(graph.body.nodes[: len(graph.body.nodes) // _SAMPLED_PART], Return(0, ()))))
    sizes = {value: start.input_sizes[value] for value in tensors}
    return start.input_facts + like_facts(sizes, start.input_facts)


@verified
def build_update(inputs: list[Value], function: Callable[..., Iterable[tuple[Tensor, Tensor]]], name: str) -> Graph:
    """A graph that overwrites inputs of static sizes. The function takes their terms, and pairs old with new."""
    lowering = _Lowering(lambda node: True)
    with lowering.building():
        for old, new in function(*map(lowering.term, lowering.define(inputs))):
            lowering.overwrite(old.value, old, Write(old, new))
    return Graph(inputs, Block(lowering.nodes, Return(0, ())), name)


class _Lowering(Emitter):
    """One walk over a graph, which writes the lowered one."""

    def __init__(self, supported: Predicate) -> None:
        super().__init__(supported, IS_OLD)
        self.refusals: dict[Node, Refusal] = {}
        self.terms: dict[Value, Any] = {}  # the Tensor, Scalar or constant that each old Value has become
        self.inputs: set[Value] = set()
        self.origins: dict[Value, _Origin] = {}  # of views
        self.versions: dict[Value, tuple[Tensor, Node]] = {}  # on this path, what each owner's last write left in it
        self.targets: dict[Target, Target] = {}
        self.meetings: dict[Block, _Meeting] = {}  # by the new block that follows each
        self.families: dict[Value, Family] = {}
        self.branched = False  # whether the examples in sight may come from different runs
        self.input_facts: list[Extent] = []  # expressions in the inputs' sizes and numbers that must be 0
        self.assumed = 0  # how many of those it began with
        self.input_sizes: dict[Value, list[Extent]] = {}

    def run(self, graph: Graph, facts: Sequence[Extent] = ()) -> Lowered:
        with self.building():
            body, self.families = Block(self.nodes), families(graph)
            self.takes_gradients = any(node.op == effects.GRAD for node in graph.nodes())
            inputs, self.inputs = self.define(graph.inputs), set(graph.inputs)
            input_atoms = len(self.numbers.atoms)
            shapes = ((value, self.terms[value].shape) for value in filter(is_tensor, graph.inputs))
            self.input_sizes = {value: list(map(extent_of, shape)) for value, shape in shapes}
            for zero in facts:
                self.numbers.expect_zero(zero)
            self.assumed = len(self.numbers.zeros_among(input_atoms))
            pending: list[tuple[Block, Block, Any, Any, Any]] = [(graph.body, body, None, self.numbers.mark(), {})]
            while pending:
                old, new, fact, mark, self.versions = pending.pop()
                self.numbers.forget_since(mark)
                if meeting := self.meetings.pop(new, None):
                    if not meeting.arrivals:  # every way to it has turned out to exit
                        meeting.block.nodes += meeting.join.body.nodes
                        meeting.block.end = meeting.join.body.end
                        continue
                    self.meet(meeting)
                self.nodes = new.nodes
                self.branched = graph.is_mixed or old is not graph.body
                if fact is not None:
                    self.numbers.learn(*fact)
                old = self.lower_nodes(old)
                if new is body:
                    self.input_facts = self.numbers.zeros_among(input_atoms)
                children = self.lower_end(old, new)
                mark = self.numbers.mark()
                pending += [(below, copy, fact, mark, dict(self.versions)) for below, copy, fact in reversed(children)]
        return Lowered(replace(graph, inputs=inputs, body=body), self.refusals)

    def lower_nodes(self, block: Block) -> Block:
        """Lower a block's nodes, and those past each Switch that is decided. Gives the block at which it stopped."""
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
        """Lower a terminator. Gives the blocks below, old and new, and what is known on entering each."""
        end = old.end
        if isinstance(end, Return):
            new.end = replace(end, values=map_values(self.value, end.values))
        elif isinstance(end, Jump):
            new.end = jump = Jump(self.targets[end.target], self.passed(end.values, end.target.params))
            if isinstance(jump.target, Join):
                shapes = [self.term(value).shape if is_tensor(value) else () for value in end.values]
                sizes = [[(size, self.numbers.value(size)) for size in shape] for shape in shapes]
                self.meetings[jump.target.after].arrivals.append((jump, sizes))
        elif isinstance(end, Join):
            new.end = self.targets[end] = join = replace(end, body=Block(), after=Block())
            self.meetings[join.after] = _Meeting(join, new, len(self.numbers.atoms), [])
            return [(end.body, join.body, None), (end.after, join.after, None)]
        elif isinstance(end, Switch):
            arms = {key: Block() for key in end.arms}
            new.end = replace(end, subject=self.value(end.subject), arms=arms)
            return [(end.arms[key], arms[key], (self.terms[end.subject], key)) for key in arms]
        elif isinstance(end, Loop):
            initial = self.passed(end.initial, end.params)
            body = Block()
            self.nodes = body.nodes
            params = tuple(value for param in end.params for value in self.parameters(param))
            new.end = self.targets[end] = replace(end, params=params, initial=initial, body=body)
            return [(end.body, body, None)]
        return []

    def passed(self, values: Sequence[Value], params: Sequence[Value]) -> tuple[Value, ...]:
        """The values for a target's parameters, checked to have the sizes that these take for constant."""
        for value, param in zip(values, params):
            if isinstance(param.type, TensorType):
                for size, declared in zip(self.terms[value].shape, param.type.shape):
                    if isinstance(declared, int):
                        self.expect(size, declared)
        terms = (self.terms[value].shape if is_list(value) else [self.term(value)] for value in values)
        return tuple(self.lowered(term) for group in terms for term in group)

    def parameters(self, param: Value) -> list[Value]:
        """Bring in a parameter. Of a list, only the sizes of its pile are passed."""
        if not is_list(param):
            return self.define([param])
        sizes = [Value(ScalarType(int), 2) for _ in range(rank_of(param, self.families[param]))]
        self.terms[param] = Pile(self.families[param], [self.numbers.atom(size, natural=True) for size in sizes])
        return sizes

    def meet(self, meeting: _Meeting) -> None:
        """Bring in a join's parameters. A size that its arms do not agree on is one more."""
        self.nodes = meeting.block.nodes
        params: list[Value] = []
        further: list[Value] = []
        for at, param in enumerate(meeting.join.params):
            if not is_tensor(param):
                params += self.parameters(param)
                continue
            shape: list[Any] = list(param.tensor.shape)
            for axis, declared in enumerate(shape):
                if isinstance(declared, int):
                    continue
                shape[axis], *others = (sizes[at][axis][0] for _, sizes in meeting.arrivals)
                is_older = max(atoms_of(extent_of(shape[axis])), default=-1) < meeting.atoms
                if not (is_older and all(same(shape[axis], other) for other in others)):
                    further.append(Value(ScalarType(int), declared.example))
                    shape[axis] = self.numbers.atom(further[-1], natural=True)
                    for jump, sizes in meeting.arrivals:
                        jump.values += (sizes[at][axis][1],)
            params.append(replace(param, type=replace(param.tensor, shape=self.operand(tuple(shape)))))
            self.terms[param] = Tensor(params[-1], param.tensor.dtype, shape, param.tensor.requires_grad)
        meeting.join.params = (*params, *further)

    def lower_node(self, node: Node) -> None:
        self.location, self.grad_enabled = node.location, node.grad_enabled
        if node.op in SCALARS and self.fold(node):
            return
        if not effects.is_call(node):
            self.keep(node)
        elif refusal := self.try_decomposing(node):
            self.refusals[node] = refusal
            if self.family_of(node):
                raise _ListRefused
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
                check(all(kind_of(arg) in (int, float, bool) for arg in args), "a number is one of NumPy's")
                self.terms[node.result] = number = self.numbers.compute(name, *args, recorded=node.result)
                # Its operands' examples may come from other rounds or runs, and its readers must go by its own.
                if self.branched and isinstance(number, Scalar) and node.result.example not in (None, number.example):
                    self.terms[node.result] = self.numbers.renamed(number, node.result.example)
            except (Refusal, ArithmeticError, ValueError):
                return False
        else:
            return False
        return True

    def keep(self, node: Node) -> None:
        """Copy a node that is not lowered."""
        args, kwargs = map_values(self.argument, (node.args, node.kwargs))
        for written in node.writes:
            self.terms[written].elements = None
        kept = replace(node, args=args, kwargs=kwargs, writes=tuple(map(self.value, node.writes)))
        results = dict(zip(node.results, self.define(node.results, by=kept)))
        kept.result = map_values(results.__getitem__, node.result)

    def define(self, values: Sequence[Value], by: Node | None = None) -> list[Value]:
        """Bring in values that no primitive computes, and read those of their sizes that are not known."""
        defined = {value: value for value in values}
        for value in filterfalse(is_tensor, values):
            self.terms[value] = value if is_list(value) else self.numbers.atom(value)
        reads = []
        for value in filter(is_tensor, values):
            kind = value.tensor
            shape: list[Any] = list(kind.shape)
            if not kind.is_static:
                defined[value] = replace(value)
                for axis, size in enumerate(shape):
                    if not isinstance(size, int):
                        reads.append(Node("size", (defined[value], axis), result=Value(ScalarType(int), size.example)))
                        shape[axis] = self.numbers.atom(reads[-1].result, natural=True)
                defined[value].type = replace(kind, shape=tuple(map(self.numbers.argument, shape)))
            self.terms[value] = Tensor(defined[value], kind.dtype, shape, kind.requires_grad)
        if by is not None:
            self.nodes.append(by)
        for node in reads:
            self.add(node)
        return list(defined.values())

    def try_decomposing(self, node: Node) -> Refusal | None:
        """Add the call's primitives, or else nothing. A fault costs only this call, and is passed on in the refusal."""
        start, mark = len(self.nodes), self.numbers.mark()
        self.takes_empty = OPS[node.op].takes_empty and not any(map(requires_grad, node.results))
        try:
            types = [value.tensor for value in (*node.operands, *node.results) if is_tensor(value)]
            check(all(each.dtype in DTYPES and each.device == "cpu" for each in types), "native code lacks its dtype")
            if family := self.family_of(node):
                self.differentiable = False
                self.terms[node.result] = lower_list_node(self, node, family, map_values(self.term, node.args))
            else:
                (self.write if node.writes else self.decompose)(node)
            return None
        except Exception as error:
            del self.nodes[start:]
            self.numbers.forget_since(mark)
            self.location = node.location
            if isinstance(error, Refusal):
                return Refusal(error.reason)  # without a traceback, which would keep this lowering alive
            return Refusal(f"internal fault while lowering `{node.op}`: {error!r}", error)

    def family_of(self, node: Node) -> Family | None:
        """The list that a node makes or reads, if any."""
        return (self.families.get(node.result) or self.families[node.args[0]]) if touches_list(node) else None

    def decompose(self, node: Node) -> None:
        function, results = OPS[node.op].decomposition, node.results
        if function is None or not results:
            raise Refusal("it has no native form")
        check(all(map(is_tensor, results)), "it gives a number")
        self.dtype, self.shape = results[0].tensor.dtype, results[0].tensor.example_shape
        self.differentiable = any(map(requires_grad, results))
        start = len(self.nodes)
        outcome = arguments.call(function, *map_values(self.term, (node.args, node.kwargs)))
        terms = list(outcome) if isinstance(outcome, tuple | list) else [outcome]
        check(len(terms) == len(results), "it gives further results")
        made = {primitive.result for primitive in self.nodes[start:]}
        terms = [self.as_recorded(term, value, made) for term, value in zip(terms, results)]
        self.check_supported(self.nodes[start:])
        self.terms.update(zip(results, terms))
        if base := effects.base_of(node):
            owner, _, is_sure = self.origin(base)
            origin = _Origin(owner, self.term(owner), is_sure and OPS[node.op].shares)
            self.origins.update(dict.fromkeys(results, origin))

    def write(self, node: Node) -> None:
        """Lower a call that works in place, to the next version of the tensor that owns the memory."""
        op, target, start = OPS[node.op], node.writes[0], len(self.nodes)
        if not (op.pure and op.pure.decomposition and has_pure_form(node)):
            raise Refusal("it has no native form")
        owner, _, is_sure = self.origin(target)
        check(is_sure, "it writes into what may be a copy")
        check(not any(map(requires_grad, node.operands)), "an operand requires a gradient")
        check(not reads_while_writing(node, lambda x: self.origin(x).owner), "it reads the memory that it writes")
        self.dtype, self.shape, self.differentiable = target.tensor.dtype, target.tensor.example_shape, False
        write = arguments.call(op.assignment or op.pure.decomposition, *map_values(self.term, (node.args, node.kwargs)))
        write = write if op.assignment else Write(self.term(target), write)
        check(write.value.dtype == self.dtype, "eager gives another dtype")
        check(write.index is None or not target.is_strided, "Paddle misplaces indices into a strided tensor")
        old = self.term(owner)
        new = self.overwrite(self.terms[owner].value, old, write) if owner in self.inputs else updated(old, write)
        self.check_supported(self.nodes[start:])
        self.versions[owner] = new, node

    def as_recorded(self, term: Tensor, recorded: Value, made: set[Value]) -> Tensor:
        """Check that a result has the type that eager gave, and give it a node of its own if it has none."""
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

    def origin(self, value: Value) -> _Origin:
        return self.origins.get(value) or _Origin(value, self.terms[value])

    def term(self, value: Value) -> Any:
        """What a Value of the old graph is at this point: a tensor shows the writes so far."""
        term = self.resolve(self.terms[value])
        if not self.versions or (origin := self.origin(value)).owner not in self.versions:
            return term
        latest, write = self.versions[origin.owner]
        if latest is origin.version:
            return term
        if origin.is_sure and place_of(term, origin.version):
            return retaken(term, origin.version, latest)
        self.refusals[write] = Refusal("a tensor that may be a view or a copy is read after it")
        return term

    def argument(self, value: Value) -> Any:
        term = self.term(value)
        return term.value if isinstance(term, Tensor) else self.numbers.argument(term)

    def value(self, value: Value) -> Value:
        return self.lowered(self.term(value))

    def lowered(self, term: Any) -> Value:
        return term.value if isinstance(term, Tensor) else self.numbers.value(term)
