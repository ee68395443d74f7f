import gc
import weakref

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from agreement import agree, assert_same, load, ran_natively, recordings, variants
from paddle import nn

import astjit


def test_contiguous_cuts_a_view_from_its_base():
    def run(x):
        base = x * 1
        turned = base.T.contiguous()
        turned[0, 0] = -1.0
        return base, turned.view([-1])

    agree(run, (paddle.rand([2, 3]),))


def test_contiguous_takes_strided_and_dense_inputs():
    compiled, base = astjit.compile(lambda x: x.contiguous() * 2 + 1, full_graph=True), paddle.rand([3, 3])
    for _ in range(4):
        assert_same([base.T * 2 + 1, base * 2 + 1], [compiled(base.T), compiled(base)])
    assert recordings(compiled) == 2 and ran_natively(compiled)


@pytest.mark.parametrize("weight", [None, [1.0, 2.0, 3.0]])
def test_ignored_labels_do_not_reach_the_kernel_that_overruns(weight):
    scores, labels = F.log_softmax(paddle.rand([5000, 3])), paddle.randint(0, 3, [5000])
    weight = weight and paddle.to_tensor(weight)
    want = F.nll_loss(scores[labels != 1], labels[labels != 1], weight)
    compiled = astjit.compile(lambda: F.nll_loss(scores, labels, weight, ignore_index=1), full_graph=True)
    assert_same([want] * 3, [compiled() for _ in range(3)])
    assert variants(compiled)[0].executable


@pytest.mark.parametrize("cell", [nn.SimpleRNNCell, nn.GRUCell, nn.LSTMCell])
def test_cells_make_their_own_first_state(cell):
    net = nn.RNN(cell(3, 4))
    agree(lambda x: net(x), (paddle.rand([2, 5, 3]),))


def test_flag_set_on_an_input_before_its_use():
    def run(x, y):
        x.stop_gradient = True
        return paddle.tanh(x * y) + 1

    compiled = astjit.compile(run, full_graph=True)
    for _ in range(3):
        x, y = (paddle.ones([512, 512]).requires_grad_() for _ in range(2))
        compiled(x, y).sum().backward()
        assert x.grad is None
        np.testing.assert_allclose(y.grad.numpy(), 1 - np.tanh(1) ** 2, rtol=1e-5)
    assert variants(compiled)[0].executable


def test_batch_norm_over_two_values_has_eagers_bits():
    net = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.BatchNorm1D(64))
    x = paddle.rand([2, 64]) * 0.01 + 1
    with pytest.warns(UserWarning, match="track global mean"):
        want = net(x).numpy()
        compiled = astjit.compile(net, full_graph=True)
        assert all((compiled(x).numpy() == want).all() for _ in range(4))
    assert variants(compiled)[0].executable


def test_schedule_is_indexed_by_a_changing_step():
    sigmas = [1 / (1 + step) for step in range(100)]
    compiled, x = astjit.compile(lambda x, t: paddle.tanh(x) * sigmas[t], full_graph=True), paddle.ones([2])
    assert_same([paddle.tanh(x) * sigma for sigma in sigmas], [compiled(x, t) for t in range(100)])
    assert recordings(compiled) == 2 and ran_natively(compiled)


def test_list_of_changing_length_costs_only_its_statement():
    def run(ids):
        x = paddle.to_tensor(ids)
        return paddle.tanh(x * 0.5) + 1

    compiled = astjit.compile(run)
    for length in range(2, 100):
        assert_same(run([1.0] * length), compiled([1.0] * length))
    assert [variant.operations for variant in variants(compiled)] == [3, 3]


def test_generator_left_half_way_still_cleans_up():
    log = []

    def rows(x):
        try:
            yield from x
        finally:
            log.append("released")

    def run(x):
        stream = rows(x)
        first = next(stream)
        return paddle.tanh(first) * 2 + 1

    compiled = astjit.compile(run)
    for _ in range(6):
        compiled(paddle.ones([2, 2]))
    assert log == ["released"] * 6
    assert any(variant.executable for variant in variants(compiled))


def test_one_operator_is_left_to_python_unless_the_graph_is_demanded():
    x = paddle.ones([4])
    compiled = astjit.compile(lambda x: x + 1)
    assert_same([x + 1] * 5, [compiled(x) for _ in range(5)])
    assert not variants(compiled)
    agree(lambda x: x + 1, (x,))


def test_stores_into_a_cache_that_is_reset_are_dropped_only_if_nobody_else_holds_it():
    class Memo:
        cache = None

    def run(memo, x):
        memo.cache["inner"] = paddle.tanh(x)
        result = memo.cache["inner"] * 2
        memo.cache = {}
        return result

    memo, x = Memo(), paddle.ones([2])
    memo.cache = {}
    compiled = agree(run, (memo, x))
    assert [len(block.end.values) for block in variants(compiled)[0].graph.blocks()] == [1]
    for _ in range(3):
        kept = memo.cache
        compiled(memo, x)
        assert_same({"inner": paddle.tanh(x)}, kept)
    assert len(variants(compiled)) == 2


@pytest.mark.parametrize("width", [4, 8, 16, 33])
def test_softmax_of_a_fully_masked_row(width):
    mask = paddle.to_tensor([[0.0], [-np.inf]])
    assert ran_natively(agree(lambda x: F.softmax(x + mask), (paddle.rand([2, width]),)))


def test_verify_leaves_the_callers_autograd_and_views_alone():
    @astjit.compile(verify=True)
    def run(x, y, strided):
        with paddle.no_grad():
            x.scale_(0.5)
        strided.reshape([-1])[0] = 9.0
        strided[1, 1] = 7.0
        return x * y * x

    for _ in range(3):
        x, y, base = paddle.ones([2]), paddle.ones([2]).requires_grad_(), paddle.zeros([2, 2])
        run(x, y, base.T).sum().backward()
        assert (y.grad.tolist(), x.tolist(), base[1, 1].item()) == ([0.25, 0.25], [0.5, 0.5], 7.0)


def test_locals_do_not_outlive_a_call_that_meets_host_work():
    references = []

    def run(x, host):
        y = x * 2
        host(y)
        return x

    gc.disable()
    try:
        astjit.compile(run)(paddle.ones([2]), astjit.eager(lambda y: references.append(weakref.ref(y))))
        assert references[0]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("method", ["set_value", "copy_"])
@pytest.mark.parametrize("also_adds", [False, True])
def test_set_value_is_native_and_leaves_versions_alone(also_adds, method):
    def history(jit):
        averages, count = [paddle.ones([size]) for size in (2, 3, 4)], paddle.zeros([2])

        @jit
        def run(weights, decay):
            for average, weight in zip(averages, weights):
                getattr(average, method)(decay * average + (1 - decay) * weight)
            if also_adds:
                count.add_(paddle.tanh(count) * 2 + 1)

        for step in range(4):
            run([paddle.full([size], float(step)) for size in (2, 3, 4)], 1 / (2 + step))
        return run, [(tensor, tensor.inplace_version) for tensor in (*averages, count)]

    compiled, got = history(astjit.compile(full_graph=True))
    assert_same(history(lambda function: function)[1], got)
    assert also_adds or "set_value" not in variants(compiled)[0].executable.source
    assert variants(compiled)[0].executable.plan.native_calls


@pytest.mark.parametrize(
    "statement", ["x.copy_(y * 2, False)", "x.copy_(y * 2).add_(y)", "x = x.copy_(y * 2)", "return x.copy_(y * 2)"]
)
def test_copy_may_resize_its_target_and_gives_an_alias_of_it(statement):
    run = load(f"def run(x, y):\n    y = paddle.tanh(y) * 2 + 1\n    {statement}\n    return x.scale_(3) + y")["run"]

    def history(function):
        sizes = [(3, 3), (3, 3), (3, 4), (3, 3), (3, 3), (3, 5), (3, 1), (3, 3)]
        pairs = [(paddle.zeros([target]), paddle.ones([source])) for target, source in sizes]
        return [(function(x, y).add_(y), x) for x, y in pairs]

    compiled = astjit.compile(run)
    assert_same(history(run), history(compiled))
    assert ran_natively(compiled)


def test_a_backward_pass_sees_what_set_value_wrote():
    def run(x):
        scale = paddle.full([2], 2.0) + 1
        y = paddle.tanh(x) * scale
        scale.set_value(scale * 5)
        return y

    def gradient(function):
        x = paddle.to_tensor([0.5, 1.0], stop_gradient=False)
        function(x).sum().backward()
        return x.grad

    compiled = astjit.compile(run, full_graph=True)
    assert_same([gradient(run)] * 3, [gradient(compiled) for _ in range(3)])
    assert variants(compiled)[0].executable


def test_moving_average_by_set_value_is_undone_on_an_exit():
    def history(jit):
        average = paddle.create_parameter([2], "float32", default_initializer=nn.initializer.Constant(1))
        view = average.detach()

        @jit
        def run(x):
            average.set_value(0.5 * average + 0.5 * x)
            return average * 2 if x.sum() > 0 else average - 1

        return run, [(run(paddle.full([2], value)), view.clone()) for value in (3.0, 5.0, -1.0, 2.0, -4.0)]

    compiled, got = history(astjit.compile(full_graph=True))
    assert_same(history(lambda function: function)[1], got)
    assert ran_natively(compiled)
