"""Layers that differ only in size have one kernel, unless fixed sizes would make it faster."""

import numpy as np
import pytest
from native_graphs import CPUS, Sketch, can_run, check, launches

from astjit.targets.cpu.llvm import target


def standardized(images, channels, positions):
    sketch = Sketch()
    x = sketch.tensor(images, channels, positions)
    mean = sketch.div(sketch.reduce("reduce_sum", x, 0, 2), images * positions)
    centred = sketch.sub(x, sketch.view("broadcast", mean, x.type.shape))
    return sketch.returns(sketch.tanh(centred))


def doubled(count):
    sketch = Sketch()
    return sketch.returns(sketch.mul(sketch.tensor(count), 2))


def summed(rows, length):
    sketch = Sketch()
    return sketch.returns(sketch.reduce("reduce_sum", sketch.tensor(rows, length), 1))


def kernels(graphs):
    return {launch.kernel for graph in graphs for launch in launches(graph)}


@pytest.mark.parametrize("cpu", [pytest.param(cpu, id=name) for name, cpu in CPUS.items() if can_run(cpu)])
@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        (standardized, [(2, 3, 128), (3, 40, 192), (4, 9, 4096)]),
        (doubled, [(128,), (320,), (1 << 18,)]),
        (summed, [(2, 17 << 10), (3, 33 << 10)]),
    ],
)
def test_one_kernel_serves_every_size(make, sizes, cpu):
    graphs, rng = [make(*each) for each in sizes], np.random.default_rng(0)
    with target.targeting(cpu):
        assert len(kernels(graphs)) == 1
        for graph in graphs:
            check(graph, [rng.random(graph.inputs[0].type.shape, "float32")], tolerance=1e-4)


def test_a_tail_or_a_short_row_keeps_its_size():
    assert len(kernels([doubled(129), doubled(131)])) == 2
    assert len(kernels([summed(5, 256), summed(5, 512)])) == 2
