"""Reverse mode through branches and loops.

Each block of the segment is a native call, or several with a list's nodes between them. A run notes on a tape which
steps it took and what they saved, and its backward runs theirs from last to first. So the whole segment joins autograd
once, however many rounds it takes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import paddle
from paddle import Tensor

from astjit.autograd.eager_autograd import free_to_change
from astjit.autograd.join import Differentiated, Function, keep
from astjit.autograd.pieces import Backward, ListStep, Piece
from astjit.bridge.paddle_tensors import copy_of
from astjit.ir.graph import Block, Graph, Join, Return, Switch, Value
from astjit.ir.rewrite import end_operands, is_tensor, requires_grad
from astjit.watch import is_outdated

Step = Piece | ListStep
Pieces = dict[Block, list[Step]]
Moves = list[tuple[Value, Value]]  # the parameters of a loop or a join, and what they were bound to
Tape = list[Moves | tuple[Step, list[Any]]]  # each step with what it saved
Rewind = list[Moves | tuple[Backward, list[Any]]]


@dataclass(eq=False)
class Taped:
    """A segment with control flow and gradients, which is called like a native function."""

    graph: Graph
    pieces: Pieces
    paddle_pieces: Callable[[], Pieces]
    paddle_forward: Callable[[], Function]
    shield: Function
    joins: dict[tuple[Any, ...], Differentiated] = field(default_factory=dict)

    def __call__(self, *inputs: Any) -> Sequence[Any] | None:
        if any(join.stays_in_paddle for join in self.joins.values()):
            return self.paddle_forward()(*inputs)
        stand_ins, kept = keep(inputs, self.copied_inputs)
        arms: list[Block | None] = []
        end, values, tape = _run(self.graph, self.pieces, kept, partial(_choose, arms))
        if end is None:
            return None
        output = next(filter(requires_grad, end_operands(end)), None)
        rewind, reached = _plan_rewind(tape, output)
        saved = {id(item) for step in rewind if isinstance(step, tuple) for item in step[1]}
        results = (end.index, *_outputs(end, values, {*saved, *map(id, kept)}))
        if output is None:
            return results
        reached_inputs = tuple(at for at, value in enumerate(self.graph.inputs) if value in reached)
        key = (end, output, tuple(at for at, given in enumerate(kept) if id(given) in saved), reached_inputs)
        if key not in self.joins:
            self.joins = {**self.joins, key: self.join(*key)}  # another thread may be walking the old one
        if not self.joins[key].can_join(inputs):
            return self.paddle_forward()(*inputs)
        return self.joins[key].joined(inputs, stand_ins, kept, (*results, arms, rewind))

    @cached_property
    def copied_inputs(self) -> list[int]:
        read = {step.inputs[at] for steps in self.pieces.values() for step in steps for at in step.read_inputs}
        return free_to_change(self.graph, [at for at, value in enumerate(self.graph.inputs) if value in read])

    def join(self, end: Return, output: Value, read: Sequence[int], reached: Sequence[int]) -> Differentiated:
        """Make the join to autograd for one kind of path. An input that is not on it gets no gradient, not zeros."""
        variables = [self.graph.inputs[at] for at in reached]

        def backward(seed: Tensor, *operands: Any) -> list[Any] | None:
            results = _rewound(operands[-1], {output: seed}, variables)
            return results and [0, *joined.bundled(results[1:])]

        def paddle_backward(seed: Tensor, *inputs: Any) -> list[Any] | None:
            with paddle.enable_grad():
                tape = _run(self.graph, self.paddle_pieces(), inputs, partial(_choose, []))[2]
                return _rewound(_plan_rewind(tape, output)[0], {output: seed}, variables)

        def replay(saved: Sequence[Any], *inputs: Any) -> list[Any] | None:
            arms = iter(saved[0])  # with inputs that have changed since, a loop might not end by itself
            last, values, _ = _run(self.graph, self.paddle_pieces(), inputs, lambda switch, subject: next(arms))
            return [end.index, *(value and values[value] for value in end.values)] if last else None

        joined = Differentiated(
            self,
            self.graph,
            end.values,
            end.values.index(output),
            output_is_read=False,
            read_inputs=list(read),
            reached_inputs=list(reached),
            copied_inputs=self.copied_inputs,
            shield=self.shield,
            replay=replay,
            native_backward=lambda: backward,
            paddle_backward=lambda: paddle_backward,
            paddle_forward=self.paddle_forward,
        )
        return joined


def _choose(arms: list[Block | None], switch: Switch, subject: Any) -> Block | None:
    arms.append(switch.arms.get(subject))
    return arms[-1]


def _run(
    graph: Graph, pieces: Pieces, inputs: Sequence[Any], choose: Callable[[Switch, Any], Block | None]
) -> tuple[Return | None, dict[Value, Any], Tape]:
    """Run a graph piece by piece. Gives the Return that it reached or None, every value, and the tape."""
    values = dict(zip(graph.inputs, inputs))
    tape: Tape = []
    block: Block | None = graph.body
    while block:
        for step in pieces[block]:
            if (ran := step.run([values[value] for value in step.inputs])) is None:
                return None, values, tape
            values.update(zip(step.outputs, ran[0]))
            if step.seeded:
                tape.append((step, ran[1]))
        end = block.end
        if isinstance(end, Switch):
            block = choose(end, values[end.subject])
        elif isinstance(end, Join):
            block = end.body
        elif target := block.target:
            tape.append(moves := block.bindings)
            values.update([(param, values[value]) for param, value in moves])
            block = None if is_outdated() else target.entry
        elif isinstance(end, Return):
            return end, values, tape
    return None, values, tape


def _outputs(end: Return, values: dict[Value, Any], taken: set[int]) -> list[Any]:
    """The results, with a copy of each that is also an input, saved or given twice: the caller may write to it."""
    outputs = []
    for value in end.values:
        output: Any = value and values[value]
        if value and is_tensor(value):
            output = output.detach().clone() if id(output) in taken else output
            taken.add(id(output))
        outputs.append(output)
    return outputs


def _plan_rewind(tape: Tape, output: Value | None) -> tuple[Rewind, set[Value]]:
    """The steps that the output's gradient will flow through, last first, and the inputs that it will reach."""
    having_gradients = {output} if output else set()
    rewind: Rewind = []
    for step in reversed(tape):
        if isinstance(step, list):
            moves = [(param, value) for param, value in step if param in having_gradients]
            having_gradients.difference_update(param for param, _ in moves)
            having_gradients.update(value for _, value in moves)
            rewind.append(moves)
        elif not having_gradients.isdisjoint(step[0].seeded):
            piece, saved = step
            backward = piece.backward(piece.tracked.intersection(having_gradients))
            having_gradients.difference_update(piece.seeded)
            having_gradients.update(backward.reached)
            rewind.append((backward, saved))
    return rewind, having_gradients


def _rewound(rewind: Rewind, gradients: dict[Value, Tensor], variables: list[Value]) -> list[Any] | None:
    """Run the backwards of a rewind. Like a native backward, it gives `[0, *gradients]`, or None after an exit."""
    own: set[Value] = set()  # whose gradients nothing else refers to, so that they may be added to in place
    for step in rewind:
        if isinstance(step, list):
            found, is_fresh = [(value, gradients.pop(param)) for param, value in step], False
        else:
            backward, saved = step
            totals = {
                value: gradients[value] if value in own else copy_of(gradients[value]) for value in backward.added_to
            }
            gradients.update(totals)
            if (results := backward.function()(*map(gradients.pop, backward.given), *saved)) is None:
                return None
            found, is_fresh = [*zip(backward.reached, results[1:]), *totals.items()], backward.is_fresh
        for value, gradient in found:
            gradients[value] = _add(gradients[value], gradient) if value in gradients else gradient
            (own.add if is_fresh else own.discard)(value)
    if not gradients.keys() >= set(variables):
        return None
    # Autograd adds to a gradient in place.
    return [0, *(gradients[value] if value in own else copy_of(gradients[value]) for value in variables)]


def _add(first: Any, second: Any) -> Any:
    return list(map(_add, first, second)) if isinstance(first, list) else first + second
