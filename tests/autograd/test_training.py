"""A compiled backward has no seam with eager autograd. Each scenario runs eagerly and compiled, and both must agree."""

import itertools
import weakref
from functools import partial

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from native_backward import counting_native_backwards
from paddle import nn
from paddle.distributed.fleet.utils import recompute

import astjit
from astjit.compiler import costs, linking
from astjit.targets.cpu import program

CALLS = 3  # the first is recorded, and so runs in Paddle
SCENARIOS = []


@pytest.fixture
def native_backwards(monkeypatch):
    """Compiles segments however small, and counts the backward passes that ran natively."""
    monkeypatch.setattr(costs, "_JOINING_AUTOGRAD", -np.inf)
    with counting_native_backwards() as runs:
        yield runs


def scenario(function):
    SCENARIOS.append(function)
    return function


def leaf(*shape):
    return paddle.randn(shape or [4]).requires_grad_()


def outcome(function):
    try:
        return function()
    except Exception as error:
        return type(error).__name__


def energy(x, w):
    return paddle.tanh(x * w) * x + 1


def two_heads(x, v, w):
    hidden = paddle.sin(x) * 2 + x
    return (paddle.exp(hidden * v) + 1).sum(), (paddle.cos(hidden * w) + 1).sum(), hidden


def unrelated(a, b):
    return (paddle.exp(a) * a).sum(), (paddle.sin(b) * b).sum()


def saturate(x):
    return paddle.exp(x * 0.5 + 1)


def without_slope(x, y):
    return paddle.floor(x * 3) + paddle.zeros_like(y) * y.detach()


def masked(x):
    return F.dropout(x * x, 0.5) * 2 + F.dropout(paddle.sin(x), 0.25)


def masked_channels(x):
    images = paddle.sin(x) * x
    return F.dropout2d(images, 0.5) + F.dropout2d(x, 0.3, data_format="NHWC") * F.dropout(images, 0.4, axis=2)


def refilled(x, w):
    y = paddle.zeros([3, 4])
    y[1] = x * w
    y[:, :2] = y[:, 2:] * 2 + x[:2]
    scale = paddle.exp(w)
    scale.stop_gradient = True
    return y * scale


def iterate(x, w):
    while x.abs().sum() < 20:
        x = x * 2 + paddle.sin(x * w) * 0.1
    return x * x if x.sum() > 0 else paddle.cos(x) * w


@scenario
def several_forwards_then_backwards_out_of_order(jit):
    run, w, xs = jit(masked), leaf(), [leaf() for _ in range(3)]
    ys = [run(x * w) for x in xs]
    for index in (1, 0, 2):
        ys[index].backward()
    return ys, [x.grad for x in (*xs, w)], paddle.rand([1])


@scenario
def dropout_of_whole_channels_at_changing_sizes(jit):
    xs = [leaf(n, 4, n + 1, 3) for n in (2, 3, 5)]
    for x in xs:
        jit(masked_channels)(x).backward()
    return [x.grad for x in xs], paddle.rand([1])


@scenario
def retained_graph_then_a_backward_too_many(jit):
    x = leaf()
    y = jit(energy)(x, leaf()).sum()
    y.backward(retain_graph=True)
    slope = paddle.grad(y, x, retain_graph=True)
    y.backward()
    return slope, x.grad, outcome(y.backward)


@scenario
def grad_frees_nothing_and_cannot_follow_a_backward(jit):
    x = leaf()
    y = jit(energy)(x, leaf())
    slope = paddle.grad(y, x)
    y.backward()
    return slope, x.grad, outcome(lambda: paddle.grad(y, x))


@scenario
def hooks_on_an_input_and_an_output_run_once(jit):
    x, seen = leaf(), []
    inner = x * 2
    inner.register_hook(lambda grad: seen.append(grad * 1))
    y = jit(energy)(inner, x)
    y.register_hook(lambda grad: grad / 2)
    y.retain_grads()
    y.backward(paddle.rand([4]))
    return x.grad, y.grad, seen


@scenario
def an_input_that_takes_the_output_is_freed(jit):
    held = []
    for function, w in itertools.product((energy, iterate), (paddle.rand([4]), leaf() * 2)):
        x = leaf()
        w = w + 1
        jit(function)(x, w).backward(retain_graph=True)
        w[:2] = jit(function)(x, w)[:2]
        held += [weakref.ref(x), weakref.ref(w)]
    del x, w
    return [reference() is None for reference in held]


@scenario
def an_unused_output_leaves_gradients_none(jit):
    x, v, w = leaf(), leaf(), leaf()
    first, second, hidden = jit(two_heads)(x, v, w)
    between = paddle.grad(second, hidden, retain_graph=True)
    first.backward()
    return between, x.grad, v.grad, w.grad


@scenario
def independent_outputs_take_backward_in_turn(jit):
    a, b = leaf(), leaf()
    first, second = jit(unrelated)(a, b)
    first.backward()
    before = b.grad
    second.backward()
    return before, a.grad, b.grad


@scenario
def no_slope_gives_zeros_and_no_path_gives_none(jit):
    x, y = leaf(), leaf()
    jit(without_slope)(x, y).backward()
    return x.grad, y.grad


@scenario
def one_tensor_in_two_places_and_a_strided_one(jit):
    x = leaf(4, 4)
    (jit(energy)(x, x) + jit(energy)(x.T, x[1])).backward()
    return x.grad


@scenario
def a_saved_input_or_output_changed_in_place_raises(jit):
    x, w = leaf(), paddle.rand([4])
    jit(energy)(x, w).backward()
    y, z = jit(energy)(x, w), jit(saturate)(x)
    w.scale_(2.0)
    z.scale_(2.0)
    return outcome(y.backward), outcome(z.backward), x.grad


@scenario
def tensors_that_eager_does_not_save_may_change(jit):
    x = leaf()
    inner = x * 1
    y, z = jit(saturate)(inner), jit(energy)(x, x)
    inner.scale_(3.0)
    z.scale_(2.0)
    (y + z).backward()
    return x.grad


@scenario
def writes_to_a_private_tensor(jit):
    x, w = leaf(), leaf()
    y = jit(refilled)(x, w)
    y.backward(paddle.rand([3, 4]))
    return y, x.grad, w.grad


@scenario
def branches_and_loops_on_tensors(jit):
    x, w = leaf(), leaf()
    for sign in (1, -1, 2, -3):
        jit(iterate)(x * sign, w).backward()
    return x.grad, w.grad


@scenario
def a_second_derivative_after_a_first(jit):
    x, w = leaf(), leaf()
    for _ in range(2):
        jit(energy)(x, w).backward()
    (slope,) = paddle.grad(jit(energy)(x, w), x, create_graph=True)
    slope.square().backward()
    return slope, x.grad, w.grad


def with_curvature(x, w):
    u = paddle.tanh(x * w) * w + x
    (slope,) = paddle.grad(u, x, create_graph=True)
    (curvature,) = paddle.grad(slope.sum(), x, create_graph=True)
    return u, slope, curvature + u * slope


@scenario
def derivatives_inside_of_a_tensor_that_leaves(jit):
    x, w, seen = leaf(), leaf(), []
    u, slope, residual = jit(with_curvature)(x, w)
    for output in (u, slope):
        output.register_hook(lambda grad: seen.append(grad * 1))
    residual.backward()
    return residual, x.grad, w.grad, sum(seen)


@scenario
def sizes_change_down_to_nothing(jit):
    xs, w = [leaf(n, 4) for n in (2, 3, 5, 1, 0, 7)], leaf()
    for x in xs:
        jit(energy)(x, w).sum().backward()
    return [x.grad for x in (*xs, w)]


@scenario
def outputs_without_elements(jit):
    xs = [leaf(*shape) for shape in ((2, 3), (0, 3), (3, 0), (0, 0))]
    for x in xs:
        jit(biased)(x, x * 2).sum().backward()
    return [x.grad for x in xs]


@scenario
def recomputation(jit):
    x, w = leaf(), leaf()
    recompute(lambda x: jit(energy)(jit(masked)(x), w), x).sum().backward()
    return x.grad, w.grad


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, scale=1.0, shift=0.0):
        return masked(self.linear(x)) * scale + shift


def checkpointed(block, x):
    return recompute(block, recompute(lambda x: energy(x, x), x), shift=2.0)


@scenario
def recomputation_inside(jit):
    block, x = Block(), leaf()
    for _ in range(CALLS):
        jit(checkpointed, full_graph=False)(block, x).sum().backward()
    return x.grad, block.linear.weight.grad, paddle.rand([1])


@scenario
def recomputation_through_saved_tensors_hooks(jit):
    x, w = leaf(), leaf()
    recompute(lambda x: jit(energy)(jit(masked)(x), w), x, use_reentrant=False).sum().backward()
    jit(energy)(x, w).backward()
    return x.grad, w.grad


@scenario
def saved_tensors_packed_away(jit):
    x, w, packed = leaf(), leaf(), []
    with paddle.autograd.saved_tensors_hooks(
        lambda tensor: packed.append(tensor.numpy()) or packed[-1], paddle.to_tensor
    ):
        y = jit(energy)(x, w)
    (y + jit(energy)(x, w)).backward()
    return x.grad, w.grad, len(packed)


class KeepFirst(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, first, second):
        return first + second

    @staticmethod
    def backward(ctx, grad):
        return grad, None


@scenario
def no_gradient_arrives_at_an_output(jit):
    x, w = leaf(), leaf()
    failure = outcome(KeepFirst.apply(x * 2, jit(saturate)(w)).backward)
    jit(saturate)(w).backward()
    return failure, w.grad


def biased(x, w):
    return paddle.sin(x) * x + w


def squashed(x, w):
    return paddle.tanh(paddle.sin(x) * w).sum(keepdim=True).reshape([]).tanh()


def rectified(x, w):
    return F.relu(paddle.sin(x) * w)


@scenario
def no_gradient_is_zeros_for_some_last_operations(jit):
    seen = []
    for function in (biased, squashed, rectified, iterate_then_add):
        x, w = leaf(), leaf()
        y = jit(function)(x, w)
        seen.append((outcome(KeepFirst.apply(paddle.ones_like(y).requires_grad_(), y).backward), x.grad, w.grad))
        jit(function)(x, w).backward()
    return seen, x.grad


def iterate_then_add(x, w):
    while x.abs().sum() < 20:
        x = x * 2 + paddle.sin(x * w) * 0.1
    return x


def normalized(x, w):
    return F.layer_norm(x.unsqueeze(0), [4]) * w


def cloned(x, w):
    return paddle.sin(x.clone() * 1) * w.clone()


def shifted_exp(x, w):
    return paddle.exp(x + w).clone()


def rooted(x, w):
    return paddle.sqrt(paddle.exp(x) + paddle.exp(w)).floor() + F.sigmoid(x + 1) * 2


def soft(x, w):
    return F.softmax(paddle.floor(x) + w)


def separate(x, w):
    return paddle.sin(x) + paddle.cos(w)


def changing(function, create_graph=None):
    """Changes each input and the output in turn, before a `backward`, or a `paddle.grad` by the first input."""

    def play(jit):
        seen = []
        for victim in range(3):
            x, w = leaf(), leaf()
            jit(function)(x, w).backward()
            tensors = [x * 1, w * 1]
            tensors.append(jit(function)(*tensors))
            total = tensors[2].sum()
            tensors[victim].detach().scale_(0.0)
            run_pass = partial(paddle.grad, total, x, create_graph=create_graph)
            seen.append((outcome(total.backward if create_graph is None else run_pass), x.grad, w.grad))
        return seen

    play.__name__ = f"changing_what_{function.__name__}_saw_{create_graph}"
    return play


for each in (normalized, cloned, shifted_exp, rooted, soft, separate, iterate):
    SCENARIOS += [changing(each), changing(each, create_graph=False)]


def curved(x, w):
    return paddle.tanh(x * 0.5 + 1) * w


@scenario
def a_second_derivative_after_a_change_that_eager_allows(jit):
    x, w = leaf(), leaf()
    for _ in range(CALLS):
        jit(curved)(x, w).backward()
    inner = x * 1
    y = jit(curved)(inner, w)
    inner.scale_(3.0)
    (slope,) = paddle.grad(y, x, create_graph=True)
    slope.square().backward()
    return slope, x.grad, w.grad


def pooled(x, w):
    return F.max_pool2d(x + w, 2).square()


@scenario
def a_pool_takes_no_notice_of_infinities_that_it_does_not_pick(jit):
    seen = []
    for create_graph, infinity in itertools.product((False, True), (-np.inf, np.inf)):
        x, w = paddle.rand([1, 1, 4, 4]), leaf(1, 1, 4, 4)
        x[0, 0, 0, 1] = infinity
        seen += paddle.grad(jit(pooled)(x, w), w, create_graph=create_graph)
    return seen


@scenario
def no_second_derivative_where_paddle_has_none(jit):
    x, w = leaf(), leaf()
    jit(soft)(x, w).backward()
    return outcome(lambda: paddle.grad(jit(soft)(x, w), w, create_graph=True))


class Counted(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x, seen):
        ctx.seen = seen
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        ctx.seen.append("layer")
        return grad * 2


def listed(x, w):
    return paddle.concat([paddle.sin(x), paddle.cos(w)]).square()


@scenario
def grad_leaves_the_history_of_other_inputs_alone(jit):
    seen = []
    for function, size in itertools.product((energy, iterate, listed), (4, 5000)):  # in one bundle, and apart
        x, source = leaf(size), leaf(size)
        w = paddle.sin(source)
        w.register_hook(lambda grad, seen=seen: seen.append("hook"))
        seen += paddle.grad(jit(function)(x * 1e-3, w), x)
        seen += paddle.grad(jit(function)(x * 1e-3, paddle.sin(x)), x)
        if function is not listed:
            w = Counted.apply(source, seen)
            seen += paddle.grad(jit(function)(x * 1e-3, w), x)
        w.backward()
        seen.append(source.grad)
    return seen


def product(x, w):
    return paddle.tanh(x * w) + 1


@scenario
def grad_stops_at_no_grad_vars(jit):
    seen = []
    for size in (4, 5000):
        x, w = leaf(size), leaf(size)
        first, second = paddle.concat([x * 2, x * 3]).chunk(2)
        seen += paddle.grad(jit(product)(x, w), x, no_grad_vars=[w])
        seen += paddle.grad(jit(product)(first, second), x, no_grad_vars=[second])
        seen += paddle.grad(jit(product)(first, w), [x, w], no_grad_vars=[first], allow_unused=True)
    return seen


@scenario
def grad_calls_no_hook_of_a_leaf_inside_or_outside(jit):
    x, w, seen = leaf(), leaf(), []
    for each in (x, w):
        each.register_hook(lambda grad: seen.append(1) or grad * 2)
    results = jit(with_curvature)(x, w)
    return results, paddle.grad(jit(energy)(x, w), x), seen


def overwritten(x, w):
    whole, single = paddle.sin(x), paddle.sin(x).sum(keepdim=True)
    whole[:] = paddle.cos(w)
    single[0] = w.sum()
    return whole * single


def not_written(x, w):
    y = paddle.cos(w)
    y[2:2] = x.sum()
    return y * y


@scenario
def what_a_write_leaves_out_gets_zeros(jit):
    seen = []
    for function in (overwritten, not_written):
        x, w = leaf(), leaf()
        seen.append((outcome(jit(function)(x, w).backward), x.grad, w.grad))
    return seen


@scenario
def a_recurrent_layer_with_a_frozen_weight_has_no_backward(jit):
    seen = []
    for frozen in (True, False):
        layer = nn.GRU(4, 4)
        layer.parameters()[1].stop_gradient = frozen
        for _ in range(CALLS):
            seen.append(outcome(jit(recur)(layer, leaf(2, 3, 4)).backward))
    return seen


def recur(layer, x):
    return layer(x)[0].sum()


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, tuple | list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, paddle.Tensor):
        np.testing.assert_allclose(actual.numpy(), expected.numpy(), rtol=1e-4, atol=1e-4, strict=True)
    else:
        assert actual == expected


def observe(play, jit):
    paddle.seed(0)
    return [play(jit) for _ in range(CALLS)]


@pytest.mark.parametrize("play", SCENARIOS, ids=lambda play: play.__name__)
def test_scenario(play, native_backwards):
    compiled = {}

    def jit(function, full_graph=True):
        if function not in compiled:
            compiled[function] = astjit.compile(function, full_graph=full_graph)
        return compiled[function]

    astjit.reset()
    assert_same(observe(play, jit), observe(play, lambda function, **_: function))
    assert native_backwards() > 0


def train_on(loss, retain_graph):
    loss.backward(retain_graph=retain_graph)


@pytest.mark.parametrize("backward", [paddle.Tensor.backward, paddle.autograd.backward, astjit.compile(train_on)])
def test_backward_frees_what_was_saved_although_the_output_lives(backward, native_backwards):
    run = astjit.compile(energy)
    for _ in range(CALLS):
        w = leaf()
        y, held = run(leaf(), w), weakref.ref(w)
    del w
    backward(y, retain_graph=True)
    assert held() is not None
    backward(y, retain_graph=False)
    assert held() is None
    assert native_backwards() > 0


def test_a_fault_in_compiling_the_backward_costs_no_gradient(native_backwards, monkeypatch):
    astjit.reset()
    run, x = astjit.compile(saturate), leaf()
    outputs = [run(x) for _ in range(CALLS)]
    monkeypatch.setattr(linking.cpu, "compile_program", None)
    with pytest.warns(astjit.FallbackWarning, match="backward"):
        outputs[-1].backward()
    assert_same(x.grad, saturate(x) * 0.5)


class Classifier(nn.Layer):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2D(2, 8, 3, padding=1), nn.BatchNorm2D(8), nn.ReLU(), nn.MaxPool2D(2))
        self.mixer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1)
        self.head = nn.Linear(8, 3)

    def forward(self, images, labels):
        tokens = self.features(images).flatten(2).transpose([0, 2, 1])
        return F.cross_entropy(self.head(self.mixer(tokens).mean(1)), labels)


def test_a_network_trains_as_in_eager(native_backwards):
    def train(jit):
        paddle.seed(0)
        net = jit(Classifier())
        optimizer, losses = paddle.optimizer.Momentum(0.02, parameters=net.parameters()), []
        for _ in range(12):
            losses.append(net(paddle.randn([4, 2, 6, 6]), paddle.randint(0, 3, [4])))
            losses[-1].backward()
            optimizer.step()
            optimizer.clear_grad()
        return losses, list(net.state_dict().values())

    assert_same(train(astjit.compile), train(lambda net: net))
    assert native_backwards() >= 10


def test_only_what_leads_to_a_batch_norm_of_few_values_stays_in_paddle(native_backwards):
    def run(jit):
        paddle.seed(0)
        first, second = nn.Linear(4, 4), nn.Linear(4, 4)
        model = jit(nn.Sequential(first, nn.Tanh(), nn.BatchNorm1D(4), second, nn.Tanh()))
        outputs = [model(paddle.randn([2, 4]) * 1e-3 + 1) for _ in range(4)]
        outputs[-1].backward()
        return model[2]._variance.numpy(), outputs[-1].numpy()

    (wanted_variance, wanted), (variance, got) = run(lambda model: model), run(astjit.compile)
    np.testing.assert_array_equal(variance, wanted_variance)
    np.testing.assert_allclose(got, wanted, atol=1e-6)
    assert native_backwards() == 1


def test_small_tensors_cross_between_native_calls_in_bundles(native_backwards, monkeypatch):
    graphs, write_entry = [], program.write_entry
    monkeypatch.setattr(program, "write_entry", lambda steps, _: graphs.append(steps.graph) or write_entry(steps))

    def gradients(jit):
        paddle.seed(0)
        net = jit(nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(6, 6), nn.LayerNorm(6)))))
        for _ in range(CALLS):
            net(paddle.randn([5, 6])).sin().backward()
        return [parameter.grad for parameter in net.parameters()]

    assert_same(gradients(astjit.compile), gradients(lambda net: net))
    assert [len(graph.body.end.values) for graph in graphs] == [2, 2]  # the output and the rest; matrices and vectors
    assert native_backwards() == CALLS - 1


def _selection(x, w):
    return paddle.sin(x[x > 0] * w).sum() + w.sum()


def _selection_alone(x, w):
    return paddle.sin(x[x > 0] * w)


def _selection_in_a_loop(x, w):
    total = w.sum()
    picked = x[x > 0]
    while total < 9:
        total = total + paddle.tanh(picked).sum() + w.sum()
    return total


@pytest.mark.parametrize("function", [_selection, _selection_alone, _selection_in_a_loop])
def test_a_selection_that_turns_out_empty_has_eagers_gradients(function, native_backwards):
    def gradients(function):
        found = []
        for sign in (1, 1, 1, 1, -1, 1, -1):
            x, w = (paddle.linspace(1, 2, 5) * sign).requires_grad_(), paddle.ones([1]).requires_grad_()
            function(x, w).sum().backward()
            found += [x.grad, w.grad]
        return found

    assert_same(gradients(astjit.compile(function)), gradients(function))
    assert native_backwards()
