"""Compiling a Layer from `paddle.jit.load`."""

import paddle
import pytest
from agreement import assert_same, native_calls, ran_natively
from paddle import nn
from saved_models import Reader, assert_close, image, save, saved_net

import astjit

X = image(2, 3, 16, 24)


@pytest.fixture(scope="module")
def stems(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return [(saved_net(folder / str(seed), seed), str(folder / str(seed)))[1] for seed in (0, 1)]


def test_it_is_one_native_call_with_paddles_results(stems):
    model = paddle.jit.load(stems[0])
    wanted = model(X)
    assert astjit.compile(model, full_graph=True) is model
    for given in (X, X, X):
        assert_same(wanted, model(given))
    assert native_calls(model) == 1 and "F.conv2d(" in astjit.source(model)
    sum(output.sum() for output in model(X)).backward()
    assert all(weight.grad is None for weight in model.parameters())


def test_it_takes_arrays_and_follows_new_weights(stems):
    model, other = astjit.compile(paddle.jit.load(stems[0]), freeze=True), paddle.jit.load(stems[1])
    for _ in range(3):
        model(X.numpy())
    model.set_state_dict(other.state_dict())
    assert_close(model(X.numpy()), other(X))
    assert ran_natively(model)


def test_inside_other_code_it_follows_the_model_and_its_mode(stems):
    def doubled(model, x):
        return model(x)[0] * 2

    compiled, models = astjit.compile(doubled), [paddle.jit.load(stem) for stem in stems]
    for model in models * 3:
        assert_same(doubled(model, X), compiled(model, X))
    assert ran_natively(compiled)
    models[0].train()
    compiled(models[0], X).square().sum().backward()
    assert any(weight.grad is not None for weight in models[0].parameters())


def test_a_kernel_that_the_compiler_does_not_know_only_divides_it(tmp_path):
    def function(x):
        y = paddle._C_ops.cumsum((x * 2).tanh().sin() + 1, 1, False, True, False)
        return (y * 2).tanh().sin() + 1

    model = paddle.jit.load(save(function, tmp_path / "model", [None, 512]))
    outer, x = astjit.compile(nn.Sequential(model)), image(64, 512)
    for _ in range(5):
        assert_close(outer(x), function(x))
    assert native_calls(outer) == 2


def test_a_model_without_python_is_left_to_paddle_with_one_warning(tmp_path):
    stem = save(Reader(1, 1), tmp_path / "model", [1])
    model = astjit.compile(paddle.jit.load(stem))
    with pytest.warns(astjit.FallbackWarning, match="AJ305.*read_file") as caught:
        assert [float(model(paddle.ones([1]))[0][0]) for _ in range(3)] == [1, 1, 1]
    assert len(caught) == 1
