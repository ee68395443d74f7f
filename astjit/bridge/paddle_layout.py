"""What generated code needs to ask a tensor for its dtype and shape, and to draw, without going through Python.

A Python tensor begins with a `paddle::Tensor` (`utils/pybind.h`), whose accessors the core library exports. `dims`
gives nine 64-bit sizes and then the rank (`common/ddim.h`). A generator begins with the number of its current
state and the address of its states (`phi/core/generator.h`). This holds for each version in `astjit.unsupported`.
"""

import ctypes
from functools import cache
from pathlib import Path

import paddle

from astjit.bridge.paddle_internals import HAS_DEVICES

TENSOR_OFFSET = object.__basicsize__
RANK_OFFSET = 9 * 8
STATE_WORDS, ENGINE_WORD = 5, 3  # of a generator's state, and the one that points to its engine

_ACCESSORS = ("defined", "is_dense_tensor", "dtype", "dims")


@cache
def accessors() -> dict[str, int]:
    """The address of each member function, or nothing. On an accelerator, `Tensor.shape` may permute `dims`."""
    if HAS_DEVICES:
        return {}
    try:
        library = _core_library()
        functions = {name: library[f"_ZNK6paddle6Tensor{len(name)}{name}Ev"] for name in _ACCESSORS}
    except (OSError, AttributeError):
        return {}
    return {name: ctypes.cast(function, ctypes.c_void_p).value or 0 for name, function in functions.items()}


@cache
def generator() -> int:
    """The address of the generator that the CPU's kernels draw from, or 0 if that cannot be found."""
    try:
        find = _core_library()["_ZN3phi19DefaultCPUGeneratorEv"]
    except (OSError, AttributeError):
        return 0
    find.restype = ctypes.POINTER(ctypes.c_size_t)  # a shared pointer, which begins with the plain one
    return int(find()[0])


def _core_library() -> ctypes.CDLL:
    return ctypes.CDLL(str(Path(paddle.__file__).with_name("libs") / "libphi_core.so"))
