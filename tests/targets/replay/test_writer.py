"""The Python back end replays a graph, and leaves no trace when it exits."""

import gc
import linecache
import weakref

import numpy as np
import paddle
import pytest
from sketches import Sketch

from astjit.bridge.callees import function_of
from astjit.compiler import compile_graph
from astjit.compiler.plan import Settings
from astjit.ir.graph import Node, TensorType, Value
from astjit.ir.text import format_graph
from astjit.ir.verify import InvalidGraph, verify


def replay(graph, **options):
    verify(graph)
    return compile_graph(graph, Settings(native=False, grad_enabled=True), **options)


def tensor(*values):
    return paddle.to_tensor(values, "float32")


def expect_positive(g, x):
    g.expect(g.truth(g("operator.gt", g("paddle.sum", x), 0)), True)


def nested_loops():
    """Count `n` down; each time round, double `x` until it is above 10, then take 9 from it."""
    g = Sketch(tensor(1.0), 3)
    outer = g.loop(*g.inputs)
    for more in g.branch(g("scalar.gt", outer.params[1], 0)):
        if not more:
            g.finish(outer.params[0])
            continue
        inner = g.loop(outer.params[0])
        (x,) = inner.params
        for small in g.branch(g.truth(g("operator.le", x, 10))):
            if small:
                g.jump(inner, g("operator.mul", x, 2))
            else:
                g.jump(outer, g("operator.sub", x, 9), g("scalar.sub", outer.params[1], 1))
    return g.graph


def test_an_inner_loop_jumps_to_an_outer_one():
    run = replay(nested_loops()).run
    assert [run(tensor(1.0), n)[1].item() for n in range(4)] == [1, 7, 5, 11]


def test_hundreds_of_loops_and_branches_in_a_row_compile():
    g = Sketch(tensor(0.0), 1)
    x, limit = g.inputs
    for step in range(150):
        arms = g.branch(g("scalar.eq", limit, step))
        next(arms)
        g.finish(x)
        next(arms)
        loop = g.loop(x)
        x = g("operator.add", loop.params[0], 1)
    run = replay(g.finish(x)).run
    assert [(index, x.item()) for index, x in (run(tensor(0.0), n) for n in (0, 70, 999))] == [
        (n, n) for n in (0, 70, 150)
    ]


def test_a_switch_without_the_arm_exits():
    g = Sketch(1)
    for _ in g.branch(g.inputs[0], keys=(1, 2)):
        g.finish()
    assert [replay(g.graph).run(n) for n in (1, 2, 3)] == [(0,), (1,), None]


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[1:, ::2]])
def test_an_exit_undoes_draws_writes_flags_and_the_grad_mode(view):
    g = Sketch(view(paddle.ones([3, 3])))
    (x,) = g.inputs
    with paddle.no_grad():
        g("Tensor.scale_", g("operator.getitem", x, 0), 3.0)
        g("operator.setitem", x, (0, 0), g("paddle.rand", []))
        g("Tensor.set_stop_gradient", x, False)
        expect_positive(g, x)
    run = replay(g.finish()).run

    base = -1 - paddle.rand([3, 3])
    before, x = base.numpy(), view(base)
    paddle.seed(1)
    assert run(x) is None
    drawn = paddle.rand([]).item()
    np.testing.assert_array_equal(base.numpy(), before)
    assert x.stop_gradient and paddle.is_grad_enabled()

    paddle.seed(1)
    x = view(paddle.ones([3, 3]))
    assert run(x) == (0,)
    assert x[0, 0].item() == drawn and x[0, 1].item() == 3 and not x.stop_gradient and paddle.is_grad_enabled()


def test_an_undone_write_adds_nothing_to_gradients():
    def operands(sign):
        a, b = tensor(sign).requires_grad_(), tensor(sign).requires_grad_()
        return a, a * 2, b

    g = Sketch(*operands(1.0)[1:])
    g("Tensor.add_", *g.inputs)
    expect_positive(g, g.inputs[0])
    a, x, b = operands(-1.0)
    assert replay(g.finish()).run(x, b) is None
    x.add_(b).backward()
    assert (x.item(), a.grad.item(), b.grad.item()) == (-3, 2, 1)


def test_a_write_that_nothing_can_undo_is_not_backed_up():
    g = Sketch(tensor(1.0))
    expect_positive(g, g.inputs[0])
    g("Tensor.scale_", g.inputs[0], 2.0)
    assert "save_contents" not in replay(g.finish()).source


def test_an_interrupt_is_raised_after_undoing():
    def interrupt(x):
        raise KeyboardInterrupt

    g = Sketch(tensor(1.0))
    g("Tensor.scale_", g.inputs[0], 2.0)
    graph = g.finish(g("paddle.exp", g.inputs[0]))
    run = replay(graph, checked=lambda node: interrupt if node.op == "paddle.exp" else function_of(node)).run
    x = tensor(1.0)
    with pytest.raises(KeyboardInterrupt):
        run(x)
    assert x.item() == 1


def test_another_rank_or_number_of_results_exits():
    g = Sketch(paddle.ones([2, 3]), varying=[[0]])
    assert replay(g.finish(g("paddle.squeeze", g.inputs[0]))).run(paddle.ones([1, 3])) is None
    g = Sketch(paddle.ones([2, 3]), varying=[[0]])
    run = replay(g.finish(*g("paddle.unbind", g.inputs[0]))).run
    assert run(paddle.ones([3, 3])) is None and len(run(paddle.ones([2, 3]))) == 3


def test_a_numpy_warning_exits():
    x, y = (Value(TensorType("float64", (1,), device="numpy")) for _ in range(2))
    g = Sketch()
    g.inputs.append(x)
    g.block.nodes.append(Node("numpy.exp", (x,), result=y))
    run = replay(g.finish(y)).run
    assert run(np.array([1e9])) is None
    assert run(np.array([-1e9]))[1] == 0


def test_intermediates_are_freed_after_their_last_use():
    class Held:
        pass

    made, alive = [], []

    def step(x):
        alive.append(sum(reference() is not None for reference in made))
        made.append(weakref.ref(result := Held()))
        return result

    g = Sketch(tensor(1.0))
    x = g.inputs[0]
    for _ in range(4):
        x = g("paddle.tanh", x)
    replay(g.finish(x), checked=lambda node: step).run(None)
    assert alive == [0, 1, 1, 1]


def test_source_is_registered_while_the_executable_lives():
    executable = replay(nested_loops())
    filename = executable.run.__code__.co_filename
    assert "".join(linecache.getlines(filename)) == executable.source
    del executable
    gc.collect()
    assert filename not in linecache.cache


def test_a_graph_prints_and_checks_itself():
    g = Sketch(tensor(1.0, 2.0))
    graph = g.finish(g("paddle.sum", g("operator.mul", g.inputs[0], 2), axis=[0]))
    assert format_graph(graph).splitlines() == [
        "graph graph(t0: float32[2]):",
        "    t1: float32[2] = operator.mul(t0, 2)",
        "    t2: float32[] = paddle.sum(t1, axis=[0])",
        "    return #0 t2",
    ]
    assert "jump loop0(" in format_graph(nested_loops())
    graph.body.nodes.reverse()
    with pytest.raises(InvalidGraph, match="not in scope"):
        verify(graph)
    graph.body.nodes = [Node("exp", tuple(g.inputs), result=graph.body.end.values[0])]
    with pytest.raises(InvalidGraph, match="ill typed"):
        verify(graph)
