"""Paddle's recurrent layers run as native loops, forwards and backwards, at any number of steps."""

import copy

import numpy as np
import paddle
import pytest
from agreement import recordings, variants
from native_backward import counting_native_backwards
from paddle import nn

import astjit
from astjit.compiler import linking

LAYERS = {
    "lstm": lambda: nn.LSTM(3, 5),
    "deep bidirectional lstm": lambda: nn.LSTM(3, 4, 2, "bidirect"),
    "bidirectional gru": lambda: nn.GRU(3, 9, 1, "bidirect"),
    "deep tanh": lambda: nn.SimpleRNN(3, 4, 2),
    "relu": lambda: nn.SimpleRNN(3, 4, activation="relu"),
}
SHAPES = [(2, 4), (2, 4), (2, 4), (3, 6), (4, 2), (5, 9), (2, 1), (3, 7)]  # (batch, steps)


class Summary(nn.Layer):
    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn

    def forward(self, x, start, lengths):
        is_lstm = isinstance(self.rnn, nn.LSTM)
        outputs, last = self.rnn(x, (start, start * 2) if is_lstm else start, lengths)
        last = last[0] + last[1].cos() if is_lstm else last
        return outputs.sin() * last.mean()


def observe(model, batch, steps, is_padded, dtype="float32"):
    paddle.seed(batch + steps)
    rnn = model.rnn
    x = paddle.randn([batch, steps, 3], dtype).requires_grad_()
    start = paddle.randn([rnn.num_layers * rnn.num_directions, batch, rnn.hidden_size], dtype).requires_grad_()
    y = model(x, start, paddle.randint(0, steps + 1, [batch]) if is_padded else None)
    seen = [y, paddle.rand([1])]
    if not y.stop_gradient:
        model.clear_gradients(False)
        y.backward(paddle.randn(y.shape, dtype))
        seen += [tensor.grad for tensor in (x, start, *model.parameters())]
    return [tensor.numpy() for tensor in seen]


def compiled_twin(model, shapes, *options):
    compiled = astjit.compile(copy.deepcopy(model), full_graph=True)
    for shape in shapes:
        for got, wanted in zip(observe(compiled, *shape, *options), observe(model, *shape, *options), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)
    return compiled


def calls_left(compiled):
    executables = [variant.executable for variant in variants(compiled) if variant.executable]
    assert executables
    return sum(executable.plan.operations - executable.plan.native_operations for executable in executables)


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_outputs_and_gradients(name, is_padded):
    with counting_native_backwards() as runs:
        compiled = compiled_twin(Summary(LAYERS[name]()), SHAPES, is_padded)
    assert calls_left(compiled) == 0
    assert runs() == len(SHAPES) - recordings(compiled) >= 5


class Refiner(Summary):
    def forward(self, x, start, lengths):
        while x.abs().mean() < 4:
            x = 2 * x + self.rnn(x, start, lengths)[0]
        return x


def test_inside_a_loop_on_tensors():
    assert calls_left(compiled_twin(Refiner(nn.GRU(3, 3)), 3 * SHAPES[:1], True)) == 0


def test_inference_takes_no_notice_of_dropout():
    model = Summary(nn.LSTM(3, 4, 2, dropout=0.5))
    model.eval()
    with paddle.no_grad():
        assert calls_left(compiled_twin(model, SHAPES, True)) == 0


def test_dropout_between_layers_stays_in_paddle():
    assert calls_left(compiled_twin(Summary(nn.GRU(3, 4, 2, dropout=0.5)), SHAPES[:3], False)) > 0


@pytest.mark.parametrize("create_graph", [False, True])
def test_no_gradient_of_the_input_alone_as_in_eager(create_graph):
    model, x = Summary(nn.GRU(3, 4)), paddle.randn([2, 5, 3]).requires_grad_()
    compiled = astjit.compile(copy.deepcopy(model), full_graph=True)
    for each in (model, compiled, compiled, compiled):
        with pytest.raises(ValueError, match="nullptr"):
            paddle.grad(each(x, paddle.ones([1, 2, 4]), None), x, create_graph=create_graph)
    assert calls_left(compiled) == 0


def test_the_backward_as_paddle_calls(monkeypatch):
    model = Summary(nn.GRU(3, 4))
    compiled = astjit.compile(copy.deepcopy(model), full_graph=True)
    monkeypatch.setattr(linking, "_link_backward", lambda *args: lambda *operands: None)
    for _ in range(3):
        for got, wanted in zip(observe(compiled, 2, 5, False), observe(model, 2, 5, False), strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-5)
    assert calls_left(compiled) == 0


@pytest.mark.parametrize("name", LAYERS)
def test_nan_in_the_padding(name):
    model, x = Summary(LAYERS[name]()), paddle.randn([2, 5, 3])
    x[1, 4] = np.nan
    outputs_of = astjit.compile(lambda x, lengths: model.rnn(x, None, lengths)[0], full_graph=True)
    with paddle.no_grad():
        wanted, got = (outputs_of(x, paddle.to_tensor([5, 3])).numpy() for _ in range(2))
    np.testing.assert_allclose(got, wanted, atol=1e-5)
    assert calls_left(outputs_of) == 1  # the output is a transposed view, which Paddle takes
