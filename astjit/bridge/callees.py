"""From a node to the Python function that replays it. A graph holds only names, and the functions are kept here."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import paddle

from astjit.bridge import paddle_tensors
from astjit.bridge.paddle_api import original, own_functional, own_methods, own_paddle
from astjit.bridge.rows import Rows
from astjit.ir.graph import Node
from astjit.ops import OPS, effects
from astjit.ops.registry import Kind

Function = Callable[..., Any]


def name_of(function: Function, otherwise: str) -> str:
    """The `callee` of a node that recorded a call of this function: its own name, which no other function has."""
    own_name = getattr(function, "__qualname__", None) or getattr(function, "__name__", None)
    name = f"{getattr(function, '__module__', None) or ''}:{own_name}" if own_name else f":{otherwise}"
    while _functions.setdefault(name, function) is not function:
        name += "'"
    return name


def function_of(node: Node) -> Function:
    """What Python calls with the node's arguments."""
    return _function_named(node.op, node.callee)


@functools.cache
def _function_named(name: str, callee: str) -> Function:
    op = OPS[name]
    if op.kind is Kind.PURE and op.original and name not in _functions:
        return functools.partial(_on_copies, op.original.name, _function_named(op.original.name, callee))
    found = _functions.get(callee or name) or op.python
    found = found or (getattr(operator, op.attribute) if op.kind is Kind.OPERATOR else original(callee or name))
    if found is None or op.kind is Kind.ARRAY:
        raise ValueError(f"`{name}` cannot run from Python")
    return found


def _on_copies(name: str, function: Function, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """Make a call in place on copies of what it writes, and give those: its pure form."""
    copies = {id(x): x.clone() for x in OPS[name].writes(args, kwargs)}  # type: ignore[misc]
    args, kwargs = tuple(copies.get(id(x), x) for x in args), {key: copies.get(id(x), x) for key, x in kwargs.items()}
    result = function(*args, **kwargs)
    return (result, *copies.values()) if OPS[name].keeps_statistics else tuple(copies.values())


def read_item(x: Any) -> Any:
    """The one element of a tensor or an array."""
    return own_methods.item(x) if isinstance(x, paddle.Tensor) else x.item()


def _store(statistic: paddle.Tensor, share: paddle.Tensor, momentum: float) -> None:
    paddle_tensors.twin_of(statistic)[...] = statistic * momentum + share


def _dropped(x: paddle.Tensor, is_kept: paddle.Tensor, p: float, axes: list[int] | None) -> paddle.Tensor:
    if any(is_kept.shape[axis] != x.shape[axis] for axis in (range(x.ndim) if axes is None else axes)):
        raise ValueError("the mask was drawn for another size")
    scaled = x * own_paddle.cast(is_kept, x.dtype) / (1 - p)
    return scaled if axes is not None else own_paddle.where(is_kept, scaled, own_paddle.zeros_like(x))


def _to_numpy(x: paddle.Tensor, is_number: bool) -> Any:
    return own_methods.numpy(x)[()] if is_number else paddle_tensors.array_from_tensor(x)


_functions: dict[str, Any] = {
    "item": read_item,
    "pure.F.dropout": _dropped,
    effects.DROPOUT_MASK: lambda shape, p, axes: own_functional.dropout(own_paddle.ones(shape, "float32"), p, axes) > 0,
    effects.ITSELF: lambda x: x,
    effects.STORE: _store,
    effects.APPEND: lambda items, x: items.append(x) or items,
    effects.TOTAL: sum,
    effects.ROWS: Rows,
    effects.CHOOSE: lambda x, key, others: others.get(key, x),
    effects.FROM_NUMPY: paddle_tensors.tensor_from_numpy,
    effects.TO_NUMPY: _to_numpy,
}
