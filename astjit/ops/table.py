"""The operation table: what each call that may be a graph node does, keyed by name.

A name is a dotted path: "paddle.add", "F.relu", "paddle.linalg.inv", "_C_ops.rnn", "Tensor.clone", "operator.add",
"numpy.exp", "ndarray.astype". The row "paddle.add" also serves the method `Tensor.add`, and "numpy.sum" the method
`ndarray.sum`, unless the method has a row of its own.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Writes = Callable[[Sequence[Any], Mapping[str, Any]], Sequence[Any]]


@dataclass
class Op:
    name: str
    random: bool = False  # it may draw from Paddle's random stream
    view: bool = False  # a result may share memory with the first operand
    sized_by_values: bool = False  # a result's shape may depend on the values in its tensor operands
    sized_by: tuple[int | str, ...] = ()  # ... or only on tensors given for these parameters (positions and keywords)
    fallible: bool = False  # it may raise for some values, so it runs even when its result is unused
    writes: Writes | None = None  # given the arguments, those that it changes in place
    decompose: Callable[..., Any] | None = None


TABLE: dict[str, Op] = {}


def first(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
    """The `writes` of an ordinary in-place operation."""
    return args[:1] or [kwargs.get("x")]


def declare(namespace: str, names: str, **facts: Any) -> None:
    """Add a row for each of the space-separated names."""
    for name in names.split():
        path = f"{namespace}.{name}"
        assert path not in TABLE, f"{path} is declared twice"
        TABLE[path] = Op(path, **facts)
