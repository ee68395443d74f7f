"""Writes into arrays. The recorder makes them `changed.` calls, which give a changed copy of their first operand."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from astjit.ir.graph import subscript_items
from astjit.ops.builder import check
from astjit.ops.definitions import mutation
from astjit.ops.definitions.numpy_math import cast, common, converted, declare_numpy, lowers, promoted_dtype
from astjit.ops.registry import OPS
from astjit.ops.scalars import kind_of
from astjit.ops.tensors import Tensor, elementwise


def _changed(write: Callable[..., Any], array: np.ndarray, *args: Any, in_place: bool = False) -> np.ndarray:
    array = array if in_place else array.copy(order="K")
    write(array, *args)
    return array


for _name in "setitem iadd isub imul itruediv ifloordiv imod ipow iand ior ixor ilshift irshift".split():
    declare_numpy(f"changed.{_name}", python=functools.partial(_changed, getattr(operator, _name)))


@lowers("changed.setitem")
def setitem(x: Tensor, subscript: Any, value: Any) -> Tensor:
    has_indices = any(isinstance(item, Tensor) and item.dtype != "bool" for item in subscript_items(subscript))
    check(not has_indices, "its subscript holds an array of indices")
    if isinstance(value, Tensor):
        return mutation.setitem(x, subscript, cast(value, x.dtype))
    is_plain = kind_of(value) in ((bool, float) if x.is_float else (bool,))
    check(is_plain or (type(value) is int and abs(value) < 2**24), "NumPy may round or reject the number")
    return mutation.setitem(x, subscript, converted(value, x.dtype))


def in_place(name: str, x: Tensor, y: Any) -> Tensor:
    """An operator such as `+=`. Only one that is a single primitive may compute in a wider dtype than the array's."""
    if promoted_dtype(x, y) == x.dtype:
        out_of_place: Any = OPS[f"array.operator.{name}"].decomposition
        return out_of_place(x, y).broadcast(x.shape)
    check(name in ("add", "sub", "mul", "truediv") and x.is_float, "it computes in a wider dtype than the array's")
    return elementwise("div" if name == "truediv" else name, *common(x, y)).cast(x.dtype).broadcast(x.shape)


for _name in "add sub mul truediv floordiv mod pow and_ or_ xor".split():
    lowers(f"changed.i{_name.rstrip('_')}", warns=())(functools.partial(in_place, _name))
