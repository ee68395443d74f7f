"""Turns the graph's tree of paths into nested `if` and `while` operations.

Every block gives a list of values to whatever encloses it: the model's outputs at the top, and inside a loop that
loop's state, which is headed by the number of the exit taken, or by 0 to go on.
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
from astjit.ir.graph import Block, Graph, Jump, Loop, Node, Return, ScalarType, Switch, Value
from astjit.ir.liveness import Liveness
from astjit.ops import effects


@dataclass
class _Structure:
    """Where a Loop ends and what it writes. Its body also holds whatever follows it, unlike a `while`'s."""

    exits: list[Block]  # the blocks at which the loop is over
    repeats: bool  # whether any path jumps back to its head
    defined: list[Value]  # its parameters, and the values of its body
    written: set[Value]  # the tensors that it changes in place, and whatever those may be views of

    @classmethod
    def of(cls, loop: Loop) -> "_Structure":
        blocks = list(Graph(body=loop.body).blocks())
        inner = [loop, *(block.end for block in blocks if isinstance(block.end, Loop))]
        targets: dict[Block, set[Loop]] = {}  # the enclosing loops that each block may jump to
        for block in reversed(blocks):
            own = {block.end.loop} if isinstance(block.end, Jump) else set()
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
    """One round of the innermost `while` that is being built."""

    loop: Loop
    structure: _Structure
    carried: dict[Value, Static]  # with what each was when the round began
    written: list[Value]  # the tensors from before the loop that it changes
    lasting: set[Value]  # whatever outlives a round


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
            case Jump(loop=loop, values=values) if within:
                return self._state(0, list(zip(loop.params, values)), memory, within)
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

    def _loop(self, loop: Loop, memory: Memory, within: _Round | None) -> list[Static]:
        structure = _Structure.of(loop)
        if not structure.repeats:
            memory.terms.update({param: memory.terms[value] for param, value in zip(loop.params, loop.initial)})
            return self.block(loop.body, memory, within)
        owners = {memory.owner(value) for value in structure.written if value in memory.terms}
        written = [value for value in memory.terms if value in owners]
        needed = {value for block in structure.exits for value in self.live[block]}
        initial = {value: _placeholder(value) for value in structure.defined if value in needed}
        initial |= {param: self._tensor(value, memory) for param, value in zip(loop.params, loop.initial)}
        initial |= {value: self._tensor(value, memory) for value in written}
        first = _Round(loop, structure, initial, written, {*memory.terms, *initial})
        _check_views(zip(loop.params, loop.initial), memory, replace(first, lasting=owners))

        def bound(terms: Sequence[Static], names: Container[Value]) -> Memory:
            scope = memory.copy()
            scope.terms.update({value: term for value, term in zip(initial, terms) if value in names})
            for value in written:
                scope.rebind(value, scope.terms[value])
            return scope

        def body(state: list[Static]) -> list[Static]:
            this_round = replace(first, carried=dict(zip(initial, state[1:])))
            return self.block(loop.body, bound(state[1:], {*loop.params, *written}), this_round)

        exit, *final = _while([memory.enforced(typed(0, "int64")), *initial.values()], body)
        return self._dispatch(exit, list(enumerate(structure.exits, 1)), bound(final, initial), within, loop)

    def _dispatch(
        self, taken: Static, exits: list[tuple[int, Block]], memory: Memory, within: _Round | None, loop: Loop
    ) -> list[Static]:
        """Go on after a `while`, at the exit whose number is `taken`."""
        (number, block), *others = exits
        if not others:
            return self.block(block, memory, within)
        this = partial(self.block, block, memory.copy(), within)
        rest = partial(self._dispatch, taken, others, memory, within, loop)
        return _branch(paddle.equal(taken, typed(number, "int64")), this, rest, loop)


def _branch(
    condition: Static, if_true: Callable[[], list[Static]], if_false: Callable[[], list[Static]], source: Switch | Loop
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


def _placeholder(value: Value) -> Static:
    """What the state holds for a value that only the last round computes."""
    return paddle.zeros([] if isinstance(value.type, ScalarType) else value.tensor.example_shape, dtype_of(value))


def _check_views(passed: Iterable[tuple[Value, Value]], memory: Memory, within: _Round) -> None:
    """Refuse a view of a written tensor in a loop's state, which holds values and so cuts it off from its base."""
    changed = within.structure.written
    for name, value in passed if changed else ():
        owner = memory.owner(value)
        if owner is not value and owner in within.lasting and (name in changed or owner in changed):
            problem = "this loop carries a view of a tensor that is also changed in place"
            raise refusal(within.loop.location, problem, "carry a `clone()` of the view")
