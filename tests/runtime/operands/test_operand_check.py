"""Calls that kill eager Paddle give their natural value or a located exception; others are untouched."""

import operator
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from agreement import is_compiled
from hypothesis import given
from hypothesis import strategies as st

import astjit
from astjit.bridge.callees import name_of
from astjit.ir.graph import Node, ScalarType, TensorType, Value
from astjit.runtime.operands import checked, checked_node

T = paddle.to_tensor
VECTOR, MATRIX, INTS, SMALLEST = T([1.0, 2.0]), paddle.ones([2, 3]), T([2, 3]), T([-(2**63)])
POINT, IMAGE, EMPTY = T(1.5), paddle.ones([1, 2, 4, 4]), paddle.ones([0])


@pytest.mark.parametrize(
    ("function", "args", "expected"),
    [
        (paddle.clip, (VECTOR, np.array(1.5)), [1.5, 2.0]),
        (VECTOR.scale, (np.array(2.0),), [2.0, 4.0]),
        (paddle.arange, (np.array(1), np.array(4)), [1, 2, 3]),
        (paddle.cumsum, (VECTOR, np.array(0)), [1.0, 3.0]),
        (paddle.flip, (VECTOR, np.array(0)), [2.0, 1.0]),
    ],
)
def test_a_zero_dimensional_array_stands_for_its_number(function, args, expected):
    assert checked(function)(*args).tolist() == expected


@pytest.mark.parametrize(
    ("function", "args", "kind", "parameter"),
    [
        (F.leaky_relu, (VECTOR, np.array([0.5, 0.25])), TypeError, "negative_slope"),
        (paddle.clip, (VECTOR, np.zeros(0)), TypeError, "min"),
        (operator.getitem, (MATRIX, (..., T([3]))), IndexError, "index"),
        (operator.getitem, (MATRIX, (None, [0, 1])), IndexError, "index"),
        (MATRIX.__getitem__, ([0, -3],), IndexError, "index"),
        (operator.setitem, (MATRIX, np.array([10**12]), 0.0), IndexError, "index"),
        (operator.setitem, (MATRIX, 0, paddle.ones([0])), ValueError, "value"),
        (paddle.index_put, (VECTOR, (T([2]),), T([1.0])), IndexError, "indices"),
        (operator.floordiv, (SMALLEST, -1), OverflowError, "y"),
        (operator.imod, (-(2**63), T([-1])), OverflowError, "y"),
        (SMALLEST.__mod__, (T([-1]),), OverflowError, "y"),
        (pow, (INTS, -1), ValueError, "y"),
        (paddle.split, (MATRIX, -1), ValueError, "num_or_sections"),
        (MATRIX.sum, (0, 1), TypeError, "dtype"),
        (MATRIX.sum, (0, [1]), TypeError, "dtype"),
        (MATRIX.sum, (0, True, False), TypeError, "dtype"),
        (MATRIX.argmax, (0, False, True), TypeError, "dtype"),
        (paddle.nansum, (MATRIX, 0, True), TypeError, "dtype"),
        (paddle.count_nonzero, (MATRIX, 0, [1]), TypeError, "keepdim"),
        (operator.pow, (VECTOR > 1, -1), ValueError, "y"),
        (operator.getitem, (POINT, (..., INTS)), IndexError, "index"),
        (operator.getitem, (VECTOR, (0, ..., [0])), IndexError, "index"),
        (operator.setitem, (MATRIX, (0, ..., [True, False], [True, False]), 0.0), IndexError, "index"),
        (operator.setitem, (MATRIX, (0, 1), 1j), TypeError, "value"),
        (operator.setitem, (INTS, [0], 10**400), OverflowError, "value"),
        (F.adaptive_avg_pool2d, (IMAGE, -1), ValueError, "output_size"),
        (F.adaptive_max_pool3d, (IMAGE[None], [-1, 2, -1]), ValueError, "output_size"),
        (F.fractional_max_pool2d, (IMAGE, -1), ValueError, "output_size"),
        (F.interpolate, (IMAGE, [-1, -1], None, "area"), ValueError, "size"),
        (F.batch_norm, (IMAGE, VECTOR, VECTOR, EMPTY), ValueError, "weight"),
        (F.batch_norm, (IMAGE, VECTOR, VECTOR, None, VECTOR[:1]), ValueError, "bias"),
        (F.embedding, (INTS, MATRIX[:0], 1), IndexError, "x"),
        (F.embedding, (T([-1]), MATRIX, -1), IndexError, "x"),
        (paddle.norm, (POINT, 2, -1), ValueError, "axis"),
        (F.normalize, (POINT,), ValueError, "axis"),
        (paddle.chunk, (MATRIX, 2**63), ValueError, "chunks"),
        (paddle.ones, ([2**62],), MemoryError, "shape"),
        (paddle.linalg.eig, (T([[float("nan")] * 2] * 2),), ValueError, "x"),
        (F.conv2d, (paddle.ones([1, 1, 2, 2]), paddle.ones([1, 1, 7, 7]), None, 2, [1, 0, 0, 1]), ValueError, "x"),
        (F.conv2d_transpose, (paddle.ones([1, 1, 2, 2]), paddle.ones([1, 1, 1, 1]), None, 1, 2), ValueError, "x"),
    ],
)
def test_a_fatal_call_raises_and_names_line_and_argument(function, args, kind, parameter):
    with pytest.raises(kind) as caught:
        checked(function)(*args)
    assert str(caught.value).startswith(f"{__file__}:{caught.tb.tb_lineno}: argument `{parameter}` of ")


@pytest.mark.parametrize(
    ("options", "parameter"),
    [({"keepdim": [1]}, "keepdim"), ({"dtype": ...}, "dtype"), ({"dtype": True, "keepdim": False}, "dtype")],
)
def test_a_keyword_of_sum_that_is_read_as_a_dtype_is_refused(options, parameter):
    with pytest.raises(TypeError, match=f"argument `{parameter}`"):
        checked(paddle.sum)(MATRIX, **options)


@pytest.mark.parametrize("row", [5, -1, 10**9])
def test_a_row_outside_an_embedding_with_padding_is_refused_also_once_compiled(row):
    layer = astjit.compile(paddle.nn.Embedding(5, 3, padding_idx=0))
    for _ in range(3):
        layer(T([0, 4]))
    assert is_compiled(layer)
    with pytest.raises(IndexError, match="out of range for 5 rows"):
        layer(T([0, row]))


def test_a_sequence_longer_than_its_input_is_refused_also_once_compiled():
    layer, x = astjit.compile(paddle.nn.GRU(4, 3)), paddle.ones([2, 5, 4])
    for _ in range(3):
        layer(x, None, T([3, 5]))
    assert is_compiled(layer)
    with pytest.raises(ValueError, match="`sequence_length`"):
        layer(x, None, T([3, 6]))


@pytest.mark.parametrize(
    ("layout", "padding"), [("NCHW", 0), ("NHWC", "valid"), ("NHWC", [[0, 0], [1, 0], [0, 1], [0, 0]])]
)
def test_an_image_smaller_than_the_window_is_refused_also_once_compiled(layout, padding):
    layer = astjit.compile(paddle.nn.Conv2D(2, 2, 5, padding=padding, data_format=layout))
    images = [paddle.ones([1, 2, side, side] if layout == "NCHW" else [1, side, side, 2]) for side in (9, 7, 5, 5, 2)]
    for image in images[:-1]:
        layer(image)
    assert is_compiled(layer)
    with pytest.raises(ValueError, match="too small for the window"):
        layer(images[-1])


@pytest.mark.parametrize("stray", [2, -3, 2**40])
def test_a_list_of_rows_is_read_up_to_its_bounds(stray):
    read, x = checked(operator.getitem), paddle.arange(6).reshape([2, 3])
    assert read(x, [1, -2]).tolist() == [[3, 4, 5], [0, 1, 2]]
    with pytest.raises(IndexError, match=f"holds {stray}"):
        read(x, [0, stray])


@pytest.mark.parametrize("index", [[0], (0, T([1])), MATRIX > 0], ids=["list", "tensor", "mask"])
def test_an_empty_value_through_an_index_array_writes_nothing(index):
    def assign(x, value):
        y = x * 2
        y[index] = value
        return y + 1

    compiled = astjit.compile(assign)
    for function in (assign, compiled, compiled, compiled):
        assert function(MATRIX, paddle.ones([0])).tolist() == [[3.0] * 3] * 2


def test_a_recurrent_layer_without_a_bias_is_refused():
    with pytest.raises(ValueError, match="lacks a bias"):
        astjit.compile(paddle.nn.GRU(4, 3, bias_hh_attr=False))(paddle.ones([2, 5, 4]))


def outcome(function, *args):
    try:
        result = function(*args)
    except Exception as error:
        return type(error), str(error)
    return (result.tolist(), result.dtype) if isinstance(result, paddle.Tensor) else result


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (paddle.clip, (VECTOR, np.array([1.5, 9.0]))),
        (F.leaky_relu, (-VECTOR, np.array(0.5))),
        (paddle.pow, (VECTOR, np.array(2.0))),
        (paddle.transpose, (MATRIX, np.array([1, 0]))),
        (paddle.ones, (np.array([2, 3]),)),
        (operator.getitem, (MATRIX, T(7))),
        (operator.getitem, (MATRIX, (T([], "int64"), T([7])))),
        (operator.getitem, ({1: 2}, 3)),
        (operator.floordiv, (T([-(2**63), 4]), T([2, -1]))),
        (operator.mod, (INTS, 0)),
        (operator.mod, ("%d", 3)),
        (operator.pow, (INTS, T([-1, -1]))),
        (operator.pow, (INTS, -1.0)),
        (pow, (2, 5, 7)),
        (paddle.pow, (VECTOR > 1, -1)),
        (MATRIX.sum, (0, True, "float64")),
        (MATRIX.sum, (0, "float64", 1)),
        (MATRIX.sum, (0, [])),
        (operator.getitem, (VECTOR, ([0], ..., [0]))),
        (operator.setitem, (MATRIX, 9, 1j)),
        (operator.setitem, (VECTOR > 1, 0, 1j)),
        (F.adaptive_avg_pool2d, (IMAGE, [-1, 2])),
        (F.batch_norm, (IMAGE, VECTOR, VECTOR, EMPTY, VECTOR)),
        (F.embedding, (INTS, MATRIX)),
        (F.embedding, (T([1]), MATRIX[:0], 1)),
        (paddle.norm, (POINT,)),
    ],
)
def test_a_call_that_eager_survives_is_unchanged(function, args):
    assert outcome(checked(function), *args) == outcome(function, *args)


INDEX_ITEMS = st.one_of(
    st.sampled_from([0, slice(None), slice(1, None)]), st.lists(st.integers(-5, 4), min_size=2, max_size=2)
)


@given(st.lists(INDEX_ITEMS, min_size=1, max_size=3), st.booleans())
def test_subscripts_are_refused_exactly_when_numpy_refuses_them(items, from_the_end):
    array, index = np.arange(24).reshape(2, 3, 4), (..., *items) if from_the_end else (*items, None)
    try:
        array[index]
    except IndexError:
        with pytest.raises(IndexError):
            checked(operator.getitem)(T(array), index)
    else:
        assert checked(operator.getitem)(T(array), index).tolist() == T(array)[index].tolist()


@pytest.mark.parametrize("function", [len, np.sum, outcome, paddle.save, paddle.nn.ReLU, [].append, None])
def test_other_callables_are_not_wrapped(function):
    assert checked(function) is function


def test_a_replay_keeps_only_the_checks_that_may_change_their_verdict():
    floats, ints = Value(TensorType("float32", (2,))), Value(TensorType("int64", (2,)))

    def is_checked(op, target, *args):
        return checked_node(Node(op, args, callee=name_of(target, op))) is not target

    assert is_checked("operator.getitem", operator.getitem, floats, ints)
    assert is_checked("operator.setitem", operator.setitem, floats, Value(TensorType("bool", (2,))), floats)
    assert is_checked("operator.floordiv", operator.floordiv, ints, ints)
    assert is_checked("paddle.pow", paddle.pow, ints, Value(ScalarType(int)))
    assert is_checked("paddle.clip", paddle.clip, floats, np.array(1.0))
    assert not is_checked("operator.getitem", operator.getitem, floats, slice(1))
    assert not is_checked("operator.pow", operator.pow, floats, 2)
    assert is_checked("F.embedding", F.embedding, ints, floats, 0)
    assert not is_checked("F.embedding", F.embedding, ints, floats, None)
    assert not is_checked("paddle.sum", paddle.sum, floats, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="the sweep forks and reads /proc")
def test_a_sample_of_the_crash_sweep():
    sweep = Path(__file__).parents[3] / "benchmarks" / "crash_sweep.py"
    sample = ["--check-only", "operator.getitem", "paddle.scale", "paddle.split", "paddle.index_fill", "F.elu"]
    finished = subprocess.run([sys.executable, sweep, *sample], capture_output=True, text=True, check=True)
    totals = {key: int(count) for count, key in (line.split(maxsplit=1) for line in finished.stdout.splitlines()[-5:])}
    assert totals["kills eager"] > 20
    assert totals["kills astjit"] == 0
