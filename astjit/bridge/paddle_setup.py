"""How the process has set Paddle up: its flags, and which of its functions and NumPy's have been replaced.

Every region is guarded on this, and finding it out takes milliseconds. So the answer is kept together with some words
of memory, one of which changes whenever it may: each flag's own variable, and the version that CPython gives each
namespace. The native checker only compares those.
"""

import contextlib
import ctypes
import functools
import gc
import sys
import types
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import paddle
from paddle.base import framework

from astjit.bridge.paddle_api import is_original, is_replacement, layers_of, operation_name
from astjit.bridge.paddle_internals import Parameter

# When one of these is on, each operation checks, counts or logs itself, or has another meaning.
_NEED_EAGER = """
    check_nan_inf low_precision_op_list tensor_md5_checksum_output_path dump_api_python_stack_path
    use_accuracy_compatible_kernel set_to_1d share_tensor_for_grad_tensor_holder
"""
_STRIDES = "FLAGS_use_stride_kernel"
_FLAGS = framework._global_flags()
_WATCHED_FLAGS = [name for name in (_STRIDES, *(f"FLAGS_{name}" for name in _NEED_EAGER.split())) if name in _FLAGS]

# Guards and graphs are made of what these answer.
_INDISPENSABLE = frozenset(f"Tensor.{name}" for name in ("shape", "dtype", "stop_gradient", "__getattribute__"))

TENSOR_CLASSES = (paddle.Tensor, Parameter)
_PACKAGES = ("paddle.tensor", "paddle.nn.functional", "paddle.linalg", "paddle.fft", "paddle.signal")
_MODULES = ["paddle", "paddle._C_ops", "paddle.vision.ops", "numpy"]
_MODULES += [path for path in list(sys.modules) if path.startswith(_PACKAGES)]
_NAMESPACES: dict[str, dict[str, Any]] = {
    **{path: vars(sys.modules[path]) for path in _MODULES},
    **{cls.__name__: gc.get_referents(vars(cls))[0] for cls in TENSOR_CLASSES},
}

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul lshift rshift and or xor".split()
_OTHERS = "getitem setitem eq ne lt le gt ge neg pos abs invert".split()
_OPERATORS = frozenset(f"__{name}__" for name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *_OTHERS))

_WORD = 8
DICT_VERSION = object.__basicsize__ + _WORD  # `ma_version_tag` follows the number of items


class Setup(NamedTuple):
    """The flags and replacements that decide what may be compiled. Equal setups are one object."""

    needs_eager: bool
    has_strides: bool  # without them, most of Paddle's views are copies
    replaced: frozenset[str]  # such as "paddle.nn.functional.gelu" and "Tensor.__add__"


class _Survey(NamedTuple):
    """One namespace as it was at one version."""

    version: bytes
    contents: dict[str, Any]
    replacements: dict[str, Any]


def _flag_addresses() -> Iterator[int]:
    libraries = Path(paddle.__file__).with_name("libs")
    for name in _WATCHED_FLAGS:
        is_string = type(_FLAGS[name]) is str  # then its second word, the length, tells whether it is set
        symbol = f"_ZN12paddle_flags{len(name)}{name}{'B5cxx11' * is_string}E"
        for library in ("libcommon.so", "libphi_core.so"):
            with contextlib.suppress(OSError, ValueError):
                address = ctypes.addressof(ctypes.c_char.in_dll(ctypes.CDLL(str(libraries / library)), symbol))
                yield address - address % _WORD + _WORD * is_string
                break


_addresses = [*(id(namespace) + DICT_VERSION for namespace in _NAMESPACES.values()), *_flag_addresses()]
_SEES_FLAGS = len(_addresses) == len(_NAMESPACES) + len(_WATCHED_FLAGS)
_memory = [memoryview((ctypes.c_char * _WORD).from_address(address)) for address in _addresses]

# For the native checker: the id of the present setup, then each address, then what each held when that was found.
WORDS = len(_addresses)
WATCH = array("Q", [0, *_addresses, *[0] * WORDS])

_setups: dict[Setup, Setup] = {}
_surveys = dict.fromkeys(_NAMESPACES, _Survey(b"", {}, {}))
_last: tuple[bytes, Setup] | None = None


def current() -> Setup:
    global _last
    last, words = _last, b"".join(_memory)
    if last and last[0] == words and _SEES_FLAGS:
        return last[1]
    surveys = {owner: _survey(owner, words[at * _WORD :][:_WORD]) for at, owner in enumerate(_NAMESPACES)}
    replaced = frozenset(f"{owner}.{name}" for owner, survey in surveys.items() for name in survey.replacements)
    flags = {name: _FLAGS[name] for name in _WATCHED_FLAGS}
    has_strides = flags.pop(_STRIDES)
    setup = Setup(any(flags.values()) or not replaced.isdisjoint(_INDISPENSABLE), has_strides, replaced)
    setup = _setups.setdefault(setup, setup)
    _surveys.update(surveys)
    entrances.cache_clear()
    WATCH[:] = array("Q", [id(setup) * _SEES_FLAGS, *_addresses]) + array("Q", words)
    _last = words, setup
    return setup


def last_seen() -> Setup:
    """The setup as the guards of the running region have found it, which costs next to nothing to ask."""
    return _last[1] if _last else current()


def is_current(setup: Setup) -> bool:
    return current() is setup


def _survey(owner: str, version: bytes) -> _Survey:
    """Find a namespace's replacements. Only changes are looked at, since a program may patch around each call."""
    old = _surveys[owner]
    if old.version == version:
        return old
    contents = _NAMESPACES[owner].copy()
    replacements = {
        name: thing
        for name, thing in contents.items()
        if (name in old.replacements if old.contents.get(name) is thing else _is_out_of_place(owner, name, thing))
    }
    return _Survey(version, contents, replacements)


def _is_out_of_place(owner: str, name: str, thing: Any) -> bool:
    """Whether it is a replacement. Where we know what belongs under a name, another of Paddle's own is one too."""
    path = f"Tensor.{name}" if name in _OPERATORS else operation_name(owner, name)
    return not is_original(thing, path) if path and callable(thing) else is_replacement(thing)


@functools.cache
def entrances() -> dict[Any, str]:
    """The code or the C function that each replacement is entered by, and the name that it stands under."""
    named = ((owner, *item) for owner, survey in list(_surveys.items()) for item in survey.replacements.items())
    return {entrance: f"{owner}.{name}" for owner, name, thing in named if (entrance := _entrance(thing))}


def _entrance(thing: Any) -> Any:
    kind = type(thing)
    if kind is types.FunctionType:  # a decorator's code may serve many functions, so ours comes last
        layers = layers_of(thing)
        innermost = next((layer for layer in reversed(layers) if is_replacement(layer)), layers[-1])
        return innermost.__code__ if type(innermost) is types.FunctionType else thing.__code__
    if kind in (functools.partial, functools.partialmethod):
        return _entrance(thing.func)
    if kind in (property, types.MethodType, staticmethod):
        return _entrance(thing.fget if kind is property else thing.__func__)
    return thing if kind is types.BuiltinFunctionType else getattr(kind.__call__, "__code__", None)
