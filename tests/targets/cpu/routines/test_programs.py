"""Random programs of products, views and elementwise work: whatever is absorbed or fused, the results stay."""

import math
import random

import pytest
from routine_runner import Primitives


class Program:
    def __init__(self, seed):
        self.graph = Primitives("float64")
        self.random = random.Random(seed)
        self.values = []

    def tensor(self, shape, depth=3):
        """Something of this shape: an earlier value, an input, or a view or function of another tensor."""
        graph, pick = self.graph, self.random
        earlier = [value for value in self.values if math.prod(value.tensor.shape) == math.prod(shape)]
        kind = pick.choice(["earlier", "earlier", "transpose", "slice", "broadcast", "reshape", "abs", "full"])
        if kind == "earlier" and earlier:
            return graph("reshape", shape, pick.choice(earlier))
        if not depth or kind == "earlier":
            return graph.input(*shape)
        if kind == "transpose":
            order = pick.sample(range(len(shape)), len(shape))
            source = [shape[order.index(axis)] for axis in range(len(shape))]
            return graph(kind, shape, self.tensor(source, depth - 1), perm=tuple(order))
        if kind == "slice":
            steps = tuple(pick.choice([1, 1, 1, 2, -1]) for _ in shape)
            source = [size * abs(step) + pick.choice([0, 0, 2]) for size, step in zip(shape, steps)]
            starts = tuple(whole - (size * step if step > 0 else 1) for whole, size, step in zip(source, shape, steps))
            return graph(kind, shape, self.tensor(source, depth - 1), starts=starts, steps=steps)
        if kind == "full":
            return graph(kind, shape, pick.choice([0.5, 2]))
        source = list(shape)
        if kind == "broadcast":
            source = [pick.choice([1, size]) for size in shape]
        elif kind == "reshape":
            source = pick.choice([[math.prod(shape)], [math.prod(shape[:-1]), shape[-1]], shape[::-1]])
        return graph(kind, shape, self.tensor(source, depth - 1))

    def step(self, batch, rows, columns):
        graph, pick = self.graph, self.random
        shape = *batch, rows, columns
        if not self.values or pick.random() < 0.3:
            depth = pick.choice([5, columns])
            value = graph("matmul", shape, self.tensor((*batch, rows, depth)), self.tensor((*batch, depth, columns)))
        else:
            shape = pick.choice([shape, (math.prod(shape[:-1]), columns), (*batch, rows * columns)])
            operands = [graph("reshape", shape, self.values[-1]), self.tensor(shape)]
            pick.shuffle(operands)
            if pick.random() < 0.2:
                value = graph("select", shape, graph("gt", shape, self.tensor(shape), self.tensor(shape)), *operands)
            else:
                value = graph("sub", shape, *operands)
        self.values.append(value)


@pytest.mark.parametrize("seed", range(60))
def test_selection_keeps_the_meaning(seed):
    program = Program(seed)
    pick = program.random
    batch = [pick.choice([1, 2, 3]) for _ in range(pick.randrange(4))]
    rows, columns = pick.choice([1, 6, 7]), pick.choice([1, 6, 9])
    for _ in range(7):
        program.step(batch, rows, columns)
    program.graph.check(program.values[-1], *pick.sample(program.values[:-1], pick.randrange(2)))
