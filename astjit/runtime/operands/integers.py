"""Integer arithmetic that traps or never ends."""

from numbers import Integral
from typing import Any

import numpy as np
import paddle

from astjit.runtime.operands.refusal import Refusal, values_of

_WIDE_INTEGERS = {paddle.int32: "int32", paddle.int64: "int64"}  # C++ widens narrower ones before it divides


def check_division(dividend: Any, divisor: Any) -> None:
    """The processor traps on the smallest integer divided by -1."""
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
        raise Refusal(OverflowError, "y", f"holds -1, and {np.iinfo(dtype).min} divided by that overflows {dtype}")


def check_power(base: Any, exponent: Any) -> None:
    """Paddle's loop over the bits of a negative exponent never ends. It rounds a number to float32 first."""
    if isinstance(exponent, Integral) and isinstance(base, paddle.Tensor) and base.dtype in _WIDE_INTEGERS:
        if 0 in base.shape:
            return
        if exponent < 0:
            raise Refusal(ValueError, "y", f"is {exponent}, and integers have no negative powers")
        if float(np.float32(min(int(exponent), 2**64))) > np.iinfo(_WIDE_INTEGERS[base.dtype]).max:
            raise Refusal(OverflowError, "y", f"is {exponent}, which Paddle would read as a negative power")


def _as_paddle_reads(operand: Any, tensor: paddle.Tensor) -> np.ndarray:
    """A number takes the tensor's dtype, even if it does not fit. Only Python's floats make the result a float."""
    if isinstance(operand, Integral | np.number) and not isinstance(operand, float):
        return np.asarray(operand).astype(_WIDE_INTEGERS[tensor.dtype])
    return values_of(operand)
