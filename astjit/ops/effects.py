"""What a node does besides computing its results."""

from __future__ import annotations

from typing import Any

import numpy as np

from astjit.bridge.paddle_internals import IS_OLD
from astjit.ir.graph import Node, ScalarType, Switch, Value, subscript_items
from astjit.ir.rewrite import is_primitive, is_tensor
from astjit.ops import TABLE, Op
from astjit.ops.definitions.mutation import PURE
from astjit.ops.definitions.numpy_math import ARRAY

SET_STOP_GRADIENT = "Tensor.set_stop_gradient"
GRAD = "paddle.grad"
ITSELF = "Tensor.itself"  # (x): the same tensor, whose type a write has just changed

# Calls that the passes make up.
STORE = "astjit.store"  # (x, share, momentum): `x` becomes `x * momentum + share`, unseen by autograd
DROPOUT_MASK = "astjit.dropout_mask"  # (shape, dtype, p, axes): what dropout makes of ones
CHOOSE = "astjit.choose"  # (x, key, others): `others.get(key, x)`
FROM_NUMPY, TO_NUMPY = "astjit.from_numpy", "astjit.to_numpy"  # (x): copies between tensors and NumPy's values
_OWN_ROWS = {
    FROM_NUMPY: Op(FROM_NUMPY),
    TO_NUMPY: Op(TO_NUMPY),
    STORE: Op(STORE),
    DROPOUT_MASK: Op(DROPOUT_MASK, random=True),
    CHOOSE: Op(CHOOSE, view=True),
    ITSELF: Op(ITSELF, view=True),
}

# Their result, or whether they raise, depends on how their operand lies in memory.
READ_STRIDES = frozenset(f"paddle.{name}" for name in "view view_as as_strided as_complex view_as_complex".split())

_CASTS = frozenset({"paddle.cast", "Tensor.astype", "Tensor.to", "Tensor.type_as"}) | {
    f"Tensor.{name}" for name in ("bool", "int", "long", "float", "double")
}
_UNKNOWN = Op("unknown", view=True, fallible=True)
_CHECKED_PRIMITIVES = frozenset({"expect", "gather", "scatter_add"})
_TOTAL_SCALARS = frozenset({"size", "scalar.constant", "scalar.bool"}) | {
    f"scalar.{name}" for name in ("eq", "ne", "lt", "le", "gt", "ge", "min", "max")
}
_TOTAL_ON_ONE_KIND = frozenset({"scalar.add", "scalar.sub", "scalar.mul", "scalar.neg", "scalar.abs"})


def row_of(node: Node) -> Op:
    """The row of a node that is no primitive."""
    if node.op == GRAD:
        return Op(GRAD, fallible=True)
    if node.op.startswith(ARRAY):
        return Op(node.op, fallible=True)
    if node.op.startswith(PURE):
        return Op(node.op, fallible=TABLE[node.op.removeprefix(PURE)].fallible)
    return TABLE.get(node.op) or _OWN_ROWS.get(node.op, _UNKNOWN)


def is_call(node: Node) -> bool:
    """Whether the node is a call of Paddle or NumPy."""
    return not (is_primitive(node) or node.op.startswith(("scalar.", "native")))


def is_recorded(node: Node) -> bool:
    """Whether the node is a call that the program itself made."""
    return is_call(node) and node.op not in _OWN_ROWS


def is_random(node: Node) -> bool:
    return is_call(node) and row_of(node).random


def is_view(node: Node) -> bool:
    if not is_call(node) or not row_of(node).view:
        return False
    tensors = [value.tensor for value in node.operands if is_tensor(value)]
    if node.op in ("ndarray.astype", "numpy.array"):
        return node.kwargs.get("copy", True) is not True or len(node.args) > 2
    if node.op in _CASTS:
        return tensors[0].dtype == node.result.tensor.dtype
    if node.op == "operator.getitem" and tensors[0].device == "numpy" and _has_list(node.args[1]):
        return False
    if node.op in ("operator.getitem", "paddle.einsum"):  # an index array, or a second factor, makes a new tensor
        return not any(tensor.shape for tensor in tensors[1:])
    return True


def _has_list(index: object) -> bool:
    return any(isinstance(part, list) for part in subscript_items(index))


def reads_strides(node: Node) -> bool:
    """Whether a call's result depends on how its first operand lies in memory."""
    return node.op in READ_STRIDES or misreads_strides(node)


def misreads_strides(node: Node) -> bool:
    """Whether it is a subscript with an index array, for which Paddle picks other elements of a strided tensor.

    Paddle 3.3 gets an array on the first axis right.
    """
    if node.op != "operator.getitem" or is_numpy(node.args[0]):
        return False
    items = subscript_items(node.args[1])
    return any(map(_is_array, items)) and (IS_OLD or not _is_array(items[0]))


def _is_array(item: Any) -> bool:
    return bool(is_tensor(item) and item.tensor.shape) if isinstance(item, Value) else isinstance(item, list | tuple)


def base_of(node: Node) -> Value | None:
    """The operand whose memory the node's results may share."""
    return next(filter(is_tensor, node.operands), None) if is_view(node) else None


def written_subscript(node: Node) -> tuple[Any, ...] | None:
    """What a call in place writes of its first operand, if it is known to leave the rest alone."""
    match node.op.rpartition(".")[2], node.args:
        case "setitem", (_, subscript, _):
            return subscript_items(subscript)
        case "scatter_", (_, Value() as rows, *_) if is_tensor(rows):  # a number there is an axis
            return (rows,)
        case "index_put_", (_, [*indices], *_):
            return tuple(indices)
        case "index_add_", (_, Value() as indices, int(axis), *_) if is_tensor(indices) and axis >= 0:
            return (*[slice(None)] * axis, indices)
    return None


def is_numpy(value: Value) -> bool:
    if isinstance(value.type, ScalarType):
        return issubclass(value.type.kind, np.generic)
    return value.type.device == "numpy"


def has_run_time_sizes(node: Node) -> bool:
    """Whether the shapes in this call may differ from the recorded ones."""
    if any(isinstance(value.type, ScalarType) or not value.type.is_static for value in node.operands):
        return True
    return row_of(node).sized_by_values or any(is_tensor(v) and not v.tensor.is_static for v in node.results)


def may_fail(node: Node) -> bool:
    """Whether eager could raise here, or the graph must exit, although the recording got through."""
    operands = node.operands
    if any(map(is_numpy, (*operands, *node.results))):
        return True
    if node.op in _OWN_ROWS:
        return False
    if is_call(node):
        tracked = any(value.tensor.requires_grad for value in node.writes)
        return row_of(node).fallible or has_run_time_sizes(node) or (tracked and node.op != SET_STOP_GRADIENT)
    if node.op.startswith("native"):
        return True
    if node.op in ("floordiv", "mod"):
        return not node.result.tensor.dtype.startswith("float")
    if node.op == "item":
        return not operands[0].tensor.is_static
    if node.op in _TOTAL_ON_ONE_KIND:
        return len({arg.type.kind if isinstance(arg, Value) else type(arg) for arg in node.args}) > 1  # type: ignore[union-attr]
    return node.op in _CHECKED_PRIMITIVES or (node.op.startswith("scalar.") and node.op not in _TOTAL_SCALARS)


def is_exhaustive(switch: Switch) -> bool:
    return switch.subject.type == ScalarType(bool) and len(switch.arms) == 2
