"""Primitives as Paddle calls. Unlike a native backward, one that runs this way can itself be differentiated."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from paddle import Tensor

from astjit.bridge.paddle_api import own_functional as F
from astjit.bridge.paddle_api import own_paddle as paddle
from astjit.ir.graph import Graph, Node, TensorType
from astjit.ir.primitives import COMPARISONS, OPERATORS
from astjit.ir.rewrite import copy_graph, is_scalar_node
from astjit.targets.replay.lookups import LOOKUPS
from astjit.targets.replay.writer import compile_python

Shape = Sequence[int]


def compile_for_paddle(graph: Graph) -> Callable[..., Any]:
    """A lowered graph as a Python function."""
    graph = copy_graph(graph)
    functions: dict[Node, Callable[..., Any]] = {}
    for node in graph.nodes():
        if node.op == "scan":
            functions[node], node.kwargs = partial(_scan, compile_for_paddle(node.kwargs["step"])), {}
        elif not is_scalar_node(node):
            functions[node] = partial(_run, node.op, node.result.tensor)
            node.args = (list(node.result.tensor.shape), *node.args)
    return compile_python(graph, True, given=functions)[0]


def _scan(step: Callable[..., Any], initial: Tensor, count: int, *captured: Any) -> Tensor:
    states = [initial]
    for index in range(count):
        states.append(step(index, states[-1], *captured)[1])
    return paddle.stack(states)


def _run(op: str, declared: TensorType, shape: Shape, *operands: Any, **attributes: Any) -> Tensor:
    result = evaluate(op, declared.dtype, shape, *operands, **attributes)
    return result if declared.requires_grad else result.detach()


def evaluate(op: str, dtype: str, shape: Shape, *operands: Any, **attributes: Any) -> Tensor:
    """Compute one primitive, whose result has this dtype and shape."""
    if op in _BY_OPERANDS:
        return _BY_OPERANDS[op](*operands, **attributes)
    return _BY_RESULT[op](shape, dtype, *operands, **attributes)


def _reduction(on_numbers: Callable[..., Tensor], on_bool: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, axes: (on_bool if x.dtype == paddle.bool else on_numbers)(x, axis=list(axes), keepdim=True)


def _iota(shape: Shape, dtype: str, axis: int) -> Tensor:
    along = [size if other == axis else 1 for other, size in enumerate(shape)]
    return paddle.arange(shape[axis], dtype=dtype).reshape(along).expand(shape)


def _slice(shape: Shape, dtype: str, x: Tensor, starts: Shape, steps: Shape) -> Tensor:
    for axis, (start, step, size) in enumerate(zip(starts, steps, shape)):
        if step != 1:
            x = paddle.index_select(x, paddle.arange(size, dtype="int64") * step + start, axis)
        elif size != x.shape[axis]:
            x = paddle.slice(x, [axis], [start], [start + size])
    return x


def _update(
    shape: Shape, dtype: str, x: Tensor, value: Tensor, *distances: Tensor, offset: Any, strides: Any
) -> Tensor:
    ones = paddle.ones_like(value, "int64")
    positions = sum(((ones.cumsum(axis) - ones) * stride for axis, stride in enumerate(strides)), ones * offset)
    flat = (x.flatten(), sum(distances, positions).flatten(), value.flatten())
    numbers = (each.astype("int32") if each.dtype == paddle.bool else each for each in flat)
    return paddle.scatter(*numbers).astype(dtype).reshape(shape)


def _conv(x: Tensor, weight: Tensor, padding: Shape, strides: Shape, dilations: Shape, groups: int) -> Tensor:
    top, left, bottom, right = padding
    return F.conv2d(x, weight, None, list(strides), [top, bottom, left, right], list(dilations), groups)


def _patches(
    x: Tensor, window: Shape, strides: Shape, padding: Shape, dilations: Shape = (1, 1), fill: float = 0
) -> Tensor:
    """An image's windows, on the axes [image, channel and place in the window, place in the result]."""
    top, left, bottom, right = padding
    padded = F.pad(x, [left, right, top, bottom], value=fill) if any(padding) else x
    return F.unfold(padded, list(window), list(strides), 0, list(dilations))


def _unpatched(
    patches: Tensor, shape: Shape, window: Shape, strides: Shape, padding: Shape, dilations: Shape = (1, 1)
) -> Tensor:
    top, left, bottom, right = padding
    plane = [top + shape[2] + bottom, left + shape[3] + right]
    padded = F.fold(patches, plane, list(window), list(strides), 0, list(dilations))
    return paddle.slice(padded, [2, 3], [top, left], [top + shape[2], left + shape[3]])


def _conv_input_grad(shape: Shape, dtype: str, dy: Tensor, weight: Tensor, groups: int, **window: Any) -> Tensor:
    filters = weight.reshape([1, groups, weight.shape[0] // groups, -1]).tile([shape[0], 1, 1, 1])
    patches = paddle.matmul(filters, dy.reshape([*filters.shape[:3], -1]), transpose_x=True)
    return _unpatched(patches.flatten(1, 2), shape, weight.shape[2:], **window)


def _conv_weight_grad(shape: Shape, dtype: str, x: Tensor, dy: Tensor, groups: int, **window: Any) -> Tensor:
    dy = dy.reshape([x.shape[0], groups, shape[0] // groups, -1])
    patches = _patches(x, shape[2:], **window).reshape([x.shape[0], groups, -1, dy.shape[-1]])
    return paddle.matmul(dy, patches, transpose_y=True).sum(0).reshape(shape)


def _windows(x: Tensor, fill: float, **window: Any) -> Tensor:
    patches = _patches(x, fill=fill, **window)
    return patches.reshape([*x.shape[:2], -1, patches.shape[-1]])


def _pool_weights(x: Tensor, kind: str, **window: Any) -> Tensor:
    """What each element of each window counts for in the result."""
    if kind == "max":
        windows = _windows(x.detach(), -float("inf"), **window)
        places = _iota(windows.shape, "int64", 2)
        return (places == windows.argmax(2, keepdim=True)).astype(x.dtype)
    counted = _windows(paddle.ones_like(x), float(kind == "avg_padded"), **window)
    return counted / counted.sum(2, keepdim=True)


def _weighted(values: Tensor, weights: Tensor) -> Tensor:
    """Their product, in which a value with no weight counts for nothing, even if it is infinite."""
    return paddle.where(weights == 0, weights, values * weights)


def _pool(shape: Shape, dtype: str, x: Tensor, kind: str, **window: Any) -> Tensor:
    return _weighted(_windows(x, 0, **window), _pool_weights(x, kind, **window)).sum(2).reshape(shape)


def _pool_grad(shape: Shape, dtype: str, x: Tensor, dy: Tensor, kind: str, **window: Any) -> Tensor:
    shares = _weighted(dy.reshape([*shape[:2], 1, -1]), _pool_weights(x, kind, **window))
    return _unpatched(shares.flatten(1, 2), shape, **window)


def _averaging(size: int, count: int, dtype: str) -> Tensor:
    """The matrix that takes an axis of this size to the means of so many adaptive windows."""
    windows, places = np.ogrid[:count, :size]
    holds = (windows * size // count <= places) & (places * count < (windows + 1) * size)
    return paddle.to_tensor(holds / holds.sum(1, keepdims=True), dtype)


def _adaptive_pool(shape: Shape, dtype: str, x: Tensor, kind: str) -> Tensor:
    return (F.adaptive_max_pool2d if kind == "max" else F.adaptive_avg_pool2d)(x, list(shape[2:]))


def _adaptive_pool_grad(shape: Shape, dtype: str, x: Tensor, dy: Tensor, kind: str) -> Tensor:
    if kind == "max":
        places = F.adaptive_max_pool2d(x.detach(), list(dy.shape[2:]), return_mask=True)[1].flatten(2).astype("int64")
        zeros = paddle.zeros_like(x).flatten(2)
        return paddle.put_along_axis(zeros, places, dy.flatten(2), 2, "add").reshape(shape)
    down, across = (_averaging(size, count, dtype) for size, count in zip(shape[2:], dy.shape[2:]))
    return down.T @ dy @ across


_SAME_NAME = "neg abs floor ceil round trunc sqrt exp expm1 log log1p tanh erf sin cos atan pow maximum minimum cumsum"

_BY_OPERANDS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(paddle, name) for name in _SAME_NAME.split()},
    **{name: getattr(operator, name) for name in ("floordiv", "mod", *COMPARISONS)},
    **OPERATORS,
    "matmul": lambda a, b, **hint: paddle.matmul(a, b),
    "select": paddle.where,
    "constant": paddle.to_tensor,
    "transpose": lambda x, perm: x.transpose(list(perm)),
    "concat": lambda *parts, axis: paddle.concat(list(parts), axis),
    "gather": lambda x, index, axis: paddle.take_along_axis(x, index, axis, broadcast=False),
    "scatter_add": lambda x, index, updates, axis: paddle.put_along_axis(x, index, updates, axis, "add"),
    "reduce_sum": lambda x, axes: paddle.sum(x, list(axes), x.dtype, keepdim=True),
    "reduce_prod": _reduction(paddle.prod, paddle.all),
    "reduce_max": _reduction(paddle.max, paddle.any),
    "reduce_min": _reduction(paddle.min, paddle.all),
    "argmax": lambda x, axes: paddle.argmax(x, axes[0], keepdim=True),
    "argmin": lambda x, axes: paddle.argmin(x, axes[0], keepdim=True),
    "conv": _conv,
}

# These also take the result's shape and dtype.
_BY_RESULT: dict[str, Callable[..., Tensor]] = {
    "cast": lambda shape, dtype, x: x.astype(dtype),
    "full": lambda shape, dtype, fill: paddle.full(shape, fill, dtype),
    "iota": _iota,
    "broadcast": lambda shape, dtype, x: x.expand(shape),
    "reshape": lambda shape, dtype, x: x.reshape(shape),
    "slice": _slice,
    "update": _update,
    "conv_input_grad": _conv_input_grad,
    "conv_weight_grad": _conv_weight_grad,
    "pool": _pool,
    "pool_grad": _pool_grad,
    "adaptive_pool": _adaptive_pool,
    "adaptive_pool_grad": _adaptive_pool_grad,
    **LOOKUPS,
}
