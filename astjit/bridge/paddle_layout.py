"""What generated code needs to ask a tensor for its dtype and shape without going through Python.

A Python tensor begins with a `paddle::Tensor` (`utils/pybind.h`), whose accessors the core library exports. `dims`
gives nine 64-bit sizes and then the rank (`common/ddim.h`). This holds for each version in `astjit.unsupported`.
"""

import ctypes
from functools import cache
from pathlib import Path

import paddle

from astjit.bridge.paddle_internals import HAS_DEVICES

TENSOR_OFFSET = object.__basicsize__
RANK_OFFSET = 9 * 8

_ACCESSORS = ("defined", "is_dense_tensor", "dtype", "dims")


@cache
def accessors() -> dict[str, int]:
    """The address of each member function, or nothing. On an accelerator, `Tensor.shape` may permute `dims`."""
    if HAS_DEVICES:
        return {}
    try:
        library = ctypes.CDLL(str(Path(paddle.__file__).with_name("libs") / "libphi_core.so"))
        functions = {name: library[f"_ZNK6paddle6Tensor{len(name)}{name}Ev"] for name in _ACCESSORS}
    except (OSError, AttributeError):
        return {}
    return {name: ctypes.cast(function, ctypes.c_void_p).value or 0 for name, function in functions.items()}
