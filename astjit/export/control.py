"""Turns the graph's branches, joins and loops into `if` and `while` operations.

Every block gives a list of values to whatever encloses it: the model's outputs at the top, and inside a loop or a join
the state of that, which is headed by the number of the exit taken, or by 0 for a jump.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import paddle

from astjit.bridge import paddle_static
from astjit.bridge.paddle_static import Static
from astjit.export.memory import Memory
from astjit.export.nodes import Nodes
from astjit.export.numbers import dtype_of, static_dtype, typed
from astjit.export.refusals import pinned, refusal
from astjit.ir.graph import Block, Graph, Join, Jump, Loop, Node, Return, ScalarType, Switch, Target, Value
from astjit.ir.liveness import Liveness
from astjit.ir.rewrite import is_list
from astjit.ops import effects
from astjit.passes.lists import rank_of


@dataclass
class _Structure:
    """Where a Loop or a Join is left and what it writes. Its body also holds whatever follows, unlike a `while`'s."""

    exits: list[Block]  # the blocks from which no path jumps to it
    repeats: bool  # whether any path does
    defined: list[Value]  # its parameters, and the values of its body
    written: set[Value]  # the tensors that it changes in place, and whatever those may be views of

    @classmethod
    def of(cls, loop: Target) -> "_Structure":
        blocks = list(Graph(body=loop.body).blocks())
        inner = [loop, *(block.end for block in blocks if isinstance(block.end, Target))]
        targets: dict[Block, set[Target]] = {}  # the enclosing ones that each block may jump to
        for block in reversed(blocks):
            own = {block.end.target} if isinstance(block.end, Jump) else set()
            targets[block] = own.union(*(targets[child] for child in block.children)) - {block.end}

        exits, pending = [], [loop.body]
        while pending:
            block = pending.pop()
            if targets[block].isdisjoint(inner):
                exits.append(block)
            else:
                pending += block.children
        nodes = [node for block in blocks for node in block.nodes]
        defined = [param for each in inner for param in each.params] + [v for node in nodes for v in node.results]
        return cls(exits, loop in targets[loop.body], defined, _written(nodes))


def _written(nodes: list[Node]) -> set[Value]:
    written: set[Value] = set()
    for node in reversed(nodes):
        written.update(node.writes if node.op != effects.SET_STOP_GRADIENT else ())
        if not written.isdisjoint(node.results) and (base := effects.base_of(node)):
            written.add(base)
    return written


@dataclass
class _Round:
    """One round of the innermost `while` that is being built, or the body of a join."""

    loop: Target
    structure: _Structure
    carried: dict[Value, Static]  # with what each was when the round began
    written: list[Value]  # the tensors from before the loop that it changes
    lasting: set[Value]  # whatever outlives a round

    def bound(self, memory: Memory, state: Sequence[Static], names: Container[Value]) -> Memory:
        """A copy of the memory in which these of the carried values stand for their parts of a state."""
        scope = memory.copy()
        scope.terms.update({value: term for value, term in zip(self.carried, state) if value in names})
        for value in self.written:
            scope.rebind(value, scope.terms[value])
        return scope


class Control:
    def __init__(self, graph: Graph, nodes: Nodes) -> None:
        self.nodes = nodes
        self.live = Liveness(graph).entry

    def block(self, block: Block, memory: Memory, within: _Round | None = None) -> list[Static]:
        """Add a block and all below it to the program, and give the values that it ends with."""
        if within and block in (exits := within.structure.exits):
            needed = [(value, value) for value in within.carried if value in self.live[block]]
            return self._state(exits.index(block) + 1, needed, memory, within)
        for node in block.nodes:
            self.nodes.emit(node, memory)
        match block.end:
            case Return(values=values):
                first, *others = (self._tensor(value, memory) for value in values if value)
                return [memory.enforced(first), *others]
            case Jump() if within:
                return self._state(0, block.bindings, memory, within)
            case Join() as join:
                return self._join(join, memory, within)
            case Switch() as switch:
                return self._switch(switch, memory, within)
            case Loop() as loop:
                return self._loop(loop, memory, within)
        raise AssertionError(f"a block ends in {block.end!r}")

    def _tensor(self, value: Value, memory: Memory) -> Static:
        return typed(self.nodes.term(value, memory), dtype_of(value))

    def _state(self, exit: int, passed: list[tuple[Value, Value]], memory: Memory, within: _Round) -> list[Static]:
        _check_views(passed, memory, within)
        current = {name: self._tensor(value, memory) for name, value in (*zip(within.written, within.written), *passed)}
        return [memory.enforced(typed(exit, "int64")), *(within.carried | current).values()]

    def _switch(self, switch: Switch, memory: Memory, within: _Round | None) -> list[Static]:
        subject = memory.terms[switch.subject]
        if not isinstance(subject, Static):
            return self.block(switch.arms[subject], memory, within)
        if any(type(key) is not bool for key in switch.arms):
            raise pinned(switch.location)
        subject = memory.enforced(subject)
        if_true, if_false = (partial(self.block, switch.arms[key], memory.copy(), within) for key in (True, False))
        return _branch(subject, if_true, if_false, switch)

    def _join(self, join: Join, memory: Memory, within: _Round | None) -> list[Static]:
        structure = _Structure.of(join)
        arms = self._round(join, structure, {param: self._placeholder(param) for param in join.params}, memory)
        exit, *final = self.block(join.body, memory, arms)
        memory = arms.bound(memory, final, arms.carried)
        if not structure.exits:
            memory.conditions.append(paddle.equal(exit, typed(0, "int64")))  # which carries what the arms expect
        return self._dispatch(exit, [*enumerate(structure.exits, 1), (0, join.after)], memory, within, join)

    def _round(self, target: Target, structure: _Structure, params: dict[Value, Static], memory: Memory) -> _Round:
        """The state as a loop or a join is entered: what its exits need, its parameters, and what it writes."""
        owners = {memory.owner(value) for value in structure.written if value in memory.terms}
        written = [value for value in memory.terms if value in owners]
        needed = {value for block in structure.exits for value in self.live[block]}
        state = {value: self._placeholder(value) for value in structure.defined if value in needed} | params
        state |= {value: self._tensor(value, memory) for value in written}
        return _Round(target, structure, state, written, {*memory.terms, *state})

    def _placeholder(self, value: Value) -> Static:
        """What the state holds for a value that only some paths compute."""
        if is_list(value):
            return paddle.zeros([1] * rank_of(value, self.nodes.lists[value]), dtype_of(value))
        return paddle.zeros([] if isinstance(value.type, ScalarType) else value.tensor.example_shape, dtype_of(value))

    def _loop(self, loop: Loop, memory: Memory, within: _Round | None) -> list[Static]:
        structure = _Structure.of(loop)
        if not structure.repeats:
            memory.terms.update({param: memory.terms[value] for param, value in zip(loop.params, loop.initial)})
            return self.block(loop.body, memory, within)
        params = {param: self._tensor(value, memory) for param, value in zip(loop.params, loop.initial)}
        first = self._round(loop, structure, params, memory)
        _check_views(zip(loop.params, loop.initial), memory, replace(first, lasting=set(first.written)))

        def body(state: list[Static]) -> list[Static]:
            this_round = replace(first, carried=dict(zip(first.carried, state[1:])))
            return self.block(loop.body, first.bound(memory, state[1:], {*loop.params, *first.written}), this_round)

        exit, *final = _while([memory.enforced(typed(0, "int64")), *first.carried.values()], body)
        memory = first.bound(memory, final, first.carried)
        return self._dispatch(exit, list(enumerate(structure.exits, 1)), memory, within, loop)

    def _dispatch(
        self, taken: Static, exits: list[tuple[int, Block]], memory: Memory, within: _Round | None, loop: Target
    ) -> list[Static]:
        """Go on after a `while` or a join's `if`, at the exit whose number is `taken`."""
        (number, block), *others = exits
        if not others:
            return self.block(block, memory, within)
        this = partial(self.block, block, memory.copy(), within)
        rest = partial(self._dispatch, taken, others, memory, within, loop)
        return _branch(paddle.equal(taken, typed(number, "int64")), this, rest, loop)


def _branch(
    condition: Static,
    if_true: Callable[[], list[Static]],
    if_false: Callable[[], list[Static]],
    source: Switch | Target,
) -> list[Static]:
    signatures = []

    def arm(build: Callable[[], list[Static]]) -> list[Static]:
        values = build()
        signatures.append(", ".join(f"{value.ndim}-d {static_dtype(value)}" for value in values))
        if signatures[0] != signatures[-1]:
            problem = f"the paths that part here return different things: ({signatures[0]}) and ({signatures[1]})"
            raise refusal(source.location, problem, "return the same number of tensors, with the same ranks and dtypes")
        return values

    return paddle_static.branch(condition, partial(arm, if_true), partial(arm, if_false))


def _while(initial: list[Static], body: Callable[[list[Static]], list[Static]]) -> list[Static]:
    """Add a `while`. Many operations need to know their sizes, so each is constant until a trial round changes it."""
    shapes = [list(value.shape) for value in initial]
    while True:
        widened: list[list[int]] = []

        def round_(state: list[Static], widened: list[list[int]] = widened) -> tuple[Static, list[Static]]:
            following = body(state)
            for old, new in zip(state, following):
                widened.append([before if before == after else -1 for before, after in zip(old.shape, new.shape)])
            return paddle.equal(following[0], typed(0, "int64")), following

        take_back = paddle_static.checkpoint()
        final = paddle_static.loop(initial, shapes, round_)
        if widened == shapes:
            return final
        take_back()
        shapes = widened


def _check_views(passed: Iterable[tuple[Value, Value]], memory: Memory, within: _Round) -> None:
    """Refuse a view of a written tensor in a loop's state, which holds values and so cuts it off from its base."""
    changed = within.structure.written
    for name, value in passed if changed else ():
        owner = memory.owner(value)
        if owner is not value and owner in within.lasting and (name in changed or owner in changed):
            problem = "this loop carries a view of a tensor that is also changed in place"
            raise refusal(within.loop.location, problem, "carry a `clone()` of the view")
