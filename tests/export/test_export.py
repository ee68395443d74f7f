"""Exported models against eager, on inputs that no example had."""

import functools
import signal
import subprocess
import sys

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from saved_models import config_of

import astjit
from astjit.export import decomposed, static_calls
from astjit.ops import OPS

T = paddle.to_tensor


def tensors(nest):
    return [leaf for leaf in paddle.utils.flatten(nest) if isinstance(leaf, paddle.Tensor)]


def predictor(path):
    return paddle.inference.create_predictor(config_of(path))


@pytest.fixture
def round_trip(tmp_path):
    """Exports, and compares both of Paddle's loaders with eager on further calls. Gives the program's text."""

    def check(target, examples, others, rtol=1e-5, **options):
        path = tmp_path / "model"
        astjit.export(target, path, examples, **options)
        loaded, inference = paddle.jit.load(str(path)), predictor(path)
        for args in others:
            for run in (lambda inputs: loaded(*inputs), inference.run):
                inputs = [tensor.clone() for tensor in tensors(args)]
                actual = tensors(run(inputs))
                assert all((new == old).all() for new, old in zip(inputs, tensors(args))), "an input was overwritten"
                with paddle.no_grad():
                    expected = tensors(target(*paddle.utils.map_structure(_copy, args)))
                assert [(each.shape, each.dtype) for each in actual] == [(each.shape, each.dtype) for each in expected]
                for got, wanted in zip(actual, expected):
                    np.testing.assert_allclose(got.numpy(), wanted.numpy(), rtol=rtol, atol=rtol / 10)
        return (tmp_path / "model.json").read_text()

    paddle.seed(0)
    return check


def _copy(leaf):
    return leaf.clone() if isinstance(leaf, paddle.Tensor) else leaf


def vectors(*rows):
    return [(T(row, "float32"),) for row in rows]


def random(*shapes):
    return [(paddle.randn(shape),) for shape in shapes]


def test_a_layer_with_a_dynamic_batch(round_trip):
    net = nn.Sequential(
        nn.Conv2D(3, 4, 3), nn.BatchNorm2D(4), nn.BatchNorm(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 2)
    )
    net.eval()
    round_trip(net, random([2, 3, 4, 4]), random([1, 3, 4, 4], [5, 3, 4, 4]), dynamic={"input": [0]})


def test_a_recurrent_layer_and_a_transformer(round_trip):
    class Net(nn.Layer):
        def __init__(self):
            super().__init__()
            self.lstm, self.encoder = nn.LSTM(4, 8), nn.TransformerEncoderLayer(8, 2, 16)

        def forward(self, x):
            return self.encoder(self.lstm(x)[0])

    net = Net()
    net.eval()
    round_trip(net, random([2, 3, 4], [3, 5, 4]), random([1, 7, 4], [4, 1, 4]), rtol=1e-4)


def test_inputs_are_named_and_ordered_as_flatten_gives_them(round_trip, tmp_path):
    def run(batch, scale, unused):
        return {"b": batch["x"], "a": (batch["pair"][0] - batch["pair"][1]) * scale, "count": 3}

    def example():
        return {"x": paddle.rand([2]), "pair": [paddle.rand([3]), paddle.rand([3])]}, 2.5, paddle.rand([1])

    round_trip(run, [example()], [example()])
    assert predictor(tmp_path / "model").get_input_names() == ["batch_pair_0", "batch_pair_1", "batch_x", "unused"]


def test_outputs_that_are_equal_or_constant(round_trip):
    weight = paddle.rand([2])

    def run(x):
        y = x + 1
        return y, y, x + 1, x, x, weight, paddle.ones([2]), paddle.ones([2]), y[y > 9], y[y > 9], y > 0, y > 0

    round_trip(run, random([2]), random([2], [2]))


def test_arms_seen_apart_are_combined(round_trip):
    def run(x):
        if x[0] > 0:
            x = x * 2
        if x[1] > 0:
            return x[:1] + 1
        return x - 1

    text = round_trip(run, vectors([1, 1], [-1, -1]), vectors([3, -2], [-3, 2], [2, 2], [-5, -5]))
    assert '.if"' in text


def test_a_condition_that_is_tested_twice(round_trip):
    def run(x):
        if x.sum() > 0:
            y = x * 2
        if x.sum() > 0:
            return y
        return -x

    round_trip(run, vectors([1], [-1]), vectors([3], [-2]))


def test_loops_run_as_often_as_the_input_asks(round_trip):
    def run(x):
        steps, total = 0, 0.0
        while x.sum() < 50:
            for _ in range(3):
                x = x + 0.5
            while x.max() > 2 * x.min():
                x = (x + x.mean()) / 2
            steps += 1
            total += 0.1
        return x, paddle.full([1], steps), x.astype("float64") * total

    text = round_trip(run, vectors([1, 30], [5, 6]), vectors([60, 1], [24, 24], [0.1, 40], [-1, 20], [3, 3]))
    assert '.while"' in text


def test_a_value_leaves_two_loops_at_once(round_trip):
    def run(x):
        while True:
            while x.max() < 20:
                doubled = x * 2
                if doubled.min() > 25:
                    return doubled
                x = doubled + 1
            x = x.flip(0) / 4 + T([0.0, 2.0])

    examples = vectors([1, 9], [14, 15], [-0.5, 30], [2, 2])
    round_trip(run, examples, examples)


def test_a_loop_over_a_dynamic_axis(round_trip):
    def run(x):
        state = paddle.zeros([2])
        for row in range(x.shape[0]):
            state = paddle.tanh(state + x[row])
        return state, x[x.shape[0] // 2 :], x[-1] / x.shape[0] ** 0.5

    round_trip(run, random([4, 2], [3, 2]), random([1, 2], [2, 2], [9, 2]))


class Decoder(nn.Layer):
    def __init__(self, style):
        super().__init__()
        self.style, self.cell, self.head = style, nn.Linear(4, 4), nn.Linear(4, 5)

    def forward(self, state):
        tokens, listed, buffer = paddle.zeros([1], "int64"), [], paddle.full([12], -1, "int64")
        for step in range(12):
            state = paddle.sin(3 * self.cell(state))
            token = self.head(state).argmax(-1, keepdim=True)
            if self.style == "concat":
                tokens = paddle.concat([tokens, token])
            elif self.style == "list":
                listed.append(token)
            else:
                buffer[step] = token[0]
            if token == 0:
                break
        return {"concat": tokens, "buffer": buffer}.get(self.style) if not listed else paddle.concat(listed)


@pytest.mark.parametrize("style", ["concat", "list", "buffer"])
def test_a_greedy_decoder_stops_where_eager_does(round_trip, style):
    decoder, states = Decoder(style), random(*[[4]] * 60)
    by_length = {int((decoder(*state) >= 0).sum()): state for state in states}
    lengths = sorted(by_length)
    assert len(lengths) >= 6
    round_trip(decoder, [by_length[lengths[2]]], by_length.values())


def test_generators_and_numpy(round_trip):
    weights = np.array([0.5, 2.0, 3.0], "float32")

    def scaled(x):
        for power in (1, 2):
            yield x**power * weights

    def run(x):
        table = np.zeros([2, 3], "float32")
        table[:, ::2] = np.hanning(4)[1]
        odd = T(np.setdiff1d(np.arange(6), [0, 2, 4]))
        host = np.where(x.numpy() > 0, np.exp(x.numpy()), 0.5).sum(axis=0) / weights.sum()
        return sum(scaled(x)) + T(table).sum(0), T(host), T(np.cumsum([1, 2]).tolist()), odd

    round_trip(run, random([2, 3], [4, 3]), random([5, 3], [1, 3]))


def test_scalars_keep_their_precision(round_trip):
    def run(x, n):
        floats = x * 0.1, x + 1e-50, x / 3, 0.1**x, x.clip(0.1, 0.7), paddle.where(x > 0.1, x, T(0.1, "float64"))
        return floats, n * 16777217, n + (2**53 + 1), n // 3, n / 2, F.leaky_relu(x), x.float() - float("inf")

    examples = [(paddle.rand([3], "float64"), T([seed, -7])) for seed in (1, 2)]
    round_trip(run, examples[:1], examples[1:], rtol=1e-14)


def test_writes_reach_their_bases_and_views(round_trip):
    def run(x):
        y = x.clone()
        row, turned, copy = y[0], y.t(), y.expand([2, *y.shape])
        row.add_(T(1.0))
        turned[1][-1] = 7
        y[y < -0.5] = 0
        y[:, T([2, 0])] += 1
        y.reshape([-1])[1:3].scale_(2.0)
        turned.reshape([-1]).zero_()
        return y, row, turned, copy

    round_trip(run, random([2, 3], [4, 3]), random([3, 3], [5, 3]))


def test_sizes_that_depend_on_values(round_trip):
    def run(x):
        kept = x[x > 0]
        return kept, paddle.nonzero(x < 0), kept.sum() / max(kept.shape[0], 1), paddle.unique(x.round())

    round_trip(run, random([6]), [*random([6], [6]), (-paddle.ones([6]),)])


def test_a_compiled_target_and_other_callables(round_trip):
    layer = astjit.compile(nn.Linear(2, 2))
    for target in (layer, layer.forward, functools.partial(paddle.clip, min=0.0), paddle.abs):
        round_trip(target, random([3, 2]), random([3, 2]))


def test_unseen_sizes_and_failed_assertions_are_refused_at_run_time(round_trip, tmp_path):
    def run(x):
        if x.shape[0] == 0:
            return paddle.zeros([])
        if (x <= 0).any():
            raise ValueError("no logarithm")
        return x.log().sum()

    round_trip(run, vectors([1, 2], [1, 2, 3]), vectors([4]))
    for (x,) in vectors([], [-1]):
        with pytest.raises(IndexError, match="gather"):
            paddle.jit.load(str(tmp_path / "model"))(x)
        with pytest.raises(IndexError, match="gather"):
            predictor(tmp_path / "model").run([x])


def test_the_model_loads_without_astjit(tmp_path):
    astjit.export(lambda x: x * 2 if x.sum() > 0 else -x, tmp_path / "model", vectors([1], [-1]))
    script = (
        "import sys, paddle; sys.modules['astjit'] = None; print(paddle.jit.load('model')(paddle.ones([1])).item())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).split()[-1] == "2.0"


def test_importing_the_package_does_not_hide_the_function():
    script = "import astjit.export.saving, astjit; assert callable(astjit.export)"
    subprocess.run([sys.executable, "-c", script], check=True)


def writes_through_narrow(x):
    y = x * 2
    y.narrow(1, -3, 2)[:] = 0
    return y


def sets_a_value(x):
    y = paddle.zeros_like(x)
    y.set_value(x * 2)
    return y


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.narrow(1, 1, 2) + paddle.narrow(x, -1, -2, length=2),
        lambda x: x.narrow(0, -2, 1) + x.narrow(0, x.shape[0] - 1, 1),
        writes_through_narrow,
        lambda x: x.unfold(0, 2, 2).sum(0) * paddle.unfold(x, -1, size=2, step=1).mean(),
        lambda x: paddle.signal.stft(x.flatten(), 4, 2).abs(),
        lambda x: paddle.unique((x * 2).astype("int64")) + 1,
        lambda x: paddle.where(paddle.equal_all(x, x.abs()), x, -x),
        lambda x: paddle.linalg.matrix_rank(x) + 1,
        sets_a_value,
    ],
)
def test_calls_that_static_mode_lacks_or_gets_wrong(function, round_trip):
    round_trip(function, random([3, 4], [4, 4]), random([6, 4], [2, 4]), rtol=1e-4)


class KeepsItsAttention(nn.Layer):
    def forward(self, x):
        self.attention = F.softmax(x)
        return self.attention * x


@pytest.mark.parametrize(
    "build",
    [KeepsItsAttention, lambda: nn.utils.weight_norm(nn.Linear(3, 2)), lambda: nn.utils.spectral_norm(nn.Linear(3, 2))],
)
def test_a_tensor_that_is_stored_before_it_is_read_is_no_state(build, round_trip):
    net = build()
    net.eval()
    round_trip(net, random([2, 3], [3, 3]), random([5, 3]), rtol=1e-4)


def clips_twice(x):
    return x.clip(0.1, 0.7).clip(0.2, 0.3)  # in float64 these are decomposed, as static mode would round the bounds


def slip(*args):
    raise TypeError("a slip")


@pytest.mark.parametrize("place", [(OPS["paddle.clip"], "decomposition"), (decomposed, "lower")], ids=["call", "pass"])
def test_a_fault_in_lowering_warns_once_and_the_call_is_replayed(place, round_trip, monkeypatch):
    monkeypatch.setattr(*place, slip)
    monkeypatch.setattr(static_calls, "loses_precision", lambda node: True)
    with pytest.warns(astjit.FallbackWarning) as caught:
        round_trip(clips_twice, random([3]), random([3]))
    (warning,) = (each for each in caught if each.category is astjit.FallbackWarning)
    assert "AJ901 internal fault while lowering `paddle.clip`: TypeError('a slip')" in str(warning.message)
    assert warning.filename == __file__


def test_a_fault_that_is_made_an_error_writes_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(OPS["paddle.clip"], "decomposition", slip)
    with pytest.raises(astjit.FallbackWarning, match="a slip"):
        astjit.export(clips_twice, tmp_path / "model", [(paddle.rand([3], "float64"),)])
    assert not list(tmp_path.iterdir())


def test_a_signal_during_a_decomposition_is_no_fault(tmp_path, monkeypatch):
    def time_out(number, frame):
        raise TimeoutError

    monkeypatch.setattr(OPS["paddle.clip"], "decomposition", lambda *args: signal.raise_signal(signal.SIGINT))
    usual = signal.signal(signal.SIGINT, time_out)
    try:
        with pytest.raises(TimeoutError):
            astjit.export(clips_twice, tmp_path / "model", [(paddle.rand([3], "float64"),)])
    finally:
        signal.signal(signal.SIGINT, usual)
