"""A table of loads and tests, as guards are kept, and the predicates that its rows are usually made of.

Each row calls a function. The native checker has a short cut for the common ones, and these definitions are the
specification that it follows.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

ARGUMENTS, LOADED, CONSTANTS = range(3)
ANY_SIZE = -1  # in a shape, any size but 0

Place = tuple[int, int]  # one of the three banks above, and a position in it


class Row(NamedTuple):
    call: tuple[Place, ...]  # a constant function, and its operands
    is_test: bool  # whether the result must be true; otherwise it is the next loaded value


def failures(rows: Iterable[Row], banks: Sequence[Any]) -> Iterator[Row]:
    """Run the rows, appending what they load to that bank, and give each test that fails."""
    for row in rows:
        function, *operands = (banks[bank][position] for bank, position in row.call)
        arguments = tuple(operands)
        del operands  # a row may count references, and the native checker holds just this tuple
        result = function(*arguments)
        if not row.is_test:
            banks[LOADED].append(result)
        elif not result:
            yield row
        del result


def has_class(value: Any, cls: type) -> bool:
    return type(value) is cls


def equals(value: Any, expected: Any) -> bool:
    return type(value) is type(expected) and bool(value == expected)


def lacks(mapping: dict[Any, Any], key: Any) -> bool:
    return not dict.__contains__(mapping, key)


def has_length(container: Any, length: int) -> bool:
    return len(container) == length


def is_dense(tensor: Any) -> bool:
    return bool(tensor.is_dense())


def has_dtype(tensor: Any, number: int) -> bool:
    """Whether the tensor's `DataType` has this number."""
    return bool(tensor.dtype.value == number)


def has_shape(tensor: Any, pattern: tuple[int, ...]) -> bool:
    shape = tuple(tensor.shape)
    return shape == pattern or (
        len(shape) == len(pattern)
        and all(size > 0 if wanted == ANY_SIZE else size == wanted for size, wanted in zip(shape, pattern))
    )


def all_have(things: tuple[Any, ...], name: str, expected: Any) -> bool:
    return all(equals(getattr(thing, name), expected) for thing in things)


def all_have_shape(things: tuple[Any, ...], cls: type, pattern: tuple[int, ...]) -> bool:
    """Whether all are dense tensors of this class and shape."""
    return all(has_class(thing, cls) and is_dense(thing) and has_shape(thing, pattern) for thing in things)


def are_distinct(*things: Any) -> bool:
    return len(set(map(id, things))) == len(things)
