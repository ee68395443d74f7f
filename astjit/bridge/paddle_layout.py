"""What generated code needs to ask a tensor for its dtype and shape, and to draw, without going through Python.

A Python tensor begins with a `paddle::Tensor` (`utils/pybind.h`), whose accessors the core library exports. `dims`
gives nine 64-bit sizes and then the rank (`common/ddim.h`). A generator begins with the number of its current
state and the address of its states (`phi/core/generator.h`). This holds for each version in `astjit.unsupported`.
"""

import ctypes
from functools import cache
from pathlib import Path

import paddle

from astjit.bridge import paddle_tensors
from astjit.bridge.paddle_internals import HAS_DEVICES

TENSOR_OFFSET = object.__basicsize__
RANK_OFFSET = 9 * 8
STATE_WORDS, ENGINE_WORD = 5, 3  # of a generator's state, and the one that points to its engine
_MOST_STATES = 1024
_DIMS_BYTES = 10 * 8

_ACCESSORS = ("defined", "is_dense_tensor", "dtype", "dims")
_OF_GNU_LIBRARY = "_ZNSt13random_device9_M_getvalEv"  # other C++ libraries renew an engine's words at other times
_STRIDES = "_ZNK6paddle6Tensor7stridesEv"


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
    """The address of the generator that the CPU's kernels draw from, or 0 if it is not found as expected."""
    try:
        find = _core_library()["_ZN3phi19DefaultCPUGeneratorEv"]
    except (OSError, AttributeError):
        return 0
    find.restype = ctypes.POINTER(ctypes.c_size_t)  # a shared pointer, which begins with the plain one
    address = int(find()[0])
    return address if hasattr(_core_library(), _OF_GNU_LIBRARY) and is_generator(address) else 0


def is_generator(address: int) -> bool:
    """Whether the default generator's fields lie here as expected. Only words that look like a vector are followed."""
    current, first, end, capacity = (ctypes.c_size_t * 4).from_address(address)
    size = STATE_WORDS * 8
    if (
        not (0 < first <= first + current * size < end <= capacity < first + _MOST_STATES * size)
        or (end - first) % size
    ):
        return False
    state = (ctypes.c_size_t * STATE_WORDS).from_address(first + current * size)
    is_shared = state[ENGINE_WORD] == state[ENGINE_WORD + 1] + 16  # `make_shared` puts it behind its counts
    return bool(is_shared and state[1] == paddle.base.core.default_cpu_generator().initial_seed())


def holders_of(tensor: paddle.Tensor) -> ctypes.c_int32:
    """How many dense tensors share this one's memory, which stays up to date for as long as it keeps that memory."""
    return ctypes.c_int32.from_address(_holder_of(tensor)[1] + 8)  # the block of a shared pointer begins with a vtable


@cache
def counts_holders() -> bool:
    """Whether `holders_of` works. Only a pair of words that just the sharers have in common is followed."""
    if not (accessors() and hasattr(_core_library(), _STRIDES)):
        return False
    tensor, other = (paddle_tensors.empty([1], paddle.float32, paddle.CPUPlace()) for _ in range(2))
    twin, own = paddle_tensors.twin_of(tensor), _holder_of(tensor)
    if own != _holder_of(twin) or not set(own).isdisjoint(_holder_of(other)):
        return False
    return (holders_of(tensor).value, holders_of(other).value) == (2, 1)


def _holder_of(tensor: paddle.Tensor) -> list[int]:
    """The shared pointer to a tensor's memory, which follows its strides (`phi/core/dense_tensor.h`)."""
    strides = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)((_STRIDES, _core_library()))
    return list((ctypes.c_size_t * 2).from_address(strides(id(tensor) + TENSOR_OFFSET) + _DIMS_BYTES))


@cache
def _core_library() -> ctypes.CDLL:
    return ctypes.CDLL(str(Path(paddle.__file__).with_name("libs") / "libphi_core.so"))
