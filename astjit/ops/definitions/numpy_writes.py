"""Writes into arrays. The recorder makes them `changed.` calls, which give a changed copy of their first operand."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from astjit.ops.builder import check
from astjit.ops.definitions import mutation
from astjit.ops.definitions.numpy_math import cast, common, converted, declare_numpy, lowers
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
    if isinstance(value, Tensor):
        return mutation.setitem(x, subscript, cast(value, x.dtype))
    check(
        kind_of(value) is bool
        or (x.is_float and kind_of(value) is float)
        or (type(value) is int and abs(value) < 2**24)
    )
    return mutation.setitem(x, subscript, converted(value, x.dtype))


def _register_in_place(name: str, primitive: str = "") -> None:
    """Only an operator that is one primitive may also compute in a wider dtype than the array's."""
    out_of_place: Any = OPS[f"array.operator.{name}"].decomposition

    @lowers(f"changed.i{name.rstrip('_')}", warns=())
    def in_place(x: Tensor, y: Any) -> Tensor:
        if np.result_type(x.dtype, y.dtype if isinstance(y, Tensor) else kind_of(y)(0)) == x.dtype:
            result: Tensor = out_of_place(x, y)
        else:
            check(primitive and x.is_float)
            result = elementwise(primitive, *common(x, y)).cast(x.dtype)
        return result.broadcast(x.shape)


for _name, _primitive in {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div"}.items():
    _register_in_place(_name, _primitive)
for _name in ("floordiv", "mod", "pow", "and_", "or_", "xor"):
    _register_in_place(_name)
