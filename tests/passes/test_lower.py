"""What lowering does to a graph as a whole: sizes, assumptions, control flow, and the nodes that stay."""

import lowering_cases as cases
import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from primitive_reference import evaluate

from astjit.bridge.callees import function_of
from astjit.ir.graph import Block, Graph, Jump, Loop, Node, Return, ScalarType, Switch, TensorType, Value, Varying
from astjit.passes.lower import lower
from astjit.passes.purify import in_pure_form


def ops(graph):
    return [node.op for node in graph.nodes()]


def sizes_in(graph):
    values = [*graph.inputs, *(value for node in graph.nodes() for value in node.results)]
    return [size for value in values if isinstance(value.type, TensorType) for size in value.type.shape]


def ones(*shape):
    return np.ones(shape, "float32")


def vector(size):
    return Value(TensorType("float32", (size,)))


def test_equal_sizes_become_one_value():
    graph = cases.lowered(cases.record("(x + y).reshape([-1, 2]).reshape([-1, x.shape[1]]) * y", varying=True))
    x, (result,) = graph.inputs[0], graph.body.end.values
    assert result.tensor.shape[1] is x.tensor.shape[1]
    assert not any(isinstance(size, Varying) for size in sizes_in(graph))


def test_sizes_that_must_be_equal_are_checked():
    graph = cases.lowered(cases.record("x + y", varying=True))
    assert evaluate(graph, ones(7, 3), ones(7, 3))[1].shape == (7, 3)
    assert evaluate(graph, ones(7, 3), ones(6, 3)) is None
    assert evaluate(graph, ones(7, 3), ones(1, 3)) is None


def test_only_inputs_are_given_new_names_for_their_sizes():
    graph = cases.lowered(cases.record("x.exp() + y.exp()", varying=True))
    assert ops(graph)[ops(graph).index("exp") :].count("reshape") == 2
    assert ops(graph)[-2:] == ["exp", "add"]
    assert evaluate(graph, ones(7, 3), ones(6, 3)) is None


def test_a_size_of_one_broadcasts_only_while_it_is_one():
    x, y, z = vector(Varying(1)), vector(Varying(4)), vector(Varying(4))
    graph = cases.lowered(Graph([x, y], Block([Node("operator.add", (x, y), result=z)], Return(0, (z,)))))
    assert evaluate(graph, ones(1), ones(9))[1].tolist() == [2] * 9
    assert evaluate(graph, ones(2), ones(9)) is None


def test_an_axis_is_pinned():
    graph = cases.lowered(cases.record("cube.sum(k)", varying=True))
    assert evaluate(graph, ones(2, 3, 5), 2)[1].shape == (2, 3)
    assert evaluate(graph, ones(2, 3, 5), 1) is None


@pytest.mark.parametrize(
    "call",
    ["x * y", "x.sum(0)", "x.mean(0)", "x.max(0)", "x.T @ y", "x.reshape([x.shape[0], -1])", "x[:3]", "x.flip(0)"],
)
def test_a_size_that_turns_out_to_be_zero_gives_eagers_result_or_exits(call):
    graph = cases.lowered(cases.record(call, varying=True))
    inputs = {name: ones(0, 6) for name in cases.names_in(call)}
    outcome = evaluate(graph, *inputs.values())
    if outcome is not None:
        cases.assert_same(outcome[1], cases.eager(call, cases.as_tensors(inputs))[0], 0)


@pytest.mark.parametrize("call", ["x[index]", "x[index, index]", "x.gather(index)", "F.one_hot(index, 6)"])
@pytest.mark.parametrize("distant", [6, -7, 2**62])
def test_an_index_out_of_range_exits(call, distant):
    graph = cases.lowered(cases.record(call))
    inputs = {"index": np.array([0, 1, distant, 0]), "x": ones(4, 6)}
    assert evaluate(graph, *map(inputs.get, cases.names_in(call))) is None


@pytest.mark.parametrize(
    "call",
    ["x.astype('float16')", "x.msort()", "x.norm(3)", "F.dropout(x, 0.5)", "x[mask, None]", "x[:0]", "x.round(2)"],
)
def test_what_is_not_covered_stays_and_leaves_nothing_behind(call):
    graph = cases.record(call)
    assert ops(cases.lowered(graph)) == ops(graph)


def test_a_node_stays_unless_all_its_primitives_are_supported():
    graph = cases.record("F.softmax(x) + 1")
    assert cases.calls_left(cases.lowered(graph, supported=lambda node: node.op != "exp")) == ["F.softmax"]
    (refusal,) = lower(graph, supported=lambda node: node.op != "exp").refusals.values()
    assert (refusal.reason, refusal.fault) == ("native code lacks this form of `exp`", None)


def test_a_node_stays_if_the_recorded_type_is_another():
    x = vector(4)
    for declared in (TensorType("float32", (5,)), TensorType("float64", (4,)), TensorType("float32", (4,), True)):
        y = Value(declared)
        graph = Graph([x], Block([Node("operator.add", (x, x), result=y)], Return(0, (y,))))
        assert ops(cases.lowered(graph)) == ["operator.add"]


def test_sizes_are_read_after_a_call_that_stays():
    graph = cases.lowered(cases.record("x.msort() + 1", varying=True))
    call = next(node for node in graph.nodes() if node.op == "paddle.msort")
    reads = graph.body.nodes[graph.body.nodes.index(call) + 1 :][:2]
    assert tuple(node.result for node in reads) == call.result.tensor.shape


def test_primitives_carry_the_calls_facts_and_the_gradient_flag():
    graph = cases.record("F.softmax(x) * y.detach()", trained=["x", "y"])
    for node in graph.nodes():
        node.location = node.op
    result = cases.lowered(graph)
    assert all(node.grad_enabled for node in result.nodes())
    flags = {(node.location, node.op): node.result.tensor.requires_grad for node in result.nodes()}
    assert flags["F.softmax", "exp"] and flags["operator.mul", "mul"]
    assert not flags["F.softmax", "reduce_max"] and not flags["Tensor.detach", "reshape"]


def scalar(op, *args, example):
    return Node(f"scalar.{op}", args, result=Value(ScalarType(type(example)), example))


def test_a_switch_on_static_sizes_is_decided():
    x = vector(4)
    size = Node("size", (x, 0), result=Value(ScalarType(int), 4))
    test = scalar("gt", size.result, 2, example=True)
    arms = {False: Block([], Return(0, ())), True: Block([], Return(1, (size.result,)))}
    graph = cases.lowered(Graph([x], Block([size, test], Switch(test.result, arms))))
    assert ops(graph) == ["scalar.constant"]
    assert evaluate(graph, ones(4)) == (1, 4)


def test_what_one_arm_assumes_does_not_reach_another():
    x, y, flag = vector(Varying(3)), vector(Varying(3)), Value(ScalarType(bool), True)
    total, joined = vector(Varying(3)), vector(Varying(6))
    arms = {
        True: Block([Node("operator.add", (x, y), result=total)], Return(0, (total,))),
        False: Block([Node("paddle.concat", ([x, y],), result=joined)], Return(1, (joined,))),
    }
    graph = cases.lowered(Graph([x, y, flag], Block([], Switch(flag, arms))))
    assert evaluate(graph, ones(2), ones(5), True) is None
    assert evaluate(graph, ones(2), ones(5), False)[1].shape == (7,)


def test_a_loop_parameter_may_grow():
    x, grown, longer = vector(2), vector(Varying(2)), vector(Varying(4))
    size = Node("size", (grown, 0), result=Value(ScalarType(int), 2))
    test = scalar("lt", size.result, 9, example=True)
    loop = Loop((grown,), (x,), Block([size, test]))
    again = Block([Node("paddle.concat", ([grown, x],), result=longer)], Jump(loop, (longer,)))
    loop.body.end = Switch(test.result, {True: again, False: Block([], Return(0, (grown,)))})
    assert evaluate(cases.lowered(Graph([x], Block([], loop))), ones(2))[1].shape == (10,)


def test_a_pure_form_replays_without_writing():
    x = vector(2)
    pure = in_pure_form(Node("operator.setitem", (x, 0, 5.0), writes=(x,)))
    real = paddle.zeros([2])
    assert [tensor.tolist() for tensor in function_of(pure)(real, 0, 5.0)] == [[5, 0]]
    assert real.tolist() == [0, 0]


_BOUNDS = st.none() | st.integers(-8, 8)


@settings(max_examples=4 * settings().max_examples)
@given(_BOUNDS, _BOUNDS, st.sampled_from([1, 2, 3, -1, -2]), st.integers(1, 12))
def test_a_slice_of_a_run_time_length_is_eagers_or_exits(start, stop, step, length):
    call = f"row[{start}:{stop}:{step}]"
    graph = cases.lowered(cases.record(call, varying=True))
    inputs = {"row": np.arange(length, dtype="float32")}
    outcome = None if cases.calls_left(graph) else evaluate(graph, inputs["row"])
    if outcome is not None:
        cases.assert_same(outcome[1], cases.eager(call, cases.as_tensors(inputs))[0], 0)
