"""Replays a recorded call in static mode, mending the ways in which that differs from eager."""

import operator
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from astjit.bridge import paddle_static
from astjit.bridge.callees import function_of
from astjit.bridge.paddle_static import Static
from astjit.export import portable
from astjit.export.numbers import dtype_of, size_of, static_dtype, typed
from astjit.ir.graph import Node, ScalarType, Value, subscript_items
from astjit.ir.primitives import COMPARISONS
from astjit.ir.rewrite import is_tensor
from astjit.ops import OPS
from astjit.ops.effects import ITSELF
from astjit.ops.registry import Kind

# Like the calls whose `OpDef` has `converts`, these change at most the dtype: a static value needs no copy.
_COPIES = {"paddle.clone", "paddle.positive", "operator.pos", ITSELF}
_COPIES |= {"Tensor.clone", "Tensor.detach", "Tensor.contiguous", "Tensor.numpy"}
_CONVERTERS = frozenset({"paddle.to_tensor", "paddle.as_tensor", "paddle.asarray", "paddle.assign"})


def is_cast(node: Node) -> bool:
    """Whether the call gives its tensor's values as they are, at most in another dtype."""
    if node.op in _CONVERTERS:
        return bool(node.args) and is_tensor(node.args[0])
    return node.op in _COPIES or (OPS[node.op].converts and OPS[node.op].kind is Kind.PADDLE)


def loses_precision(node: Node) -> bool:
    """Whether static mode would round one of the call's numbers, or take a run-time number for something else."""
    if OPS[node.op].kind is Kind.OPERATOR:
        return False
    if any(isinstance(value.type, ScalarType) and dtype_of(value).is_float for value in node.operands):
        return True
    is_wide = any(dtype_of(value) in ("float64", "int64") for value in node.results)
    numbers = [given for given in (*node.args, *node.kwargs.values()) if isinstance(given, int | float | np.number)]
    with np.errstate(over="ignore"):
        return is_wide and any(float(np.float32(number)) != number for number in numbers)


def replay(node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Make the node's call on static values. Raises whatever static mode does if it rejects the call."""
    namespace, name = OPS[node.op].namespace, OPS[node.op].attribute
    if is_cast(node):
        return typed(args[0] if args else kwargs["x"], dtype_of(node.result))
    if node.op == "operator.getitem":
        return subscript(*args)
    if namespace == "operator":
        return _operator(node, name, args)
    args, kwargs = _plain((args, kwargs))
    if node.op in ("Tensor.T", "Tensor.mT"):
        return getattr(args[0], name)
    if node.op in _SUBSTITUTES:
        return _SUBSTITUTES[node.op](*args, **kwargs)
    if namespace == "Tensor":
        return getattr(args[0], name)(*args[1:], **kwargs)
    if namespace == "_legacy_C_ops":
        return paddle_static.call_legacy(name, args)
    # What static mode builds for `matrix_exp` cannot be loaded, and aborts the process when it is freed.
    if OPS[node.op].kind is Kind.NUMPY or node.op == "paddle.linalg.matrix_exp":
        raise NotImplementedError("it has no static form")
    return function_of(node)(*args, **kwargs)


def _narrow(input: Static, dim: int, start: int | Static, length: int | Static) -> Static:
    size = size_of(input, dim)
    if any(isinstance(number, Static) for number in (start, length, size)):
        start, length, size = (typed(number, "int64") for number in (start, length, size))
    first = start + size * (typed(start < typed(0, "int64"), "int64") if isinstance(start, Static) else start < 0)
    return paddle.slice(input, [dim % input.ndim], [first], [first + length])


def _unfold(x: Static, axis: int, size: int, step: int, name: str | None = None) -> Static:
    axis %= x.ndim
    starts = paddle.arange(0, size_of(x, axis) - size + 1, step, "int64")
    return paddle.stack([paddle.gather(x, starts + offset, axis) for offset in range(size)], -1)


def _stft(x: Static, *args: Any, **kwargs: Any) -> Static:
    """Drop the batch axis of a single signal. Paddle does that in place, which static mode ignores."""
    spectrum = paddle.signal.stft(x, *args, **kwargs)
    return spectrum.squeeze(0) if x.ndim == 1 else spectrum


# For calls that static mode lacks or gets wrong. The parameters have Paddle's names.
_SUBSTITUTES: dict[str, Callable[..., Static]] = {
    **portable.SUBSTITUTES,
    "paddle.narrow": _narrow,
    "paddle.signal.stft": _stft,
    "paddle.unfold": _unfold,
    "paddle.view_as": lambda x, other, name=None: paddle.reshape(x, paddle.shape(other)),
}


def subscript(x: Static, index: Any) -> Static:
    """`x[index]`, also for a negative index that is known only at run time."""
    items = list(subscript_items(index))
    axis = 0
    for at, item in enumerate(items):
        if item is Ellipsis:
            axis = x.ndim - sum(map(_axes_taken, items[at + 1 :]))
            continue
        if isinstance(item, Static) and item.ndim == 0 and static_dtype(item) != "bool":
            # Static mode slices from i to i + 1, which is empty for -1.
            place = typed(item, "int64")
            items[at] = place + typed(place < typed(0, "int64"), "int64") * typed(paddle.shape(x)[axis], "int64")
        axis += _axes_taken(item)
    return x[_plain(tuple(items))]


def _axes_taken(item: Any) -> int:
    if isinstance(item, Static) and static_dtype(item) == "bool":
        return int(item.ndim)
    return 0 if item is None or isinstance(item, bool) else 1


def _operator(node: Node, name: str, args: Sequence[Any]) -> Static:
    """Apply an operator in the dtype that eager computed in, since the two modes promote differently."""
    function: Callable[..., Static] = getattr(operator, name)
    dtype = _compared_as(node) if name in COMPARISONS else dtype_of(node.result)
    if name == "pow" and type(args[1]) in (int, float) and dtype == "float32":
        return function(typed(args[0], dtype), args[1])
    rounded = [float(operand) if type(operand) is int else operand for operand in args]  # as eager does
    return function(*(typed(operand, dtype) for operand in rounded))


def _compared_as(node: Node) -> str:
    tensors = [given.tensor for given in node.args if is_tensor(given)]
    deciding = [each.dtype for each in tensors if each.shape] or [each.dtype for each in tensors]
    dtypes = list(map(dtype_of, node.args))
    if any(dtype.is_float for dtype in dtypes):
        floats = (dtype for dtype in deciding if dtype.is_float)
        return max(floats, key=lambda dtype: dtype.bytes, default="float32")
    return str(np.result_type(*dtypes).name) if len(tensors) == 2 or deciding == ["bool"] else deciding[0]


def _plain(tree: Any) -> Any:
    """Arguments without NumPy numbers, which static mode treats unlike eager."""
    if type(tree) in (list, tuple):
        return type(tree)(map(_plain, tree))
    if isinstance(tree, dict):
        return {key: _plain(item) for key, item in tree.items()}
    if isinstance(tree, slice):
        return slice(*_plain((tree.start, tree.stop, tree.step)))
    return tree.item() if isinstance(tree, np.generic) else tree


def matched(recorded: Any, result: Any, used: Container[Value]) -> dict[Value, Static]:
    """The static value for each recorded one that is used. Raises TypeError unless they agree as far as types tell."""
    if isinstance(recorded, tuple | list):
        if not isinstance(result, tuple | list) or len(result) != len(recorded):
            raise TypeError("it gives another number of results in static mode")
        return {value: term for pair in zip(recorded, result) for value, term in matched(*pair, used).items()}
    if recorded is None:
        return {}
    dtype, rank = dtype_of(recorded), len(recorded.tensor.shape) if is_tensor(recorded) else 0
    if paddle_static.is_present(result):
        if static_dtype(result) != dtype:
            paddle_static.mend_dtype(result, dtype)
        if (static_dtype(result), result.ndim) == (dtype, rank):
            return {recorded: result}
    if recorded in used:
        raise TypeError(f"static mode gives {result} in place of a {rank}-d tensor of {dtype}")
    return {}
