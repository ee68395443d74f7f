"""The steps of a taped segment: native pieces, and the nodes that make and read its lists.

The gradient of a list is the list of its items' gradients.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from paddle import Tensor

from astjit import worker
from astjit.autograd.differentiate import Split, restricted, sources_of
from astjit.autograd.join import Function
from astjit.bridge.paddle_api import own_paddle
from astjit.ir.graph import Graph, Node, Value
from astjit.ir.rewrite import end_operands, is_tensor, requires_grad
from astjit.ops import effects
from astjit.passes.lists import axis_of

Compiler = Callable[[Graph], Function]
Ran = tuple[Sequence[Any], list[Any]] | None  # the outputs and what was saved, or None after an exit


class Backward(NamedTuple):
    """A step's backward, which takes the gradients of `given` and what was saved, and gives those of `reached`."""

    function: Callable[[], Function]
    given: list[Value]
    reached: list[Value]
    added_to: list[Value]  # those of `given` that it does not give anew, but adds to in place
    is_fresh: bool  # whether what it gives shares no memory with anything else


class Piece:
    """The forward of some nodes, and its backwards. `halves` is None if no output requires a gradient."""

    def __init__(
        self, recorded: Graph, forward: Function, halves: Split | None, compile_backward: Compiler, is_native: bool
    ) -> None:
        self.recorded = recorded
        self.forward = forward
        self.halves = halves
        self.compile_backward = compile_backward
        self.is_native = is_native
        self.inputs, self.outputs = recorded.inputs, end_operands(recorded.body.end)
        self.seeded = list(filter(requires_grad, self.outputs))
        self.tracked = frozenset(filter(requires_grad, (*self.outputs, *self.inputs)))
        self.read_inputs = halves.read_inputs if halves else []
        self.backwards: dict[frozenset[Value], Backward] = {}

    def run(self, operands: list[Any]) -> Ran:
        if (results := self.forward(*operands)) is None:
            return None
        count = 1 + len(self.outputs)
        return results[1:count], [*map(operands.__getitem__, self.read_inputs), *results[count:]]

    def backward(self, having_gradients: frozenset[Value]) -> Backward:
        """The backward for just these values. Zeros for the others would give NaN at an infinite slope."""
        if having_gradients not in self.backwards:
            assert self.halves
            seeds = [at for at, output in enumerate(self.seeded) if output in having_gradients]
            sources = sources_of(self.recorded, [self.seeded[at] for at in seeds])
            inputs = [self.inputs[at] for at in self.halves.reached_inputs]
            wanted = [at for at, value in enumerate(inputs) if value in sources]
            summed = [at for at in wanted if inputs[at] in having_gradients]
            graph, in_place = restricted(self.halves.backward, len(self.seeded), seeds, wanted, summed, self.is_native)
            self.backwards[having_gradients] = Backward(
                worker.once(partial(self.compile_backward, graph)),
                [self.seeded[at] for at in seeds] + [inputs[at] for at in summed],
                [inputs[at] for at in wanted if at not in in_place],
                [inputs[at] for at in in_place],
                self.is_native,
            )
        return self.backwards[having_gradients]


class ListStep:
    """A node that makes or reads a list, which Python runs. `forward` gives `(0, result)`, or None if it fails."""

    def __init__(self, node: Node, inputs: list[Value], forward: Function, is_native: bool) -> None:
        self.node = node
        self.forward = forward
        self.is_native = is_native
        self.inputs, self.outputs = inputs, node.results
        self.seeded = list(filter(requires_grad, self.outputs))
        self.tracked = frozenset(self.seeded)
        self.read_inputs: list[int] = []
        self._reached = [at for at, value in enumerate(node.operands) if requires_grad(value)]
        self._backward = Backward(
            lambda: self._gradients, self.seeded, [node.operands[at] for at in self._reached], [], False
        )

    def run(self, operands: list[Any]) -> Ran:
        if (results := self.forward(*operands)) is None:
            return None
        if not is_tensor(self.node.result):
            return results[1:], []
        shapes = [item.shape for item in operands[0]]
        if self.node.op == effects.TOTAL and any(shape != shapes[0] for shape in shapes):
            return None  # an item was broadcast
        return [results[1].detach() if self.is_native else results[1]], [shapes]

    def backward(self, having_gradients: frozenset[Value]) -> Backward:
        return self._backward

    def _gradients(self, seed: Any, shapes: Sequence[list[int]] = ()) -> list[Any]:
        gradients = _of_operands(self.node, seed, shapes)
        return [0, *map(gradients.__getitem__, self._reached)]


def _of_operands(node: Node, seed: Any, shapes: Sequence[list[int]]) -> Sequence[Tensor | list[Tensor]]:
    if node.op == effects.LIST:
        return seed
    if node.op == effects.APPEND:
        last = seed.pop()
        return seed, last
    if node.op == effects.TOTAL:
        return [[seed] * len(shapes)]
    axis = axis_of(node)
    if node.op == "paddle.stack":
        return [list(own_paddle.unbind(seed, axis))]
    return [list(own_paddle.split(seed, [shape[axis] for shape in shapes], axis))]
