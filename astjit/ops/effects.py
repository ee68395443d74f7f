"""Questions about what a node does besides computing its results, and the calls that astjit itself adds."""

import operator

import numpy as np

from astjit.ir.graph import Node, ScalarType, Switch, Value
from astjit.ir.rewrite import is_tensor, requires_grad
from astjit.ops.registry import OPS, Kind, define

SET_STOP_GRADIENT = "Tensor.set_stop_gradient"
GRAD = "paddle.grad"

# Calls that astjit adds. `astjit.bridge.callees` says how Python makes them.
ITSELF = define("astjit.itself", view=True).name  # (x): the same tensor, whose type a write has just changed
STORE = define("astjit.store").name  # (x, share, momentum): `x` becomes `x * momentum + share`, unseen by autograd
DROPOUT_MASK = define("astjit.dropout_mask", random=True).name  # (shape, p, axes): whether dropout keeps each
CHOOSE = define("astjit.choose", view=True).name  # (x, key, others): `others.get(key, x)`
FROM_NUMPY = define("astjit.from_numpy").name  # (x): a tensor, from one of NumPy's values
TO_NUMPY = define("astjit.to_numpy").name  # (x, is_number): the other way
LIST = define("astjit.list", python=lambda *items: list(items)).name  # (*items)
APPEND = define("astjit.append", saves="nothing").name  # (list, x): with `x` too; the old one is not read again
MEMBER = define("astjit.member", python=operator.getitem, fallible=True).name  # (list, index)
LENGTH = define("astjit.length", python=len).name  # (list)
TOTAL = define("astjit.total", saves="nothing").name  # (list): Python's `sum` of it
ROWS = define("astjit.rows").name  # (x, axis): an object whose members are the slices of `x` along the axis
NATIVE = define("native", Kind.NATIVE, fallible=True).name  # (*inputs): a segment, which gives (index, *slots)
define("routine")  # (*buffers, routine=, sizes=): code that a target has built apart from its kernels
PUSH = define("push", fallible=True).name  # (count, x, pile=): put the elements of `x` after so many on a numbered pile
PILED = define("piled").name  # (pile=): the first elements on it
MEMBER_SIZE = define("member_size", fallible=True).name  # (list, index, axis): that size of a `MEMBER`

JOINING_LISTS = ("paddle.stack", "paddle.concat")  # the calls that may be given a list as one Value


def is_call(node: Node) -> bool:
    """Whether the node is a call of Paddle or NumPy."""
    return OPS[node.op].kind not in (Kind.PRIMITIVE, Kind.NATIVE)


def is_recorded(node: Node) -> bool:
    """Whether the node is a call that the program itself made, in whichever form."""
    return OPS[node.op].kind not in (Kind.PRIMITIVE, Kind.NATIVE, Kind.OWN)


def is_random(node: Node) -> bool:
    return OPS[node.op].random


def is_view(node: Node) -> bool:
    """Whether a result may share memory with the first tensor operand."""
    op = OPS[node.op]
    if op.view_when:
        return op.view_when(node)
    return node.operands[0].tensor.dtype == node.result.tensor.dtype if op.converts else op.view


def has_one_array(node: Node) -> bool:
    """Whether all tensor operands but the first are single numbers."""
    return not any(value.tensor.shape for value in list(filter(is_tensor, node.operands))[1:])


def picks_elements(item: object) -> bool:
    """Whether one item of a subscript is an array of indices or a mask."""
    if isinstance(item, Value):
        return is_tensor(item) and bool(item.tensor.shape or item.tensor.dtype == "bool")
    return isinstance(item, list | tuple)


def base_of(node: Node) -> Value | None:
    """The operand whose memory the node's results may share."""
    return next(filter(is_tensor, node.operands), None) if is_view(node) else None


def is_numpy(value: Value) -> bool:
    if isinstance(value.type, ScalarType):
        return issubclass(value.type.kind, np.generic)
    return value.type.device == "numpy"


def has_run_time_sizes(node: Node) -> bool:
    """Whether the shapes in this call may differ from the recorded ones."""
    if any(isinstance(value.type, ScalarType) or not value.type.is_static for value in node.operands):
        return True
    return OPS[node.op].sized_by_values or any(is_tensor(v) and not v.tensor.is_static for v in node.results)


def may_fail(node: Node) -> bool:
    """Whether eager could raise here, or the graph must exit, although the recording got through."""
    op = OPS[node.op]
    if op.fallible or any(map(is_numpy, (*node.operands, *node.results))):
        return True
    if is_recorded(node):
        is_tracked = any(map(requires_grad, node.writes)) and node.op != SET_STOP_GRADIENT
        return is_tracked or has_run_time_sizes(node)
    return bool(op.fails_when and op.fails_when(node))


def is_exhaustive(switch: Switch) -> bool:
    """Whether every value of the subject has an arm."""
    return switch.subject.type == ScalarType(bool) and len(switch.arms) == 2
