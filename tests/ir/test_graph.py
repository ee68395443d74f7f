import pickle
from dataclasses import replace

import numpy as np
import paddle
import pytest
from sketches import Sketch

from astjit.ir.dtypes import Layout, dtype_named
from astjit.ir.graph import Block, Graph, Node, Return, TensorType, Value
from astjit.ir.text import canonical_text
from astjit.ir.verify import InvalidGraph, verified


@pytest.mark.parametrize(
    ("name", "kind", "size"),
    [
        ("float32", "float", 4),
        ("bfloat16", "float", 2),
        ("float8_e4m3fn", "float", 1),
        ("uint8", "uint", 1),
        ("int64", "int", 8),
        ("complex128", "complex", 16),
        ("bool", "bool", 1),
    ],
)
def test_a_dtype_knows_its_kind_and_width(name, kind, size):
    dtype = TensorType(name, ()).dtype
    assert (dtype.kind, dtype.bytes) == (kind, size)
    assert pickle.loads(pickle.dumps(dtype)) is dtype and paddle.zeros([1]).astype(dtype).dtype == getattr(paddle, name)


@pytest.mark.parametrize("name", [">f4", "str32", "object", "datetime64[s]"])
def test_other_dtypes_of_arrays_are_no_numbers(name):
    assert dtype_named(name).kind == "other"


def scaled(factor=2, shape=(3,), op="operator.mul", name="x"):
    sketch = Sketch(paddle.ones(shape))
    sketch.inputs[0].name = sketch.graph.name = name
    return sketch.finish(sketch(op, sketch.inputs[0], factor))


def constant(array):
    result = Value(TensorType("float64", array.shape))
    return Graph([], Block([Node("constant", (array,), result=result)], Return(0, (result,))))


def test_the_canonical_text_tells_apart_all_that_computes_something_else_and_nothing_more():
    graphs = [scaled(), scaled(2.0), scaled(0.0), scaled(-0.0), scaled(shape=(4,)), scaled(op="operator.add")]
    graphs += [constant(np.zeros(2000)), constant(np.eye(1, 2000, 1000)[0]), *(scaled() for _ in range(3))]
    graphs[-1].body.nodes[0].grad_enabled ^= True
    graphs[-2].inputs[0].is_weight = True
    graphs[-3].inputs[0].type = replace(graphs[-3].inputs[0].type, layout=Layout("panels", (8,)))
    assert len(set(map(canonical_text, graphs))) == len(graphs)
    assert canonical_text(scaled(name="other")) == canonical_text(scaled())


def test_a_pass_that_breaks_a_graph_is_named():
    @verified
    def drop_nodes(graph):
        graph.body.nodes.clear()

    with pytest.raises(InvalidGraph, match="after drop_nodes"):
        drop_nodes(scaled())
