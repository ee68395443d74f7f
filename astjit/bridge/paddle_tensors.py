"""Paddle's private ways to make a tensor, to share its memory and to place it in autograd."""

import ctypes
import functools
import math
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle

from astjit.bridge.paddle_api import own_methods, own_paddle

# Operations without the checks of their public wrappers, and the parts of a tensor that autograd is built from.
reshape = paddle._C_ops.reshape
concat = paddle._C_ops.concat
as_strided = paddle._C_ops.as_strided  # (x, shape, strides, offset): a view, which shares the version
unbind = paddle._C_ops.unbind
add_gradient_hook = paddle.Tensor._register_grad_hook
inplace_version = paddle.Tensor._inplace_version
bump_inplace_version = paddle.Tensor._bump_inplace_version
lend_contents = paddle.Tensor._share_underline_tensor_to  # (source, target): the target keeps its place in autograd

# `empty(shape, dtype, place)` is a cheap way to a new tensor.
empty = paddle._C_ops.empty
copy_to = paddle.Tensor._copy_to  # (tensor, place, blocking): cheaper still for a few elements


_release = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_DecRef", ctypes.pythonapi))
_CPU = paddle.CPUPlace()
_SMALL = 2**14  # elements, up to which copying them twice costs less than the call
_PLAIN_DTYPES = {np.dtype(name): getattr(paddle, name) for name in ("float32", "float64", "int32", "int64", "bool")}


def tensor_from_numpy(array: Any) -> paddle.Tensor:
    """A copy on the CPU of an array or a NumPy number, without the overhead of `paddle.to_tensor`."""
    if not 0 < array.size < _SMALL or array.dtype not in _PLAIN_DTYPES:
        return own_paddle.to_tensor(array, place=_CPU)
    tensor = empty(array.shape, _PLAIN_DTYPES[array.dtype], _CPU)
    ctypes.memmove(tensor.data_ptr(), array.tobytes(), array.nbytes)
    return tensor


def array_from_tensor(tensor: paddle.Tensor) -> np.ndarray:
    """A copy that owns its memory, as NumPy's own results do and those of `Tensor.numpy` do not."""
    return array_over(tensor).copy()


def array_over(tensor: paddle.Tensor) -> np.ndarray:
    """The elements, to be read while the tensor lives. Those of a large tensor are not copied."""
    if math.prod(tensor.shape) < _SMALL or (memory := memory_of(tensor)) is None:
        return own_methods.numpy(tensor)
    return memory.view(tensor.dtype.name.lower())


def copy_of(tensor: paddle.Tensor) -> paddle.Tensor:
    """A copy of a tensor on the CPU, with a history if it requires a gradient."""
    if tensor.stop_gradient and tensor.is_contiguous():
        return copy_to(tensor, _CPU, True)
    return paddle._C_ops.assign(tensor)


def node_of(tensor: paddle.Tensor) -> Any:
    """The node of autograd that takes the tensor's gradient, if any. Its `node_ptr()` tells it from the others."""
    node = tensor.grad_fn
    if node is not None and _grad_fn_leaks():
        _release(node)
    return node


@functools.cache
def _grad_fn_leaks() -> bool:
    """Whether reading `grad_fn` adds a reference that nothing drops, which keeps a whole history for good."""
    leaf = empty([1], paddle.float32, _CPU)
    leaf.stop_gradient = False
    node = leaf.grad_fn
    before = sys.getrefcount(node)
    return node is not None and leaf.grad_fn is node and sys.getrefcount(node) > before


def nodes_after(node: Any) -> list[Any]:
    """The nodes that this one passes gradients to."""
    return [other for other in node.next_functions if other is not None]


def memory_of(tensor: paddle.Tensor) -> np.ndarray | None:
    """The elements of a contiguous tensor on the CPU as opaque bytes, not copied. Only good while the tensor lives."""
    if not (tensor.is_dense() and tensor.place.is_cpu_place() and tensor.is_contiguous() and tensor.data_ptr()):
        return None
    layout = {"data": (tensor.data_ptr(), False), "shape": tuple(tensor.shape), "typestr": f"|V{tensor.element_size()}"}
    return np.asarray(SimpleNamespace(__array_interface__=layout))


def words_at(address: int, count: int) -> np.ndarray:
    """So many 32-bit words of the process's memory, not copied. Only those that lie in a living tensor may be read."""
    layout = {"data": (address, True), "shape": (count,), "typestr": np.dtype("uint32").str}
    return np.asarray(SimpleNamespace(__array_interface__=layout)) if count else np.empty(0, "uint32")


def twin_of(tensor: paddle.Tensor, requires_grad: bool = False) -> paddle.Tensor:
    """A tensor over the same memory. Unlike `detach`'s it has a version of its own, so autograd misses its writes."""
    twin = paddle.Tensor()
    twin.get_tensor()._share_data_with(tensor.get_tensor())
    twin.stop_gradient = not requires_grad
    return twin
