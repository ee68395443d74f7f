"""Dropout's masks are drawn natively, from Paddle's stream and to the bit."""

import sys

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from agreement import ran_natively, variants
from native_graphs import CPUS, can_run

import astjit
from astjit.bridge import paddle_layout
from astjit.compiler import masks
from astjit.ir.graph import Node
from astjit.ops import effects
from astjit.targets.cpu import twister
from astjit.targets.cpu.llvm import target

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Paddle's generator is found only on Linux")

# Each begins where the last ended, so they meet the engine's 312 words at every kind of position.
COUNTS = (1, 7, 304, 312, 3, 0, 309, 313, 8, 1000, 20011)


@pytest.fixture
def native_draws(monkeypatch):
    counts, real = [], twister.comparing_draws

    def counting(cpu):
        return lambda *arguments: counts.append(arguments[2]) or real(cpu)(*arguments)

    monkeypatch.setattr(twister, "comparing_draws", counting)
    return counts


def seeded(function):
    paddle.seed(11)
    return [np.array(x) for x in (*function(), paddle.rand([5]))]


def assert_same_bits(first, second):
    for want, got in zip(seeded(first), seeded(second), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("cpu", [pytest.param(cpu, id=name) for name, cpu in CPUS.items() if can_run(cpu)])
@pytest.mark.parametrize("axes", [None, [0]])
def test_masks_and_the_stream_after_them_are_paddles(cpu, axes, native_draws):
    for p in (0.1, 0.5, 0.999):
        with target.targeting(cpu):
            draw = masks.compile_draw(Node(effects.DROPOUT_MASK, ([1], p, axes)))
        assert_same_bits(
            lambda p=p: [F.dropout(paddle.ones([count]), p, axes) > 0 for count in COUNTS],
            lambda p=p, draw=draw: [draw([count], p, axes) for count in COUNTS],
        )
    assert native_draws == 3 * list(filter(None, COUNTS))


@pytest.mark.parametrize("p", [1e-30, 1e-15, 1e-7, 0.1, 0.25, 0.3, 0.5, 0.9999999])
def test_the_least_draw_that_keeps_is_the_first_that_rounds_to_the_rate(p):
    least = masks.least_kept(p)
    below, at = np.array([least - 1, least], "uint64").astype("float32") / np.float32(2**64)
    assert below < np.float32(p) <= at


def doubled_and_dropped(x):
    return F.dropout(x * 2, 0.3)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_values_and_gradients_have_eagers_bits_also_where_they_are_not_finite(dtype, native_draws):
    values = np.tile(np.array([0.7, np.inf, -1.3, np.nan, 3.1], dtype), 8)

    def run(function):
        for rows in (40, 35, 30, 25):
            x = paddle.to_tensor(values[:rows], stop_gradient=False)
            y = function(x)
            y.backward(paddle.to_tensor(values[::-1][:rows]))
            yield from (y, x.grad)

    compiled = astjit.compile(doubled_and_dropped, verify=True)
    assert_same_bits(lambda: run(doubled_and_dropped), lambda: run(compiled))
    assert ran_natively(compiled)
    assert 25 in native_draws


def test_a_state_that_is_set_between_calls_is_the_one_drawn_from(native_draws):
    compiled, x = astjit.compile(doubled_and_dropped), paddle.ones([5000])

    def run(function):
        state = paddle.get_rng_state()
        for _ in range(4):
            yield function(x)
            paddle.set_rng_state(state)

    assert_same_bits(lambda: run(doubled_and_dropped), lambda: run(compiled))
    assert native_draws


@pytest.mark.parametrize("words", [(0, 0, 0, 0), (2**64 - 1, 11, 0, 8), (0, 8, 56, 56), (1, 8, 48, 48)], ids=str)
def test_words_that_are_no_vector_of_states_are_not_followed(words):
    fields = np.array(words, "uint64")
    assert not paddle_layout.is_generator(fields.ctypes.data)


def test_a_state_of_another_layout_is_noticed():
    paddle.seed(11)
    state = np.array([0, 11, 0, 1040, 1024], "uint64")
    fields = np.array([0, 0, state.nbytes, state.nbytes], "uint64") + np.uint64([0, 1, 1, 1]) * state.ctypes.data
    assert paddle_layout.is_generator(fields.ctypes.data)
    state[:] = np.roll(state, 1)
    assert not paddle_layout.is_generator(fields.ctypes.data)


def test_paddle_draws_where_its_generator_is_not_found(monkeypatch, native_draws):
    monkeypatch.setattr(paddle_layout, "generator", lambda: 0)
    compiled, x = astjit.compile(doubled_and_dropped), paddle.ones([5000])
    assert_same_bits(lambda: [doubled_and_dropped(x) for _ in range(4)], lambda: [compiled(x) for _ in range(4)])
    assert ran_natively(compiled)
    assert not native_draws


def test_the_seed_of_the_default_program_fixes_every_mask(monkeypatch):
    compiled, x = astjit.compile(doubled_and_dropped), paddle.ones([5000])
    for _ in range(3):
        compiled(x)
    monkeypatch.setattr(paddle.static.default_main_program(), "random_seed", 5)
    assert_same_bits(lambda: [doubled_and_dropped(x) for _ in range(2)], lambda: [compiled(x) for _ in range(2)])
    assert ran_natively(compiled)


def residual_blocks(x, weight):
    for _ in range(3):
        x = x + F.dropout(paddle.tanh(x @ weight), 0.2)
    return x.sum()


def assert_close_at(shapes, function, compiled):
    def run(target):
        return lambda: [target(*(paddle.ones(shape).requires_grad_() / 50 for shape in each)) for each in shapes]

    for want, got in zip(seeded(run(function)), seeded(run(compiled)), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5)


def test_sizes_that_change_cut_no_segment_at_a_draw(native_draws):
    compiled = astjit.compile(residual_blocks)
    assert_close_at([([4, length, 32], [32, 32]) for length in (20, 30, 25, 1, 40)], residual_blocks, compiled)
    assert native_draws[-3:] == [4 * 40 * 32] * 3
    assert [variant.executable.plan.native_calls for variant in variants(compiled) if variant.executable] == [1]


def cross_scores(queries, keys):
    return F.dropout(F.softmax(paddle.matmul(queries, keys, transpose_y=True)), 0.2).square().sum()


def test_each_axis_of_a_mask_follows_its_own_input(native_draws):
    compiled, lengths = (
        astjit.compile(cross_scores),
        [(140, 140), (150, 150), (145, 145), (1, 130), (160, 130), (130, 1)],
    )
    lengths += [(141 + number, 170 - number) for number in range(6)]
    assert_close_at([([first, 64], [second, 64]) for first, second in lengths], cross_scores, compiled)
    assert native_draws[-2:] == [145 * 166, 146 * 165]
