"""The types of a tensor's elements, and the layouts in which they lie in memory."""

import re
from functools import cache
from typing import Any, Literal, NamedTuple

Kind = Literal["bool", "int", "uint", "float", "complex", "other"]


class DType(str):
    """An element type. It is also its own name, so Paddle and NumPy take it as it is. `dtype_named` makes one."""

    kind: Kind
    bytes: int  # of one element in memory

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_int(self) -> bool:
        """Whether it is a signed integer."""
        return self.kind == "int"

    def __reduce__(self) -> tuple[Any, ...]:
        return dtype_named, (str(self),)


@cache
def dtype_named(name: str) -> DType:
    """The dtype that NumPy or Paddle spells so. Its kind is "other" if it is no number in the host's byte order."""
    dtype = DType(name)
    number: Any = re.fullmatch(r"b?(int|uint|float|complex)(\d+)(_\w+)?", name)
    dtype.kind, dtype.bytes = (number[1], int(number[2]) // 8) if number else ("bool" if name == "bool" else "other", 1)
    return dtype


class Layout(NamedTuple):
    """How elements lie in memory. A target names the layouts that it packs weights into, and knows their parameters."""

    name: str = "row_major"
    parameters: tuple[Any, ...] = ()


ROW_MAJOR = Layout()
HALVES = "halves"  # names the layout of a float32 weight without the lower half of each element, which is zero
