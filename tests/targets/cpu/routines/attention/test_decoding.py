"""Attention for the few queries of decoding, against eager, and its routine between guard pages."""

import dataclasses
import math

import numpy as np
import paddle
import paddle.nn.functional as F
import primitive_reference
import pytest
from native_graphs import AARCH64, AVX512
from routine_runner import Narrow, Wide, assert_close, emitted_for, run

import astjit
from astjit.targets.cpu.llvm import target
from astjit.targets.cpu.routines import selection


def attend(q, k, v, bias):
    return F.softmax(paddle.matmul(q * 0.25, k, transpose_y=True) + bias) @ v


def by_token(q, k, v, bias):
    """Each token has all its heads side by side, and fewer of keys than of queries."""
    sharers = q.shape[2] // k.shape[2]
    k, v = (x.unsqueeze(-2).tile([1, 1, 1, sharers, 1]).flatten(2, 3) for x in (k, v))
    return attend(*(x.transpose([0, 2, 1, 3]) for x in (q, k, v)), bias).transpose([0, 2, 1, 3]).flatten(2)


def by_head(q, k, v, bias):
    return attend(q, *(x.repeat_interleave(q.shape[1] // k.shape[1], axis=1) for x in (k, v)), bias)


def operands(function, batch, heads, sharers, queries, keys):
    shapes = (heads * sharers, queries, 32), (heads, keys, 32), (heads, keys, 16)
    shapes = [(batch, *((n, h) if function is by_token else (h, n)), width) for h, n, width in shapes]
    rng = np.random.default_rng(keys)
    return [rng.standard_normal(shape, "float32") for shape in (*shapes, (batch, 1, queries, keys))]


def lowered(function, arrays, monkeypatch, dynamic):
    """The compiled function, after it has matched eager, and its graph of primitives."""
    graphs, select = [], selection.select_routines
    monkeypatch.setattr(selection, "select_routines", lambda *given: graphs.append(given[0]) or select(*given))
    compiled = astjit.compile(function, full_graph=True, dynamic=dynamic)
    for _ in range(2):
        check(compiled, function, arrays)
    return compiled, graphs[0]


def check(compiled, function, arrays):
    tensors = list(map(paddle.to_tensor, arrays))
    np.testing.assert_allclose(compiled(*tensors).numpy(), function(*tensors).numpy(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("function", [by_token, by_head])
@pytest.mark.parametrize("sizes", [(1, 3, 3, 1), (2, 5, 1, 2), (3, 1, 4, 1), (2, 2, 7, 3), (2, 2, 2, 9)])
def test_shared_keys_are_read_where_they_lie(function, sizes, monkeypatch):
    _, graph = lowered(function, operands(function, *sizes, 23), monkeypatch, None)
    selected, _ = selection.select_routines(graph)
    (call,) = (node for node in selected.nodes() if node.op == "routine")
    assert call.kwargs["routine"].entry.module == ("attention.decoding" if sizes[-1] <= 3 else "attention.blocked")
    assert set(call.args) <= set(selected.inputs), "nothing is copied first"


def test_values_that_are_not_finite_at_changing_lengths(monkeypatch, routines):
    dynamic = {"q": [1], "k": [1], "v": [1], "bias": [2, 3]}
    compiled, _ = lowered(by_token, operands(by_token, 4, 2, 2, 2, 3), monkeypatch, dynamic)
    for queries, keys in (2, 5), (3, 16), (2, 43), (9, 11):
        _, _, v, bias = arrays = operands(by_token, 4, 2, 2, queries, keys)
        bias[0, 0, 0], bias[0, 0, 1], bias[1, 0, 0, 1:], bias[1, 0, 1, 2] = -math.inf, -3e38, -math.inf, math.inf
        bias[2, 0, 0, 0] = bias[2, 0, 1, -1] = math.nan
        v[3, -1, 0, 2], v[3, 1, 1, 1] = math.inf, math.nan
        check(compiled, by_token, arrays)
    assert routines == ["attention+add"]


def test_any_length_stays_within_its_buffers(monkeypatch, threads):
    dynamic = {"q": [0, 1], "k": [0, 1], "v": [0, 1], "bias": [0, 2, 3]}
    _, graph = lowered(by_token, operands(by_token, 2, 3, 5, 2, 7), monkeypatch, dynamic)
    for kind in target.Target, Wide, Narrow:
        with target.targeting(kind(**dataclasses.asdict(target.current()))):
            selected, _ = selection.select_routines(graph)
            for batch, queries, keys in (1, 1, 1), (2, 3, 4), (1, 1, 135), (3, 2, 18):
                arrays = dict(zip(("q", "k", "v", "bias"), operands(by_token, batch, 3, 5, queries, keys)))
                arguments = [arrays[value.name] for value in graph.inputs]
                threads(1)
                (alone,) = run(selected, *arguments, at_end=False)
                assert_close(alone, primitive_reference.evaluate(graph, *arguments)[1])
                threads(2)
                np.testing.assert_array_equal(run(selected, *arguments)[0], alone)


def test_code_is_emitted_for_other_cpus(monkeypatch):
    _, graph = lowered(by_token, operands(by_token, 1, 2, 6, 1, 7), monkeypatch, None)
    for cpu in AARCH64, AVX512:
        assert emitted_for(cpu, lambda: selection.select_routines(graph)[0])
