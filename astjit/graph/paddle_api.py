"""The one module that reaches into Paddle's private interfaces, and finds the callables that table rows name."""

import ctypes
import functools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle

from astjit.ops import TABLE, Op

_NAMESPACES = {
    "paddle": paddle,
    "F": paddle.nn.functional,
    "tensor": sys.modules["paddle.tensor"],  # Paddle's own layers call these, some of which `paddle` wraps again
    "Tensor": paddle.Tensor,
    "_C_ops": paddle._C_ops,
    "_legacy_C_ops": paddle._legacy_C_ops,
    "numpy": np,
    "ndarray": np.ndarray,
}

# These methods share a name with a NumPy function, but work in place or take their arguments in another order.
_UNLIKE_THEIR_FUNCTIONS = frozenset({"ndarray.sort", "ndarray.partition", "ndarray.resize", "ndarray.compress"})


def callable_named(name: str) -> Any:
    """What a row's name stands for, or None if that is no callable in the installed versions."""
    namespace, *path = name.split(".")
    found = _NAMESPACES.get(namespace)
    for attribute in path:
        found = getattr(found, attribute, None)
    return found if callable(found) else None


def operation_of(function: Any) -> Op | None:
    """The table row of a function or an unbound method, under whichever alias it was reached."""
    entry = _rows_by_identity().get(id(function))
    return entry[1] if entry else None


@functools.cache
def _rows_by_identity() -> dict[int, tuple[Any, Op]]:
    """An entry holds its callable, so that no other object can come to have that id."""
    rows: dict[int, tuple[Any, Op]] = {}
    for name, op in (*TABLE.items(), *_methods_served_by_functions()):
        function = callable_named(name)
        if function is not None:
            rows.setdefault(id(function), (function, op))
    return rows


def _methods_served_by_functions() -> Iterator[tuple[str, Op]]:
    owners = {"paddle": "Tensor", "numpy": "ndarray"}
    for name, op in TABLE.items():
        namespace, _, attribute = name.partition(".")
        if namespace in owners and (method := f"{owners[namespace]}.{attribute}") not in _UNLIKE_THEIR_FUNCTIONS:
            yield method, op
        if namespace == "paddle":
            yield f"tensor.{attribute}", op


# What `paddle.set_grad_enabled` calls, without the context manager around it.
set_grad_enabled = paddle.base.core._set_has_grad


# Operations without the checks of their public wrappers, and the parts of a tensor that autograd is built from.
view_shape = paddle._C_ops.view_shape
concat = paddle._C_ops.concat
multiply = paddle._C_ops.multiply
add_gradient_hook = paddle.Tensor._register_grad_hook
inplace_version = paddle.Tensor._inplace_version
bump_inplace_version = paddle.Tensor._bump_inplace_version
lend_contents = paddle.Tensor._share_underline_tensor_to  # (source, target): the target keeps its place in autograd

# `empty(shape, dtype, place)` is a cheap way to a new tensor.
empty = paddle._C_ops.empty
copy_to = paddle.Tensor._copy_to  # (tensor, place, blocking): cheaper still for a few elements


class SavedTensorsHooks:
    """Whether a `saved_tensors_hooks` block is open. Paddle cannot be asked, so its two switches are watched."""

    are_active = False

    @classmethod
    def watch(cls, method: str, active: bool) -> None:
        switch = getattr(paddle.autograd.saved_tensors_hooks, method)

        @functools.wraps(switch)
        def watched(*args: Any) -> Any:
            cls.are_active = active
            return switch(*args)

        setattr(paddle.autograd.saved_tensors_hooks, method, watched)


SavedTensorsHooks.watch("__enter__", active=True)
SavedTensorsHooks.watch("__exit__", active=False)


_CPU = paddle.CPUPlace()
_SMALL = 2**14  # elements, up to which copying them twice costs less than the call
_PLAIN_DTYPES = {np.dtype(name): getattr(paddle, name) for name in ("float32", "float64", "int32", "int64", "bool")}


def tensor_from_numpy(array: Any) -> paddle.Tensor:
    """A copy on the CPU of an array or a NumPy number, without the overhead of `paddle.to_tensor`."""
    if not 0 < array.size < _SMALL or array.dtype not in _PLAIN_DTYPES:
        return paddle.to_tensor(array, place=_CPU)
    tensor = paddle._C_ops.empty(array.shape, _PLAIN_DTYPES[array.dtype], _CPU)
    ctypes.memmove(tensor.data_ptr(), array.tobytes(), array.nbytes)
    return tensor


_initialise_tensor = getattr(paddle, "original_init", paddle.Tensor.__init__)  # without a slow wrapper in Python


def tensor_over(array: np.ndarray) -> paddle.Tensor:
    """A tensor that uses the array's memory, and keeps the array alive.

    DLPack would be faster, but Paddle deadlocks when freeing one tensor from there frees another.
    """
    tensor = paddle.Tensor.__new__(paddle.Tensor)
    _initialise_tensor(tensor, array, _CPU, False, True)
    return tensor
