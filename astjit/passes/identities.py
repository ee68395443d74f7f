"""Identities on primitives that hold exactly, for NaN, infinities and signed zeros too."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from astjit.ir.graph import Node, ScalarType, Value
from astjit.ir.primitives import ARITHMETIC, COMPARISONS, REDUCTIONS, SCALAR_CALL, VIEWS
from astjit.ir.rewrite import is_scalar_node
from astjit.ops import OPS

# What NumPy computes just as a kernel would. Transcendental functions may differ in the last bit.
_EXACT: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "floor", "sqrt", "add")},
    **{name: ARITHMETIC[name] for name in COMPARISONS},
    "neg": np.negative,
    "not": np.invert,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "cast": np.asarray,
}


class Facts:
    """What is known of the values defined so far."""

    def __init__(self) -> None:
        self.producers: dict[Value, Node] = {}
        self.numbers: dict[Value, Any] = {}  # scalars that are constant
        self.fills: dict[Value, Any] = {}  # tensors whose elements are all one constant

    def learn(self, node: Node) -> None:
        if not isinstance(node.result, Value):
            return
        self.producers[node.result] = node
        if node.op == "scalar.constant":
            self.numbers[node.result] = node.args[0]
        elif node.op == "full" and not isinstance(node.args[0], Value):
            with np.errstate(all="ignore"):
                self.fills[node.result] = np.asarray(node.args[0]).astype(node.result.tensor.dtype)[()]

    def made_by(self, op: str, value: Value) -> Node | None:
        producer = self.producers.get(value)
        return producer if producer and producer.op == op else None


def rewrite(node: Node, facts: Facts) -> Node | Value | None:
    """Simplify a node: give another with the same result, or a value equal to that, or None if it does nothing."""
    if is_scalar_node(node):
        return _fold_scalar(node, facts)
    while True:
        simpler = _fold_fills(node, facts) or _apply_identity(node, facts) or _fold_movement(node, facts)
        if not isinstance(simpler, Node):
            return simpler or node
        node = simpler


def _fold_scalar(node: Node, facts: Facts) -> Node | Value | None:
    if node.op == "size":
        size = node.args[0].tensor.shape[node.args[1]]
        if isinstance(size, Value) and size is not node.result and size in facts.producers:
            return size
        return _scalar_constant(node, size) if isinstance(size, int) else node
    if node.operands or node.op in ("scalar.constant", SCALAR_CALL):
        return node
    if node.op == "expect":
        return None if repr(node.args[0]) == repr(node.args[1]) else node
    try:
        number = ARITHMETIC[OPS[node.op].attribute](*node.args, **node.kwargs)
    except (ArithmeticError, ValueError):
        return node
    return _scalar_constant(node, number) if node.result.type == ScalarType(type(number)) else node


def _scalar_constant(node: Node, number: Any) -> Node:
    return replace(node, op="scalar.constant", args=(number,), kwargs={})


def _full(node: Node, fill: Any) -> Node:
    return replace(node, op="full", args=(fill,), kwargs={})


def _fold_fills(node: Node, facts: Facts) -> Node | None:
    if node.op in VIEWS and (source := facts.made_by("full", node.args[0])):
        return _full(node, source.args[0])
    if node.op not in _EXACT or not all(arg in facts.fills for arg in node.args):
        return None
    try:
        with np.errstate(all="raise"):
            fill = _EXACT[node.op](*(facts.fills[arg] for arg in node.args)).astype(node.result.tensor.dtype)
    except (FloatingPointError, TypeError):  # NumPy neither negates nor subtracts bools
        return None
    return _full(node, fill.item())


def _apply_identity(node: Node, facts: Facts) -> Node | Value | None:
    if not node.args or not isinstance(node.args[0], Value):
        return None
    x, *others = node.args
    left, right = facts.fills.get(x), facts.fills.get(others[0]) if others else None
    match node.op:
        case "mul" | "div" if right == 1:
            return x
        case "mul" if left == 1:
            return others[0]
        case "add" if _is_zero(right, -1):  # adding +0.0 would turn -0.0 into +0.0
            return x
        case "add" if _is_zero(left, -1):
            return others[0]
        case "add" if right is not None and right != 0 and (inner := facts.made_by("add", x)):
            # No zero's sign shows in this sum.
            return replace(node, args=(inner.args[0], *others)) if facts.fills.get(inner.args[1]) == 0 else None
        case "sub" if _is_zero(right, 1):
            return x
        case "neg" | "not" if inner := facts.made_by(node.op, x):
            return inner.args[0]
        case "cast" if x.tensor.dtype == node.result.tensor.dtype:
            return x
        case "select" if left is not None:
            return others[0 if left else 1]
        case "select" if others[0] is others[1]:
            return others[0]
    return None


def _is_zero(fill: Any, sign: int) -> bool:
    return fill == 0 and (not isinstance(fill, np.floating) or math.copysign(1, fill) == sign)


def _fold_movement(node: Node, facts: Facts) -> Node | Value | None:
    if node.op not in VIEWS and node.op not in REDUCTIONS and node.op != "concat":
        return None
    x, attributes = node.args[0], node.kwargs
    keeps_shape = x.tensor.shape == node.result.tensor.shape
    inner = facts.made_by(node.op, x)
    match node.op:
        case "reshape" | "broadcast" | "reduce_max" | "reduce_min" | "reduce_prod" if keeps_shape:
            return x
        case "reshape" | "broadcast" if inner:
            return replace(node, args=inner.args)
        case "transpose" if list(attributes["perm"]) == sorted(attributes["perm"]):
            return x
        case "transpose" if inner:
            perm = tuple(inner.kwargs["perm"][axis] for axis in attributes["perm"])
            return replace(node, args=inner.args, kwargs={"perm": perm})
        case "slice" if keeps_shape and all(step == 1 for step in attributes["steps"]):
            return x
        case "slice" if whole := facts.made_by("concat", x):
            return _piece_of(whole, node)
        case "concat" if len(node.args) == 1:
            return x
    return None


def _piece_of(concat: Node, part: Node) -> Node | None:
    """A slice of a concatenation as a slice of one of its operands, if it lies within that."""
    axis = concat.kwargs["axis"]
    starts, length = list(part.kwargs["starts"]), part.result.tensor.shape[axis]
    if part.kwargs["steps"][axis] != 1 or not isinstance(starts[axis], int) or not isinstance(length, int):
        return None
    for piece in concat.args:
        size = piece.tensor.shape[axis]
        if not isinstance(size, int) or starts[axis] < 0:
            break
        if starts[axis] + length <= size:
            return replace(part, args=(piece,), kwargs={**part.kwargs, "starts": tuple(starts)})
        starts[axis] -= size
    return None
