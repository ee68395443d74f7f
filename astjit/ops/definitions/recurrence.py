"""`nn.LSTM`, `nn.GRU` and `nn.SimpleRNN`, as a loop over time for each layer and direction.

Only the product with the hidden state has to wait for the step before. The products with the inputs, and every gradient
of a weight, are each one tall product outside the loop.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from astjit.ir.graph import Blank, Node, Value
from astjit.ops.arguments import Floats, indices
from astjit.ops.builder import BUILDER, check
from astjit.ops.definitions.activations import relu, sigmoid
from astjit.ops.definitions.linear import linear, matmul
from astjit.ops.definitions.shapes import split, swap_last
from astjit.ops.definitions.unary import tanh
from astjit.ops.gradients import gradients, variable
from astjit.ops.registry import operation
from astjit.ops.scalars import Number, Scalar, pinned
from astjit.ops.tensors import Tensor, concat, full, iota, require, scan, select, with_gradient

# (the gates from the input, the gates from the hidden state, the state) -> the next state. Leading axes are batches.
# A state starts with the hidden state, and an LSTM's goes on with the cell state.
Cell = Callable[[Tensor, Tensor, Tensor], Tensor]
_AUTOGRAD = {"saves": "operands", "takes_none": True}


def _lstm(given: Tensor, recalled: Tensor, state: Tensor) -> Tensor:
    admit, keep, candidate, show = split(given + recalled, 4, -1)
    memory = sigmoid(keep) * split(state, 2, -1)[1] + sigmoid(admit) * tanh(candidate)
    return concat([sigmoid(show) * tanh(memory), memory], state.ndim - 1)


def _gru(given: Tensor, recalled: Tensor, state: Tensor) -> Tensor:
    given_gates, recalled_gates = split(given, 3, -1), split(recalled, 3, -1)
    reset, keep = (sigmoid(given_gates[gate] + recalled_gates[gate]) for gate in (0, 1))
    recalled = recalled_gates[2]
    passed = reset * recalled
    # Paddle finds the second factor by dividing, which is NaN once the gate has shut entirely.
    with_gradient(passed, (reset, lambda g: g * (passed / reset)), (recalled, lambda g: g * reset))
    return keep * state + (1 - keep) * tanh(given_gates[2] + passed)


_CELLS: dict[str, Cell] = {
    "LSTM": _lstm,
    "GRU": _gru,
    "RNN_TANH": lambda given, recalled, state: tanh(given + recalled),
    "RNN_RELU": lambda given, recalled, state: relu(given + recalled),
}


def _at(sequence: Tensor, time: Any) -> Tensor:
    return sequence.slice(0, time, 1).drop(0)


@dataclass
class _Recurrence:
    """One layer in one direction: its steps forward, and its backward pass."""

    cell: Cell
    given: Tensor  # [time, batch, gates]
    is_live: Tensor | None  # [time, batch, 1]; elsewhere the state stays as it is
    weight: Tensor  # [gates, hidden]
    bias: Tensor

    def hidden(self, state: Tensor) -> Tensor:
        return state.slice(state.ndim - 1, 0, self.weight.shape[1])

    def recall(self, state: Tensor) -> Tensor:
        return linear(self.hidden(state), swap_last(self.weight), self.bias)

    def advance(self, given: Tensor, recalled: Tensor, state: Tensor, time: Any = None) -> Tensor:
        """One step, or with no `time` all of them at once."""
        new = self.cell(given, recalled, state)
        if self.is_live is None:
            return new
        live = (self.is_live if time is None else _at(self.is_live, time)).cast(state.dtype)
        return new * live + state * (1 - live)  # as in eager, a NaN in the padding spreads

    def states(self, initial: Tensor) -> Tensor:
        """The initial state, and that after each step."""

        def step(time: Scalar, state: Tensor) -> Tensor:
            return self.advance(_at(self.given, time), self.recall(state), state, time)

        states = scan(step, initial, self.given.shape[0])
        backward = cache(lambda g: self.backward(g, states))
        operands = (initial, self.given, self.weight, self.bias)
        return with_gradient(states, *((x, lambda g, at=at: backward(g)[at]) for at, x in enumerate(operands)))

    def pull_back(self, g: Tensor, *operands: Tensor, time: Any = None) -> list[Any]:
        """The gradients of the operands of `advance`."""
        given, recalled, state = variables = list(map(variable, operands))
        return gradients([self.advance(given, recalled, state, time)], [g], variables)

    def as_eager_saved(self, before: Tensor) -> Tensor:
        """The states as eager's backward sees them. It reads them off the outputs, which are zeros in the padding."""
        if self.is_live is None:
            return before
        first = full([1, *self.is_live.shape[1:]], True, "bool")
        was_live = concat([first, self.is_live], 0).slice(0, 0, before.shape[0])
        return select(was_live | (iota(before.shape[2:]) >= self.weight.shape[1]), before, 0)

    def backward(self, g: Tensor, states: Tensor) -> list[Tensor]:
        """The gradients of the operands of `states`. A loop back through time finds those of the states first."""
        count = self.given.shape[0]
        before = states.slice(0, 0, count)
        operands = (self.given, self.recall(before), self.as_eager_saved(before))

        def step(done: Scalar, later: Tensor) -> Tensor:
            time = count - 1 - done
            _, of_recalled, of_state = self.pull_back(later, *(_at(x, time) for x in operands), time=time)
            own = _at(g, time) if of_state is None else _at(g, time) + of_state
            hidden, *rest = split(own, pinned(own.shape[1] // self.weight.shape[1]), 1)
            return concat([hidden + matmul(of_recalled, self.weight), *rest], 1)

        of_states = scan(step, _at(g, count), count, states)
        of_given, of_recalled, _ = self.pull_back(of_states.slice(0, 0, count).flip(0), *operands)
        flat, hidden = (x.reshape([count * x.shape[1], x.shape[2]]) for x in (of_recalled, self.hidden(operands[2])))
        return [_at(of_states, count), of_given, matmul(flat, hidden, transpose_x=True), flat.sum([0]).drop(0)]


def _run_direction(
    cell: Cell, x: Tensor, is_live: Tensor | None, initial: Tensor, parameters: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """The outputs and the last state."""
    input_weight, weight, input_bias, bias = parameters
    recurrence = _Recurrence(cell, linear(x, swap_last(input_weight), input_bias), is_live, weight, bias)
    states = recurrence.states(initial)
    outputs = recurrence.hidden(states.slice(0, 1, x.shape[0]))
    return outputs if is_live is None else outputs * is_live.cast(x.dtype), _at(states, x.shape[0])


def _live_steps(lengths: Tensor, x: Tensor) -> Tensor:
    lengths = indices(lengths).shaped([x.shape[1]])
    require((lengths >= 0) & (lengths <= x.shape[0]))
    return iota([x.shape[0], 1, 1]) < lengths.along(1, 3)


def _drop_dropout_state(node: Node, used: set[Value]) -> None:
    """Leave out the state of its dropout, a tensor of bytes that no kernel could take and that a CPU never reads."""
    output, dropout_state, states = node.result
    if output.tensor.device == "cpu" and dropout_state not in used:
        node.args = (*node.args[:4], Blank.TENSOR, *node.args[5:])
        node.result = output, None, states


@operation("_C_ops.rnn", random=True, fallible=True, calls=math.inf, respell=_drop_dropout_state, **_AUTOGRAD)
def rnn(
    x: Floats,
    initial_states: list[Tensor],
    parameters: list[Tensor],
    lengths: Tensor | None,
    dropout_state: Any,
    dropout: Number,
    is_bidirectional: bool,
    input_size: Any,
    hidden_size: Any,
    layers: int,
    mode: Literal["LSTM", "GRU", "RNN_TANH", "RNN_RELU"],
    seed: Any,
    is_test: bool,
) -> list[Tensor]:
    """`parameters` holds two weights for each layer and direction, and then as many biases."""
    directions = 1 + is_bidirectional
    check(x.ndim == 3 and x.shape[0] > 0, "its operand is not a batch of sequences")
    check(layers == 1 or is_test or dropout == 0, "it draws random numbers")
    counts = len(parameters), len(initial_states)
    check(counts == (4 * layers * directions, 1 + (mode == "LSTM")), "it has other weights or states than usual")
    if BUILDER.get().differentiable:
        is_trained = not is_test and all(each.requires_grad for each in parameters)
        check(is_trained, "Paddle's backward raises in eval mode, or with a frozen weight")
    weights, biases = parameters[: len(parameters) // 2], parameters[len(parameters) // 2 :]
    is_live = None if lengths is None else _live_steps(lengths, x)
    initial = concat([state.resized(0, layers * directions).resized(1, x.shape[1]) for state in initial_states], 2)

    last_states: list[Tensor] = []
    for _ in range(layers):
        outputs = []
        for turned in (lambda sequence: sequence, lambda sequence: sequence.flip(0))[:directions]:
            at = len(last_states)
            own = (*weights[2 * at : 2 * at + 2], *biases[2 * at : 2 * at + 2])
            mask = None if is_live is None else turned(is_live)
            output, last = _run_direction(_CELLS[mode], turned(x), mask, _at(initial, at), own)
            outputs.append(turned(output))
            last_states.append(last.unsqueeze(0))
        x = concat(outputs, 2)
    return [x, *split(concat(last_states, 0), len(initial_states), 2)]
