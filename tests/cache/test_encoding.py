import os
import pickle

import numpy as np
import paddle
import pytest

from astjit.cache.encoding import decode, encode
from astjit.cache.fingerprint import Fingerprint, NotPlainError
from astjit.diagnostics.diagnostic import Location
from astjit.ir.dtypes import dtype_named
from astjit.ir.graph import Blank, Block, Graph, Node, Return, ScalarType, Switch, TensorType, Value, Varying

CONSTANTS = [
    *(None, ..., True, 1, 1.0, 0.0, -0.0, 1j, "1", b"1", (1,), [1], ((1,), 2), ((1, 2),), {"a": 1}, frozenset({1})),
    *(slice(1), range(1), int, np.int64, np.int64(1), np.float32(1), np.dtype("int64"), np.dtype(">i8"), "int64"),
    *(np.ones(2), np.ones((1, 2)), np.ones(2, "int64"), dtype_named("int64"), Blank.TENSOR, Varying(3)),
    *(paddle.int64, paddle.float32, paddle.CPUPlace()),
]


def test_constants_are_told_apart_and_come_back_as_they_were():
    assert len({Fingerprint(constant).form for constant in CONSTANTS}) == len(CONSTANTS)
    fingerprint = Fingerprint(CONSTANTS)
    again = decode(encode(CONSTANTS, fingerprint.places), fingerprint.outsiders)
    assert [(type(each), repr(each)) for each in again] == [(type(each), repr(each)) for each in CONSTANTS]


def product(size=3, line=1, is_square=False):
    x, y = (Value(TensorType("float32", (Varying(size),))) for _ in range(2))
    node = Node("mul", (x, x if is_square else y), result=Value(x.type), location=Location("model.py", line))
    return Graph([x, y], Block([node], Return(0, (node.result,))))


def test_the_form_holds_which_values_are_one_but_no_example_or_line():
    first, other = Fingerprint(product()), Fingerprint(product(size=4, line=2))
    assert first.form == other.form != Fingerprint(product(is_square=True)).form
    assert first.examples != other.examples


def test_a_graph_may_be_deeper_than_the_stack():
    flag = Value(ScalarType(bool), True)
    graph = Graph([flag], block := Block())
    for _ in range(5000):
        block.end = Switch(flag, {True: (block := Block())})
    block.end = Return(0, (flag,))
    assert Fingerprint(decode(encode(graph, {}), [])).form == Fingerprint(graph).form


@pytest.mark.parametrize("thing", [print, lambda: 0, os.environ, np.array([None]), paddle.ones([1]), Fingerprint])
def test_what_is_not_plain_is_refused(thing):
    for attempt in (Fingerprint, lambda thing: encode(thing, {})):
        with pytest.raises(NotPlainError):
            attempt([thing])


@pytest.mark.parametrize(
    "name",
    [
        *("os getcwd", "builtins eval", "builtins type", "numpy load", "astjit.ir.graph dataclass"),
        *("astjit.ir.graph Node.copy", "astjit.runtime.variants Variant", "astjit.targets.cpu.llvm.jit MachineCode"),
    ],
)
def test_an_entry_can_name_only_plain_data(name):
    with pytest.raises(NotPlainError):
        decode(pickle.GLOBAL + "{}\n{}\n".format(*name.split()).encode() + pickle.STOP, [])
