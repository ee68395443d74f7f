"""The native pipeline makes few native calls, and gives what replaying the recorded calls gives, aliasing included."""

import itertools
import types

import numpy as np
import paddle
import pytest
from sketches import Sketch

from astjit.bridge.callees import function_of
from astjit.compiler import compile_graph
from astjit.compiler.plan import Settings
from astjit.ir.text import format_graph
from astjit.ir.verify import verify


@pytest.fixture(autouse=True)
def no_grad():
    paddle.seed(0)
    with paddle.no_grad():
        yield


def build(graph, **options):
    before = format_graph(graph)
    executable = compile_graph(graph, Settings(**{"however_small": True, **options}))
    verify(executable.plan.graph)
    assert format_graph(graph) == before
    return executable


def observe(run, arguments):
    """The results and arguments, and for each pair of them whether they are one tensor or share memory."""
    arguments = [item.clone() if isinstance(item, paddle.Tensor) else item for item in arguments]
    paddle.seed(1)
    index, *results = run(*arguments)
    tensors = [item for item in (*results, *arguments) if isinstance(item, paddle.Tensor)]
    sharing = [(a is b, a._is_shared_buffer_with(b)) for a, b in itertools.combinations(tensors, 2)]
    return (index, sharing, paddle.rand([]).item()), [np.array(item) for item in (*results, *arguments)]


def check(g, *calls, **options):
    executable, replay = build(g.graph, **options), compile_graph(g.graph, Settings(native=False))
    for arguments in calls or [[paddle.randn(value.tensor.example_shape) for value in g.inputs] for _ in range(2)]:
        facts, arrays = observe(executable.run, arguments)
        expected_facts, expected_arrays = observe(replay.run, arguments)
        assert facts == expected_facts
        for array, expected in zip(arrays, expected_arrays, strict=True):
            np.testing.assert_allclose(array, expected, rtol=1e-4, atol=1e-5, strict=True)
    return executable


def calls_left(executable):
    return [node.op for node in executable.plan.graph.nodes() if "." in node.op and not node.op.startswith("scalar.")]


def test_a_graph_that_is_all_native_is_the_builtin_itself():
    g = Sketch(paddle.ones([4, 8]), paddle.ones([8, 8]))
    g.finish(g("F.softmax", g("operator.matmul", g("paddle.tanh", g.inputs[0]), g("Tensor.T", g.inputs[1]))))
    executable = check(g)
    assert isinstance(executable.run, types.BuiltinFunctionType)
    counts = executable.plan
    assert (counts.operations, counts.native_operations, counts.native_calls) == (4, 4, 1) and counts.kernels >= 2


def test_independent_chains_share_their_native_calls():
    g = Sketch(*[paddle.ones([6])] * 3)
    g.finish(*(g("paddle.exp", g("paddle.msort", g("paddle.sin", x))) for x in g.inputs))
    executable = check(g)
    assert executable.plan.native_calls == 2 and calls_left(executable) == ["paddle.msort"] * 3


def test_a_native_call_that_would_not_pay_is_not_made():
    for size, expected in ((4, 0), (100_000, 1)):
        g = Sketch(paddle.ones([size]))
        g.finish(g("paddle.msort", g("paddle.sin", g.inputs[0])))
        assert check(g, however_small=False).plan.native_calls == expected


def test_outputs_that_were_distinct_stay_distinct():
    g = Sketch(paddle.ones([3, 2]))
    (x,) = g.inputs
    twice = [g(*call) for call in [("operator.mul", x, 2), ("paddle.zeros", [2]), ("Tensor.clone", x)] * 2]
    g.finish(*twice, twice[0], x, g("operator.truediv", x, 1))
    assert not calls_left(check(g))


def test_a_view_stays_a_call_only_where_its_sharing_shows():
    g = Sketch(paddle.ones([3, 2]))
    (x,) = g.inputs
    y, private = g("paddle.exp", x), g("paddle.sin", g("Tensor.T", x))
    chain = g("operator.getitem", g("paddle.flatten", x), slice(1, None))
    g.finish(chain, y, g("Tensor.T", y), g("paddle.flatten", private), g("Tensor.astype", x, "float64"))
    assert sorted(calls_left(check(g))) == ["Tensor.T", "operator.getitem", "paddle.flatten"]


def test_no_read_moves_across_a_write():
    g = Sketch(paddle.ones([4]), paddle.ones([4]))
    a, b = g.inputs
    head, before = g("operator.getitem", b, slice(2)), g("Tensor.clone", b)
    g("Tensor.scale_", a, 3.0)
    g.finish(before, g("Tensor.clone", b), g("paddle.sin", head))
    run, x = check(g).run, paddle.ones([4])
    _, before, after, sines = run(x, x[:])
    assert (before[0].item(), after[0].item(), sines[0].item()) == (1, 3, pytest.approx(np.sin(3)))


def test_writes_to_a_private_tensor_become_values():
    g = Sketch(paddle.ones([3, 4]))
    y = g("paddle.exp", g.inputs[0])
    earlier = g("operator.add", y, 1)
    g("operator.setitem", y, slice(1, None), g("operator.getitem", y, slice(-1)))
    g("Tensor.clip_", y, 0.5, 2.0)
    g("Tensor.scale_", y, 3.0)
    g.finish(y, earlier)
    assert isinstance(check(g).run, types.BuiltinFunctionType)


def test_views_of_a_private_tensor_see_its_writes():
    g = Sketch(paddle.ones([3, 4]))
    y = g("paddle.exp", g.inputs[0])
    row, column = g("operator.getitem", y, 0), g("operator.getitem", y, (slice(None), 1))
    g("Tensor.scale_", y, 2.0)
    g("Tensor.scale_", column, 5.0)
    g.finish(g("paddle.sin", row), g("paddle.cos", y))
    assert not calls_left(check(g))


def test_training_batch_norm_and_dropout_fuse_into_one_call():
    g = Sketch(paddle.ones([8, 3]), *[paddle.ones([3])] * 4)
    x, *statistics = g.inputs
    for value in statistics:
        value.is_weight = True
    for mean, variance in (statistics[:2], statistics[2:]):
        x = g("F.dropout", g("F.batch_norm", x, mean, variance, None, None, training=True), 0.25)
    g.finish(x)
    executable = check(g)
    assert executable.plan.native_calls == 1 and "save_contents" not in executable.source


def countdown(g, step):
    """`while n > 0: x = step(x); n = n - 1`. Leaves the sketch after the loop, and gives `x`."""
    loop = g.loop(*g.inputs)
    x, n = loop.params
    for more in g.branch(g.truth(g("operator.gt", n, 0))):
        if more:
            g.jump(loop, step(x), g("operator.sub", n, 1))
    return x


COUNTS = [[paddle.to_tensor([3.0, -1.0]), paddle.to_tensor(n)] for n in (0, 1, 5)]


def test_a_tensor_loop_is_one_native_call_and_may_return_its_input():
    g = Sketch(*COUNTS[1])
    g.finish(countdown(g, lambda x: g("paddle.tanh", x)))
    executable = check(g, *COUNTS)
    assert executable.plan.native_calls == 1 and "while" not in executable.source


def test_python_goes_on_after_a_native_loop():
    g = Sketch(*COUNTS[1])
    x = countdown(g, lambda x: g("paddle.tanh", x))
    g("Tensor.scale_", x, 2.0)
    g.finish(g("paddle.msort", x))
    assert "while" not in check(g, *COUNTS).source


@pytest.mark.parametrize("op", ["paddle.msort", "paddle.concat"])
def test_a_loop_with_a_paddle_call_or_a_growing_tensor_stays_python(op):
    g = Sketch(*COUNTS[1], varying=[[0], []])
    g.finish(countdown(g, lambda x: g(op, [x, x]) if op == "paddle.concat" else g(op, g("paddle.cos", x))))
    executable = check(g, *COUNTS)
    assert "while True" in executable.source and executable.plan.native_calls >= 1


def test_a_native_branch_gives_back_only_the_arm_that_needs_paddle():
    g = Sketch(paddle.ones([3]))
    y = g("paddle.sin", g.inputs[0])
    for positive in g.branch(g.truth(g("operator.gt", g("paddle.sum", y), 0))):
        g.finish(g("paddle.exp" if positive else "paddle.msort", y), y)
    executable = check(g, [paddle.rand([3])], [-paddle.rand([3])])
    assert executable.plan.native_calls == 1 and calls_left(executable) == ["paddle.msort"]


def test_work_after_a_size_that_depends_on_values_is_native():
    g = Sketch(paddle.randn([9]))
    (x,) = g.inputs
    picked = g("paddle.masked_select", x, g("operator.gt", x, 0))
    g.finish(g("operator.truediv", g("paddle.exp", picked), g("size", picked, 0)))
    assert calls_left(check(g, *([paddle.randn([9])] for _ in range(4)))) == ["paddle.masked_select"]


def test_an_unused_division_by_zero_still_exits():
    g = Sketch(paddle.to_tensor([7]), paddle.to_tensor([2]))
    g("operator.floordiv", *g.inputs)
    run = build(g.finish(g("operator.add", *g.inputs))).run
    assert run(paddle.to_tensor([7]), paddle.to_tensor([0])) is None


def test_a_native_call_that_only_checks_a_condition_exits():
    g = Sketch(paddle.ones([3]), varying=[[0]])
    g.expect(g.truth(g("operator.gt", g("paddle.sum", g.inputs[0]), 0)), True)
    g.finish(g("paddle.msort", g.inputs[0]))
    assert check(g, [paddle.rand([5])]).run(-paddle.ones([4])) is None


def test_only_exact_identities_are_applied():
    g = Sketch(paddle.ones([4]))
    (x,) = g.inputs
    results = [g(op, x, y) for op, y in [("operator.add", 0.0), ("operator.mul", 0), ("operator.sub", x)]]
    g.finish(*(g("operator.truediv", 1, result) for result in results))
    check(g, [paddle.to_tensor([-0.0, float("inf"), float("nan"), 2.0])])


def test_equal_nodes_are_computed_once():
    g = Sketch(paddle.ones([4]))
    g.finish(g("operator.add", g("paddle.exp", g.inputs[0]), g("paddle.exp", g("Tensor.clone", g.inputs[0]))))
    ((block,),) = (call.blocks.values() for call in check(g).plan.natives.values())
    assert [node.op for node in block.primitives.nodes()] == ["exp", "add"]


@pytest.mark.parametrize(("shape", "is_direct"), [([12], True), ((-1, 4), True), ([], True), ([4, 3], False)])
def test_a_reshape_left_to_paddle_skips_the_wrapper_unless_it_may_give_its_operand(shape, is_direct):
    g = Sketch(paddle.ones([3, 4] if shape else [1]))
    g.finish(g("paddle.reshape", g.inputs[0], shape))
    executable = compile_graph(g.graph, Settings())
    (node,) = executable.plan.graph.nodes()
    assert (function_of(node) is not paddle.reshape) == is_direct
    x = paddle.rand(g.inputs[0].tensor.shape)
    np.testing.assert_array_equal(executable.run(x)[1].numpy(), x.numpy().reshape(shape), strict=True)
