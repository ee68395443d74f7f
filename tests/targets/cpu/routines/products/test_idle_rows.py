"""The products of a backward pass leave out the rows that no gradient reaches, and no element shows it."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from native_graphs import CPUS, can_run
from paddle import nn
from routine_runner import Primitives, run

import astjit
from astjit.targets.cpu.llvm import target
from astjit.targets.cpu.routines.products import idle_rows

ROWS, INPUTS, OUTPUTS = 45, 70, 67


@pytest.fixture(autouse=True)
def _however_small(monkeypatch):
    monkeypatch.setattr(idle_rows, "_LEAST_WORK", 0)
    monkeypatch.setattr(idle_rows, "_LEAST_SIDE", 8)


class Backward:
    """Both gradients of `x @ weight`, each also with an epilogue."""

    def __init__(self, dtype="float32", is_tied=False):
        self.graph = graph = Primitives(dtype)
        x, g = graph.input(ROWS, INPUTS), graph.input(ROWS, OUTPUTS)
        weight = graph.input(*((OUTPUTS, INPUTS) if is_tied else (INPUTS, OUTPUTS)))
        term = graph.input(INPUTS, OUTPUTS)
        self.x, self.g, self.weight, _ = graph.arguments
        right = weight if is_tied else graph("transpose", (OUTPUTS, INPUTS), weight, perm=(1, 0))
        left = graph("transpose", (INPUTS, ROWS), x, perm=(1, 0))
        dx = [graph("matmul", (ROWS, INPUTS), g, right, gradient=0) for _ in range(2)]
        dw = [graph("matmul", (INPUTS, OUTPUTS), left, g, gradient=1) for _ in range(2)]
        self.results = (
            dx[0],
            dw[0],
            graph("add", (ROWS, INPUTS), dx[1], x),
            graph("add", term.tensor.shape, dw[1], term),
        )

    def gradients(self):
        selected = self.graph.select(*self.results)
        assert {node.kwargs["routine"].entry.module for node in selected.nodes()} == {"products.idle_rows"}
        return run(selected, *self.graph.arguments)[:2]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("idle", [slice(0), slice(3), slice(1, None, 2), slice(1, None), slice(None)], ids=str)
@pytest.mark.parametrize("scale", [0.0, 1e-28])
def test_any_share_of_rows_may_be_idle(dtype, idle, scale):
    for is_tied in (False, True):
        backward = Backward(dtype, is_tied)
        backward.g[idle] *= scale
        assert backward.graph.check(*backward.results) == ["routine"] * 4


@pytest.mark.parametrize("name", ["baseline", "wide"])
def test_other_vector_widths(name):
    if not can_run(CPUS[name]):
        pytest.skip("another architecture")
    with target.targeting(CPUS[name]):
        backward = Backward()
        backward.g[::2] *= 1e-28
        backward.graph.check(*backward.results)


def test_a_row_is_active_for_its_last_element_alone():
    backward = Backward()
    backward.g[:, :-1] = backward.g[::2] = 0
    backward.graph.check(*backward.results)


def test_faint_rows_count_where_nothing_else_does():
    backward = Backward()
    backward.g[5:] *= 1e-28
    backward.x[:5, -1] = 0
    dx, dw = backward.gradients()
    np.testing.assert_allclose(dx[5:] * 1e28, backward.g[5:] * 1e28 @ backward.weight.T, atol=1e-4)
    np.testing.assert_allclose(dw[-1] * 1e28, backward.x[5:, -1] @ (backward.g[5:] * 1e28), atol=1e-4)


def test_faint_rows_count_beside_a_huge_input():
    backward = Backward()
    backward.g[5:] *= 1e-28
    backward.x[7] *= 1e28
    np.testing.assert_allclose(backward.gradients()[1], backward.x.T @ backward.g, atol=1e-4)


@pytest.mark.parametrize("number", [np.inf, np.nan])
@pytest.mark.parametrize("operand", ["x", "g", "weight"])
def test_zero_times_what_is_not_finite_is_nan(operand, number):
    backward = Backward()
    backward.g[5:] = 0
    getattr(backward, operand)[-1, -1] = number
    with np.errstate(invalid="ignore"):
        wanted = np.einsum("ro,io", backward.g, backward.weight).T, np.einsum("ri,ro", backward.x, backward.g)
    for got, want in zip(backward.gradients(), wanted, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4)


def test_a_padded_encoder_that_is_read_at_its_first_token(monkeypatch):
    chosen, choose = set(), idle_rows.routine_for
    monkeypatch.setattr(idle_rows, "routine_for", lambda *args: chosen.add(name := choose(*args)) or name)
    paddle.seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, activation="gelu")
    x, mask = paddle.randn([4, 9, 16]), (paddle.arange(9) > 4).astype("float32") * -1e4

    def loss(x):
        return F.cross_entropy(layer(layer(x, mask), mask)[:, 0], paddle.arange(4))

    def gradients(function):
        layer.clear_gradients()
        function(x).backward()
        return [np.array(parameter.grad) for parameter in layer.parameters()]

    compiled = astjit.compile(loss)
    for _ in range(3):
        for got, want in zip(gradients(compiled), gradients(loss), strict=True):
            np.testing.assert_allclose(got, want, atol=2e-6)
    assert chosen == {"input_gradient", "weight_gradient"}
