"""Checks on integer arithmetic that traps or never ends."""

from numbers import Integral
from typing import Any

import numpy as np
import paddle

from astjit.runtime.operands.call_rules import FatalOperand, values_of

_WIDE_INTEGERS = {paddle.int32: "int32", paddle.int64: "int64"}  # C++ widens narrower ones before it divides
_POWER_TYPES = {**_WIDE_INTEGERS, paddle.bool: "int64"}  # `**` casts a bool tensor


def check_division(dividend: Any, divisor: Any) -> None:
    """Refuse the smallest integer divided by -1, on which the processor traps."""
    if type(divisor) is float or (type(divisor) is int and 0 <= divisor < 2**31):
        return
    tensors = [operand for operand in (dividend, divisor) if isinstance(operand, paddle.Tensor)]
    if not tensors or tensors[0].dtype not in _WIDE_INTEGERS:
        return
    bottom = _as_paddle_reads(divisor, tensors[0])
    if bottom.dtype.kind != "i" or not (bottom == -1).any():
        return
    top = _as_paddle_reads(dividend, tensors[0])
    dtype = np.result_type(top, bottom)
    if dtype.kind == "i" and ((top == np.iinfo(dtype).min) & (bottom == -1)).any():
        raise FatalOperand(OverflowError, "y", f"holds -1, and {np.iinfo(dtype).min} divided by that overflows {dtype}")


def check_power(base: Any, exponent: Any) -> None:
    """Refuse an exponent that is negative once Paddle has rounded it to float32: its loop over the bits never ends."""
    if isinstance(exponent, Integral) and isinstance(base, paddle.Tensor) and base.dtype in _POWER_TYPES:
        if 0 in base.shape:
            return
        if exponent < 0:
            raise FatalOperand(ValueError, "y", f"is {exponent}, and integers have no negative powers")
        if float(np.float32(min(int(exponent), 2**64))) > np.iinfo(_POWER_TYPES[base.dtype]).max:
            raise FatalOperand(OverflowError, "y", f"is {exponent}, which Paddle would read as a negative power")


def _as_paddle_reads(operand: Any, tensor: paddle.Tensor) -> np.ndarray:
    """An operand's values. A number takes the tensor's dtype, fit or not, unless it is one of Python's floats."""
    if isinstance(operand, Integral | np.number) and not isinstance(operand, float):
        return np.asarray(operand).astype(_WIDE_INTEGERS[tensor.dtype])
    return values_of(operand)
