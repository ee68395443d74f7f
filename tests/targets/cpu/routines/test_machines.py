"""The routines on other CPUs, on several threads, and after a fork."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from native_graphs import AARCH64, AVX512, can_run
from routine_runner import Narrow, Primitives, Wide, emitted_for, run

from astjit.targets.cpu.llvm import target


def every_routine(images=2):
    graph = Primitives()
    a, b = graph.input(150, 210), graph.input(210, 150)
    results = [
        graph("matmul", (150, 150), a, b),
        graph("matmul", (150, 150), a, graph("transpose", (210, 150), a, perm=(1, 0))),
    ]
    x = graph.input(images, 24, 25, 27)
    for stride, groups in (1, 1), (2, 1), (2, 24):
        attributes = {"strides": (stride, stride), "padding": (1, 1, 1, 1), "dilations": (1, 1), "groups": groups}
        weight, dy = graph.input(24, 24 // groups, 3, 3), graph.input(images, 24, 24 // stride + 1, 26 // stride + 1)
        results += [
            graph("mul", dy.tensor.shape, graph("conv", dy.tensor.shape, x, weight, **attributes), dy),
            graph("conv_input_grad", x.tensor.shape, dy, weight, **attributes),
            graph("conv_weight_grad", weight.tensor.shape, x, dy, **attributes),
        ]
    attributes = {"strides": (1, 1), "padding": (0, 0, 0, 0), "dilations": (1, 1), "groups": 1}
    wide, windows = graph.input(4, 24, 3, 27), graph.input(images, 24, 3, 1)
    unfolded = graph("conv", (images, 4, 23, 1), x, wide, **attributes)
    results += [unfolded, graph("conv_input_grad", x.tensor.shape, unfolded, wide, **attributes)]
    results += [graph("adaptive_pool_grad", x.tensor.shape, x, windows, kind=kind) for kind in ("max", "avg")]
    attributes = {"kind": "max", "window": (3, 3), "strides": (2, 2), "padding": (1, 1, 1, 1)}
    return graph, [*results, graph("pool_grad", x.tensor.shape, x, dy, **attributes)]


HOST = target.host()


@pytest.mark.parametrize(
    "cpu",
    [target.BASELINE, *(kind(HOST.triple, HOST.cpu, HOST.features) for kind in (Wide, Narrow))],
    ids=["baseline", "wide", "narrow"],
)
def test_other_vector_widths(cpu):
    if not can_run(cpu):
        pytest.skip("another architecture")
    graph, results = every_routine()
    with target.targeting(cpu):
        graph.check(*results)


@pytest.mark.parametrize("cpu", [AARCH64, AVX512], ids=["aarch64", "avx512"])
def test_code_is_emitted_for_cpus_that_cannot_run_here(cpu):
    graph, results = every_routine()
    assert len(emitted_for(cpu, lambda: graph.select(*results))) > 10


@pytest.mark.parametrize("images", [1, 5])
def test_the_number_of_threads_changes_no_bit(threads, images):
    graph, results = every_routine(images)
    threads(2)
    graph.check(*results)


def test_callers_may_overlap():
    graph, results = every_routine()
    selected = graph.select(*results)
    expected = run(selected, *graph.arguments)
    with ThreadPoolExecutor(3) as pool:
        for got in pool.map(lambda _: run(selected, *graph.arguments), range(9)):
            np.testing.assert_equal(got, expected)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_routines_survive_a_fork(threads):
    threads(3)
    graph, results = every_routine()
    selected = graph.select(*results)
    expected = run(selected, *graph.arguments)
    fork = multiprocessing.get_context("fork")
    child = fork.Process(
        target=lambda: np.testing.assert_allclose(run(selected, *graph.arguments)[2], expected[2], atol=1e-3)
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
