"""Kernels and gradients on real-valued data, at sizes that leave a vector partly filled.

Cases about gradients use large tensors, because small ones are left to Paddle and would prove nothing.
"""

import paddle
import paddle.nn.functional as F
from harness import case
from paddle import nn

NAN, INF = float("nan"), float("inf")
AWKWARD = [(3, 20), (33, 33), (40, 40), (53, 53), (100, 20), (100, 100)]


def positive(*shape):
    return paddle.rand(list(shape)) + 0.5


def gradients(function, *tensors):
    leaves = [tensor.detach().clone() for tensor in tensors]
    for leaf in leaves:
        leaf.stop_gradient = False
    output = function(*leaves)
    (output * paddle.arange(1, output.size + 1, dtype=output.dtype).reshape(output.shape).cos()).sum().backward()
    return output.detach(), [None if leaf.grad is None else leaf.grad.detach() for leaf in leaves]


def at_each_size(jit, source, *, operands=1):
    """A function of its own for each size, so that every size is compiled as a constant."""
    results = []
    for shape in AWKWARD:
        function = jit(source())
        tensors = [positive(*shape) for _ in range(operands)]
        results.append([function(*tensors) for _ in range(3)][-1])
    return results


@case(whole=True)
def sum_of_quotients_ignores_the_lanes_past_the_end(jit):
    def source():
        def ratios(a, b):
            return (a / b).sum(1), (a / b).mean(-1) * 2

        return ratios

    return at_each_size(jit, source, operands=2)


@case(whole=True)
def rows_and_columns_are_normalised_in_turn(jit):
    def source():
        def balance(p):
            p = p / p.sum(1, keepdim=True)
            p = p / p.sum(0, keepdim=True)
            return p / p.sum(1, keepdim=True)

        return balance

    return at_each_size(jit, source)


@case(whole=True)
def log_of_softmax_has_a_finite_gradient(jit):
    def source():
        def surprise(x):
            return F.softmax(x * 2, -1).log()

        return surprise

    results = []
    for shape in AWKWARD:
        function, x = jit(source()), positive(*shape)
        results.append([gradients(function, x) for _ in range(3)][-1])
    return results


@case(whole=True)
def absolute_value_passes_no_gradient_at_zero_even_an_infinite_one(jit):
    @jit
    def loss(x):
        return (x * 2).abs().sqrt() * 3

    return gradients(loss, paddle.to_tensor([0.0, 1.0, -2.0, 0.0, 3.0] * 20_000))


@case()
def norm_with_only_a_scale_leaves_the_same_gradients_unset(jit):
    @jit
    def normalise(x, scale):
        return F.instance_norm(x * 2, weight=scale) * 3 + 1

    _, found = gradients(normalise, paddle.randn([8, 4, 60, 60]), positive(4))
    return [gradient is None for gradient in found]


@case()
def fill_value_that_is_a_tensor_gets_eagers_gradient(jit):
    @jit
    def fill(x, value):
        return paddle.masked_fill(x * 2, x > 0, value) * 3 + 1

    return gradients(fill, paddle.randn([400, 500]), paddle.to_tensor([0.5]))


@case()
def normalize_of_a_vector_shorter_than_epsilon_has_eagers_gradient(jit):
    @jit
    def direction(x):
        return F.normalize(x * 2, epsilon=0.5) * 3 + 1

    return gradients(direction, paddle.to_tensor([[0.1, -0.02, 0.1], [0.0, 0.0, 0.0], [1.0, 2.0, 3.0]] * 20_000))


@case()
def maxima_treat_nan_as_eager_does(jit):
    @jit
    def peaks(x):
        y = x * 2
        return F.adaptive_max_pool2d(y, 2) + 1, paddle.linalg.norm(y.flatten(2), p=INF, axis=-1) + 1

    x = paddle.randn([1, 2, 4, 4])
    x[0, 0, 0, 0], x[0, 1, 3, 2] = NAN, NAN
    return peaks(x)


@case()
def frozen_layer_norm_passes_on_eagers_gradient(jit):
    weight, bias = positive(64), positive(64)

    @jit
    def normalise(x):
        return F.layer_norm(x * 2, [64], weight, bias) * 3 + 1

    return gradients(normalise, paddle.randn([2000, 64]))


@case(whole=True)
def floats_that_are_very_near_are_equal(jit):
    @jit
    def vanished(logits):
        shares = F.softmax(logits * 2)
        return (shares == 0).sum(1), (shares != 0).sum(1)

    return vanished(paddle.randn([400, 50]) * 20)


@case()
def embedding_refuses_a_padding_row_beyond_a_table_that_shrank(jit):
    @jit
    def lookup(ids, table):
        try:
            return F.embedding(ids, table * 2, padding_idx=3) + 1
        except ValueError:
            return None

    return [lookup(paddle.to_tensor([0, 1]), paddle.ones([rows, 1])) for rows in (5, 6, 7, 3)]


@case(whole=True)
def index_array_on_a_strided_tensor_picks_what_eager_picks(jit):
    @jit
    def pick(x, columns):
        return (x * 2).T[:, columns] + 1, (x + 1).T[:, [2, 0]] * 2, x[:, columns] * 3 + 1

    x, columns = paddle.randn([6, 6]), paddle.to_tensor([2, 0, 1])
    return pick(x, columns), pick(x.T, columns)


@case()
def saturated_gates_have_eagers_gradients(jit):
    x = paddle.randn([3, 5, 4])
    x[0, 1, 2] = 1e5
    layers = [jit(kind(4, 8)) for kind in (nn.LSTM, nn.GRU, nn.SimpleRNN)]
    return [gradients(lambda x, layer=layer: layer(x)[0], x) for layer in layers for _ in range(3)]
