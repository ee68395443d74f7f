"""Plain data as bytes: pickles that can name only the compiler's records, numbers and arrays."""

import dataclasses
import enum
import importlib
import io
import pickle
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from astjit.cache.fingerprint import NotPlainError, is_numeric, is_value_class
from astjit.ir.dtypes import DType, dtype_named
from astjit.ir.graph import Block

# The packages and modules whose dataclasses, named tuples and enums may be in an entry.
_HOMES = (
    *("astjit.ir.", "astjit.targets.", "astjit.diagnostics.diagnostic."),
    *("astjit.compiler.plan.", "astjit.autograd.differentiate."),
)


def encode(data: Any, places: Mapping[int, int]) -> bytes:
    """Raises NotPlainError for what `decode` would refuse. An object in `places`, by id, is left out."""
    file = io.BytesIO()
    writer = _Writer(file, places)
    writer.dump(data)
    while blocks := writer.empty_blocks:  # level by level, as a graph may be deeper than the stack
        writer.empty_blocks = []
        writer.dump([(block, vars(block)) for block in blocks])
    writer.dump(None)
    return file.getvalue()


def decode(encoded: bytes, outsiders: Sequence[Any]) -> Any:
    """The data, with these objects at the places that were left out. Foreign bytes may raise anything."""
    reader = _Reader(io.BytesIO(encoded), outsiders)
    data = reader.load()
    while blocks := reader.load():
        for block, fields in blocks:
            vars(block).update(fields)
    return data


def _array(dtype: str, shape: tuple[int, ...], contents: bytes) -> np.ndarray:
    return np.frombuffer(contents, dtype).reshape(shape).copy()


def _number(dtype: str, contents: bytes) -> Any:
    return np.frombuffer(contents, dtype)[0]


def _dtype(name: str) -> np.dtype[Any]:
    return np.dtype(name)


def _empty_block() -> Block:
    return object.__new__(Block)


def _outsider(place: int) -> Any:
    """Stands for a look-up among the reader's outsiders."""


_MAKERS = (_array, _number, _dtype, _empty_block, _outsider, dtype_named, slice, range)
_NAMED = {(maker.__module__, maker.__name__): maker for maker in _MAKERS} | {("builtins", "Ellipsis"): ...}


@cache
def _is_record(kind: type) -> bool:
    is_plain = dataclasses.is_dataclass(kind) or issubclass(kind, tuple | enum.Enum)
    return is_plain and f"{kind.__module__}.".startswith(_HOMES)


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, places: Mapping[int, int]) -> None:
        super().__init__(file, protocol=4)
        self.places = places
        self.empty_blocks: list[Block] = []  # their fields are yet to be written

    def reducer_override(self, thing: Any) -> Any:
        """How to make an object that is no builtin container, string or number. NotImplemented is the usual way."""
        kind: type = type(thing)
        if id(thing) in self.places:
            return _outsider, (self.places[id(thing)],)
        if kind is Block:
            self.empty_blocks.append(thing)
            return _empty_block, ()
        if _is_record(kind):
            return (kind, (thing.value,)) if isinstance(thing, enum.Enum) else NotImplemented
        if kind in (DType, complex) or any(thing is named or kind is named for named in _NAMED.values()):
            return NotImplemented
        if isinstance(thing, type) and (_is_record(thing) or is_value_class(thing)):
            return NotImplemented
        if kind is np.ndarray and is_numeric(thing.dtype):
            return _array, (thing.dtype.str, thing.shape, thing.tobytes())
        if isinstance(thing, np.generic) and is_numeric(thing.dtype):
            return _number, (thing.dtype.str, thing.tobytes())
        if isinstance(thing, np.dtype) and is_numeric(thing):
            return _dtype, (thing.str,)
        raise NotPlainError(kind.__name__)


class _Reader(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, outsiders: Sequence[Any]) -> None:
        super().__init__(file)
        self.outsiders = outsiders

    def find_class(self, module: str, name: str) -> Any:
        found = _NAMED.get((module, name))
        if found is not None:
            return self.outsiders.__getitem__ if found is _outsider else found
        if module in ("builtins", "numpy") or f"{module}.".startswith(_HOMES):
            kind = vars(importlib.import_module(module)).get(name)
            if isinstance(kind, type) and (_is_record(kind) or is_value_class(kind)):
                return kind
        raise NotPlainError(f"{module}.{name}")
