"""Replays a recorded call in static mode, mending the ways in which that differs from eager."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from astjit.export.numbers import dtype_of, static_dtype, typed
from astjit.graph import paddle_static
from astjit.graph.ir import Node, ScalarType, Value, values_in
from astjit.graph.paddle_static import Static
from astjit.ops.primitives import COMPARISONS

# At most these change the dtype. Static values cannot be written to, so copies need no making.
CASTS = frozenset({"paddle.cast", "paddle.clone", "paddle.positive", "operator.pos"}) | {
    f"Tensor.{name}"
    for name in ("itself", "clone", "detach", "contiguous", "cpu", "astype", "to", "type_as", "bool", "byte", "char")
    + ("short", "int", "long", "half", "float", "double", "int8", "int16", "int32", "int64", "float32", "float64")
}

_CONVERTERS = frozenset({"paddle.to_tensor", "paddle.as_tensor", "paddle.asarray", "paddle.assign"})
_NMS_DEFAULTS = {"nms_threshold": 0.3, "normalized": True, "nms_eta": 1.0, "background_label": 0}


def is_cast(node: Node) -> bool:
    return node.op in CASTS or (node.op in _CONVERTERS and bool(node.args) and _is_tensor(node.args[0]))


def loses_precision(node: Node) -> bool:
    """Whether static mode would round one of the call's numbers, or take a run-time number for something else."""
    if node.op.startswith("operator."):
        return False
    if any(isinstance(value.type, ScalarType) and "float" in dtype_of(value) for value in node.operands):
        return True
    is_wide = any(dtype_of(value) in ("float64", "int64") for value in node.results)
    numbers = [given for given in (*node.args, *node.kwargs.values()) if isinstance(given, int | float | np.number)]
    with np.errstate(over="ignore"):
        return is_wide and any(float(np.float32(number)) != number for number in numbers)


def replay(node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    namespace, _, name = node.op.partition(".")
    if is_cast(node):
        return typed(args[0] if args else kwargs["x"], dtype_of(node.result))
    if node.op == "operator.getitem":
        return subscript(*args)
    if namespace == "operator":
        return _operator(node, name, args)
    args, kwargs = _plain((args, kwargs))
    if node.op in ("Tensor.T", "Tensor.mT"):
        return getattr(args[0], name)
    if namespace == "Tensor":
        return getattr(args[0], name)(*args[1:], **kwargs)
    if node.op == "_legacy_C_ops.multiclass_nms3":
        return _multiclass_nms(*args)
    if namespace in ("_legacy_C_ops", "numpy", "ndarray"):
        raise NotImplementedError("it has no static form")
    return node.target(*args, **kwargs)


def subscript(x: Static, index: Any) -> Static:
    items = list(index) if isinstance(index, tuple) else [index]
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
    """Operands take the dtype that eager computed in, since the two modes promote differently."""
    function: Callable[..., Static] = getattr(operator, name)
    dtype = _compared_as(node) if name in COMPARISONS else dtype_of(node.result)
    if name == "pow" and type(args[1]) in (int, float) and dtype == "float32":
        return function(typed(args[0], dtype), args[1])
    return function(*(typed(operand, dtype) for operand in args))


def _compared_as(node: Node) -> str:
    tensors = [given.tensor for given in node.args if _is_tensor(given)]
    deciding = [each.dtype for each in tensors if each.shape] or [each.dtype for each in tensors]
    dtypes = [dtype_of(given) if isinstance(given, Value) else np.asarray(given).dtype.name for given in node.args]
    if any("float" in dtype for dtype in dtypes):
        return max((dtype for dtype in deciding if "float" in dtype), default="float32")
    return str(np.result_type(*dtypes).name) if len(tensors) == 2 or deciding == ["bool"] else deciding[0]


def _multiclass_nms(boxes: Static, scores: Static, counts: Static | None, *pairs: Any) -> Any:
    given = _NMS_DEFAULTS | dict(zip(pairs[::2], pairs[1::2]))
    attributes = [given[name] for name in ("score_threshold", "nms_top_k", "keep_top_k", *_NMS_DEFAULTS)]
    return paddle_static.multiclass_nms(boxes, scores, counts, *attributes)


def _is_tensor(given: Any) -> bool:
    return isinstance(given, Value) and not isinstance(given.type, ScalarType)


def _plain(tree: Any) -> Any:
    """Arguments without NumPy numbers, which static mode treats unlike eager."""
    if type(tree) in (list, tuple):
        return type(tree)(map(_plain, tree))
    if isinstance(tree, dict):
        return {key: _plain(item) for key, item in tree.items()}
    if isinstance(tree, slice):
        return slice(*_plain((tree.start, tree.stop, tree.step)))
    return tree.item() if isinstance(tree, np.generic) else tree


def matched(recorded: Any, result: Any) -> dict[Value, Static]:
    """The static value for each recorded one. Raises TypeError unless they agree as far as types tell."""
    if isinstance(recorded, tuple | list):
        if not isinstance(result, tuple | list) or len(result) != len(recorded):
            raise TypeError("it gives another number of results in static mode")
        return {value: term for pair in zip(recorded, result) for value, term in matched(*pair).items()}
    for value in values_in(recorded):
        shape = value.tensor.shape if _is_tensor(value) else ()
        if not isinstance(result, Static) or static_dtype(result) != dtype_of(value) or result.ndim != len(shape):
            raise TypeError("its result has another type in static mode")
        return {value: result}
    return {}
