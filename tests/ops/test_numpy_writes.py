"""Writes into NumPy arrays: those that a region made stay in its graph, and all are seen as in eager."""

import warnings

import numpy as np
import paddle
import pytest
from agreement import agree, assert_same, load, variants
from harness import outcome
from hypothesis import given, settings
from hypothesis import strategies as st

import astjit
from astjit.ops import CALLS

IN_THE_GRAPH = [
    "a /= a.sum(1, keepdims=True)",
    "a -= a.mean(0); a *= 2; a **= 2; a += 1; a //= 0.75; a %= 3",
    "a += np.arange(4.0)",
    "b = a; b += 1",
    "a[0] = 1",
    "a[1, 2] += 3.5",
    "a[:, 1] = a[:, 0] * 2",
    "a[1:] = a[:-1]",
    "a[:, 2:] += a[:, :2]",
    "a[..., 0::2] /= 3; a[..., 1::2] = np.clip(a[..., 1::2], 0.7, 1)",
    "a[a < 1] = 0",
    "row = a[0]; row *= 2; row[1] = 7; a = a + row",
    "for k in range(4): a[:, k] *= k",
    "a = (a * 9).astype('int32'); a += 2; a &= 6; a ^= 3; a[0] = x.numpy()[0] * 4; a[1] = True",
    "m = a > 1; m |= a < 0.6; m[0] = False; a = a * m",
    "out = np.zeros_like(a); out[:, :2] = a[:, 2:]; a = np.array(out); a += out",
]
THROUGH_NUMPY = ["a[a < 1] *= 2", "a[[0, 0, 1]] += 1", "a[0] = [1, 2, 3, 4]", "a = a.astype('int64'); a <<= 2"]
AS_PYTHON = [
    "row = a[0]; a += 1; a = a * row",
    "a.reshape(-1)[3] = 9",
    "a.T[0] += 1",
    "a[0] = np.inf; np.nan_to_num(x=a, copy=False)",
    "a[0][1:][0] = 5",
    "row = a[1]; a[1, 1] = 4; a = row",
    "OUTSIDE[0] += 1; a += OUTSIDE",
    "b = np.asarray(OUTSIDE); b *= 1.5; a += b",
    "for k in range(40): a[k % 2, k % 4] += k",
]


def program(statements):
    body = statements.replace("; ", "\n    ")
    text = f"def program(x):\n    a = x.numpy() + 0.5\n    first = a\n    {body}\n    return a, first\n"
    return load(text, np=np, OUTSIDE=np.ones(4, "float32"))["program"]


def inputs(*sizes):
    paddle.seed(0)
    return [(paddle.rand([size, 4]),) for size in sizes]


@pytest.mark.parametrize("statements", IN_THE_GRAPH)
def test_a_write_runs_natively(statements):
    agree(program(statements), *inputs(3, 3, 5, 6))
    checked = astjit.compile(program(statements), verify=True)
    checked(*inputs(3)[0])
    (variant,) = variants(checked)
    assert not any(node.op.startswith("changed.") for node in variant.executable.plan.graph.nodes())


def test_every_lowered_write_is_among_those():
    used = set()
    for statements in IN_THE_GRAPH:
        compiled = astjit.compile(program(statements), full_graph=True)
        compiled(*inputs(3)[0])
        used.update(node.op for variant in variants(compiled) for node in variant.graph.nodes())
    assert {name for name, op in CALLS.items() if op.namespace == "changed" and op.on_arrays} <= used


@pytest.mark.parametrize("statements", THROUGH_NUMPY)
def test_a_write_that_is_not_lowered_stays_in_the_graph(statements):
    agree(program(statements), *inputs(3, 3, 5, 6))


@pytest.mark.parametrize("statements", AS_PYTHON)
def test_a_write_that_the_graph_cannot_follow_is_still_seen(statements):
    eager, compiled = program(statements), astjit.compile(program(statements))
    for arguments in inputs(*[3] * 10):
        assert_same(eager(*arguments), compiled(*arguments))
    with pytest.raises(astjit.GraphBreakError):
        astjit.compile(program(statements), full_graph=True)(*arguments)


def test_a_view_that_was_written_through_still_shares_its_memory():
    compiled = agree(program("row = a[1:]; row += 1; return a, row"), *inputs(3))
    assert np.shares_memory(*compiled(*inputs(3)[0]))


@pytest.mark.parametrize("call", ["np.ascontiguousarray(a)", "np.asarray(a, order='C')", "np.asarray(a, None, 'C')"])
@pytest.mark.parametrize("written", ["a", "b"])
def test_a_copy_that_is_made_only_at_some_sizes(call, written):
    eager = program(f"a = a[2:].T * 2; b = {call}; {written} += 1; return a * 1, b * 1")
    compiled = astjit.compile(eager)
    for arguments in inputs(2, 2, 3, 3, 3, 4, 5, 3):
        assert_same(eager(*arguments), compiled(*arguments))


def test_errors_and_warnings_are_numpys():
    def scaled(x, y, index):
        a = x.numpy() * 2
        a /= y.numpy()
        a[index] = 0
        return a + 1

    compiled = astjit.compile(scaled, full_graph=True)
    good = [(paddle.ones([size]), paddle.ones([size]), index) for size, index in ((2, 0), (3, 1), (4, 2))] * 2
    bad = [(paddle.ones([1]), paddle.ones([3]), 0), (*good[1][:2], 3), (paddle.ones([3]), paddle.zeros([3]), 0)]
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        for arguments in good + bad:
            assert_same(outcome(scaled, *arguments), outcome(compiled, *arguments))
    assert any(variant.executable for variant in variants(compiled))


NAMES = st.sampled_from("abc")
INDICES = st.sampled_from(["[0]", "[1:]", "[..., ::2]", "[..., 0]", "[...]", ".T", ".reshape(-1)", ".copy()", ""])
STATEMENTS = st.one_of(
    st.builds("{} = {}{}".format, NAMES, NAMES, INDICES),
    st.builds("{} += {}.mean()".format, NAMES, NAMES),
    st.builds("{}{} = {}.max() + 1".format, NAMES, st.sampled_from(["[0]", "[1:]", "[..., -1]"]), NAMES),
    st.builds("{}{} *= 1.5".format, NAMES, st.sampled_from(["[0]", "[1:]", "[..., ::2]"])),
)


@settings(max_examples=40)
@given(st.lists(STATEMENTS, min_size=2, max_size=6), st.sampled_from(["a", "b * 1", "a + 0, c", "a, b, c"]))
def test_any_mixture_of_views_and_writes_matches_eager(statements, result):
    eager = program("; ".join(["b = a * 2", "c = a[1:]", *statements, f"return {result}"]))
    compiled = astjit.compile(eager)
    for arguments in inputs(*[4] * 6):
        assert_same(outcome(eager, *arguments), outcome(compiled, *arguments))
