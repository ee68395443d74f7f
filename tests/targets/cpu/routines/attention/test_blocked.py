"""Attention in the spellings that models use, against eager, and its routine between guard pages."""

import dataclasses
import math

import numpy as np
import paddle
import paddle.nn.functional as F
import primitive_reference
import pytest
from native_graphs import AARCH64, AVX512
from paddle import nn
from routine_runner import Narrow, Wide, assert_close, emitted_for, run

import astjit
from astjit.targets.cpu.llvm import target
from astjit.targets.cpu.routines import selection


def plain(q, k, v):
    return F.softmax(q @ k.transpose([0, 1, 3, 2]) / 4) @ v


def biased(q, k, v, bias):
    return F.softmax(paddle.matmul(q * 0.25, k, transpose_y=True) + bias) @ v


def filled(q, k, v, mask):
    scores = paddle.einsum("bhqd,bhkd->bhqk", q, k)
    return paddle.einsum("bhqk,bhkd->bqhd", F.softmax(scores.masked_fill(mask > 0.5, -math.inf)), v)


def kept(q, k, v, mask):
    scores = paddle.tanh(paddle.matmul(q, k, transpose_y=True) / 30) * 30
    return F.softmax(paddle.where(mask.astype("int64") == 0, scores, paddle.full_like(scores, -1e9))) @ v


def windows(q, k, v, bias, mask):
    scores = (paddle.matmul(q, k, transpose_y=True) + bias.transpose([2, 0, 1])).reshape(
        [2, 3, 2, 9, 9]
    ) + mask.unsqueeze(1)
    return (F.softmax(scores.reshape([6, 2, 9, 9])) @ v).transpose([0, 2, 1, 3]).reshape([6, 9, 32])


def flat(q, k, v):
    return (F.softmax(paddle.bmm(q, k)) @ v).reshape([2, 3, 7, 12]).transpose([0, 2, 1, 3]) * 2


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


HEADS = (2, 3, 13, 16), (2, 3, 21, 16), (2, 3, 21, 8)
SPELLINGS = {
    plain: HEADS,
    biased: (*HEADS, (2, 1, 1, 21)),
    filled: (*HEADS, (13, 21)),
    kept: (*HEADS, (2, 1, 13, 21)),
    windows: (*[(6, 2, 9, 16)] * 3, (9, 9, 2), (3, 9, 9)),
    flat: ((6, 7, 10), (6, 10, 32), (6, 32, 12)),
    causal: ((2, 11, 6, 8), (2, 11, 2, 8), (2, 11, 2, 8)),
}


def check(compiled, function, *arguments):
    wanted = function(*arguments).numpy()
    for _ in range(2):
        got = compiled(*arguments).numpy()
    np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5)


def kinds(routines):
    return {name.split("+")[0] for name in routines}


@pytest.mark.parametrize("function", SPELLINGS)
def test_each_spelling_is_one_routine(routines, function):
    check(astjit.compile(function, full_graph=True), function, *map(paddle.randn, SPELLINGS[function]))
    assert len(routines) == 1 and kinds(routines) == {"attention"}


def test_values_that_are_not_finite_at_changing_lengths(routines):
    compiled = astjit.compile(biased, full_graph=True, dynamic={"q": [2], "k": [2], "v": [2], "bias": [0, 1]})
    for queries, keys in (9, 11), (10, 16), (12, 24), (9, 5), (17, 43):
        q, k, v = (paddle.randn([2, 2, length, 8]) for length in (queries, keys, keys))
        bias = np.zeros((queries, keys), "float32")
        bias[0], bias[1], bias[2, 1:], bias[3, 2] = -math.inf, -3e38, -math.inf, math.inf
        bias[4, 0] = bias[5, 1] = bias[6, -1] = bias[7] = math.nan
        v[1, 0, 3, 2], v[1, 1, 1, 1] = math.inf, math.nan
        check(compiled, biased, q, k, v, paddle.to_tensor(bias))
    assert routines == ["attention+add"]


def test_heads_may_be_arranged_by_sizes_that_are_read_later(routines):
    def regrouped(q, k, v, counts):
        heads = F.softmax(paddle.bmm(q, k)) @ v
        return heads.reshape([int(counts[0]), int(counts[1]), 7, 12]).transpose([0, 2, 1, 3]) * 2

    compiled = astjit.compile(regrouped, full_graph=True)
    for counts in [2, 3], [3, 2], [6, 1]:
        check(compiled, regrouped, *map(paddle.randn, SPELLINGS[flat]), paddle.to_tensor(counts))
    assert kinds(routines) == {"attention"}


def test_an_encoder_copies_no_head(routines, serving):
    layer, x = nn.MultiHeadAttention(64, 4).eval(), paddle.randn([2, 10, 64])
    check(compiled := astjit.compile(layer, freeze=True), layer, x)
    report = astjit.explain(compiled, x)
    assert "attention" in routines and report.kernels == len(routines) == 5


def test_probabilities_that_are_needed_are_stored(routines):
    def with_weights(q, k, v):
        weights = F.softmax(paddle.matmul(q, k, transpose_y=True))
        return paddle.concat([weights @ v, weights], -1)

    check(astjit.compile(with_weights, full_graph=True), with_weights, *map(paddle.randn, HEADS))
    assert kinds(routines) == {"matmul"}


def test_a_softmax_down_the_columns_is_not_attention(routines):
    def by_columns(q, k, v):
        return F.softmax(paddle.matmul(q, k, transpose_y=True), axis=2) @ v

    check(astjit.compile(by_columns, full_graph=True), by_columns, *map(paddle.randn, HEADS))
    assert kinds(routines) == {"matmul"}


def test_a_few_queries_do_not_copy_a_large_memory(routines):
    memory = paddle.to_tensor(np.random.default_rng(0).random((1, 1, 5000, 256), "float32"))
    check(astjit.compile(plain, full_graph=True), plain, paddle.randn([1, 1, 4, 256]), memory, memory)
    assert kinds(routines) == {"matmul"}


@pytest.fixture(scope="module")
def lowered():
    """`biased` as primitives, with every size of a head known only at run time."""
    graphs, select = [], selection.select_routines

    def spy(graph, *others):
        graphs.append(graph)
        return select(graph, *others)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(selection, "select_routines", spy)
        compiled = astjit.compile(biased, dynamic={"q": [2, 3], "k": [2, 3], "v": [2, 3], "bias": [0, 1]})
        check(compiled, biased, *map(paddle.to_tensor, operands(9, 11, 10, 12)))
    return graphs[0]


def operands(queries, keys, depth, width):
    shapes = (1, 2, queries, depth), (1, 2, keys, depth), (1, 2, keys, width), (queries, keys)
    return [np.random.default_rng(seed).standard_normal(shape, "float32") for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("kind", [target.Target, Wide, Narrow])
def test_any_size_stays_within_its_buffers(lowered, threads, kind):
    # With such small caches, these few keys are read in chunks.
    cpu = kind(**dataclasses.asdict(target.current()) | {"l2_bytes": 16 << 10})
    with target.targeting(cpu):
        selected, _ = selection.select_routines(lowered)
        for sizes in (1, 1, 1, 1), (0, 3, 2, 2), (7, 8, 33, 16), (13, 27, 8, 70), (61, 150, 17, 9), (55, 40, 8, 64):
            arrays = dict(zip(("q", "k", "v", "bias"), operands(*sizes)))
            arguments = [arrays[value.name] for value in lowered.inputs]
            threads(1)
            (alone,) = run(selected, *arguments, at_end=False)
            assert_close(alone, primitive_reference.evaluate(lowered, *arguments)[1])
            threads(2)
            np.testing.assert_array_equal(run(selected, *arguments)[0], alone)


@pytest.mark.parametrize("cpu", [AARCH64, AVX512], ids=["aarch64", "avx512"])
def test_code_is_emitted_for_other_cpus(lowered, cpu):
    assert len(emitted_for(cpu, lambda: selection.select_routines(lowered)[0])) >= 3
