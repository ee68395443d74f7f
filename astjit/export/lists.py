"""A list as one tensor, to which each item is concatenated. Every runtime can carry that through a `while`."""

from collections.abc import Sequence
from typing import Any

import paddle

from astjit.bridge.paddle_static import Static
from astjit.export import static_calls
from astjit.export.numbers import dtype_of, typed
from astjit.ir.graph import Node
from astjit.ops import effects
from astjit.passes.lists import Family, axis_of


def emit(node: Node, family: Family, args: Sequence[Any]) -> Static:
    """Add a node that makes or reads a list."""
    if node.op in (effects.LIST, effects.APPEND):
        earlier = list(args[: node.op == effects.APPEND])
        parts = earlier + [item.unsqueeze(0) if family.axis is None else item for item in args[len(earlier) :]]
        return paddle.concat(parts, family.axis or 0) if len(parts) > 1 else parts[0]
    whole = args[0]
    if node.op == effects.MEMBER:
        return static_calls.subscript(whole, args[1])
    if node.op == effects.TOTAL:
        return typed(paddle.sum(whole, 0), dtype_of(node.result))
    return paddle.moveaxis(whole, 0, axis_of(node)) if node.op == "paddle.stack" and axis_of(node) else whole
