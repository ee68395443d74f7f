"""Exports a call as the primitives that it decomposes into, where static mode cannot replay it exactly."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import paddle

from astjit.bridge.paddle_static import Static
from astjit.export.numbers import typed
from astjit.ir.graph import Block, Graph, Node, Return, ScalarType, Value, Varying, map_values
from astjit.ir.primitives import CONTRACTIONS, LOOKUPS
from astjit.ir.rewrite import is_tensor
from astjit.ops import OPS, effects
from astjit.ops.builder import Refusal
from astjit.passes.lower import lower
from astjit.passes.numpy_calls import array_form, tensor_type
from astjit.targets.replay.evaluation import evaluate

Shape = Sequence[int | Static]
_NOT_PORTABLE = CONTRACTIONS - {"matmul", "conv"} | LOOKUPS


def decompose(node: Node, term_of: Callable[[Value], Any]) -> tuple[Graph, list[Any]]:
    """A straight graph of primitives that returns the node's results, and the terms for its inputs. Raises Refusal."""
    inputs: dict[Value, Value] = {}
    is_numpy = any(map(effects.is_numpy, node.results))

    def operand(value: Value) -> Any:
        term = term_of(value)
        if not isinstance(term, Static):
            return term
        kind = tensor_type(value) if is_numpy or is_tensor(value) else value.type
        if isinstance(kind, ScalarType):
            return inputs.setdefault(value, value)
        sizes = zip(term.shape, kind.example_shape)
        shape = tuple(known if known >= 0 else Varying(example) for known, example in sizes)
        return inputs.setdefault(value, Value(replace(kind, shape=shape)))

    args, kwargs = map_values(operand, (node.args, node.kwargs))
    result = map_values(lambda value: Value(tensor_type(value)), node.result)
    form = array_form(node) if is_numpy else OPS[node.op]
    if form is None:
        raise Refusal("it has no decomposition")
    call = replace(node, op=form.name, args=args, kwargs=kwargs, result=result)
    body = Block([call], Return(0, tuple(call.results)))
    try:
        graph, refusals = lower(Graph(list(inputs.values()), body), lambda node: node.op not in _NOT_PORTABLE)
    except Exception as error:
        raise Refusal(f"internal fault while lowering `{node.op}`: {error!r}", error) from None
    if refusals:
        raise refusals[call]
    return graph, list(map(term_of, inputs))


def emit(op: str, dtype: str, shape: Shape, args: Sequence[Any], attributes: dict[str, Any]) -> Static:
    """Add one primitive to the program. Unlike `evaluate`, it takes sizes that are known only at run time."""
    if op == "full":
        return _expanded(typed(args[0], dtype), shape)
    if op == "iota":
        return typed(evaluate(op, "int64", list(shape), **attributes), dtype)
    if op == "broadcast":
        return _expanded(args[0], shape)
    if op == "slice":
        return _slice(args[0], shape, **attributes)
    return evaluate(op, dtype, list(shape), *args, **attributes)


def _expanded(x: Static, shape: Shape) -> Static:
    return paddle.expand(x, list(shape)) if shape else x


def _slice(x: Static, shape: Shape, starts: Shape, steps: Shape) -> Static:
    for axis, (start, step, size) in enumerate(zip(starts, steps, shape)):
        if isinstance(step, Static) or step != 1:
            places = paddle.arange(size, dtype="int64") * typed(step, "int64") + typed(start, "int64")
            x = paddle.gather(x, places, axis)
        elif isinstance(size, Static) or size != x.shape[axis]:
            is_known = isinstance(start, int) and isinstance(size, int)
            x = paddle.slice(x, [axis], [start], [start + size if is_known else typed(start, "int64") + size])
    return x
