"""The operation table: what each call that may be a graph node does, keyed by name.

A name is a dotted path: "paddle.add", "F.relu", "paddle.linalg.inv", "_C_ops.rnn", "Tensor.clone", "operator.add",
"numpy.exp", "ndarray.astype". The row "paddle.add" also serves the method `Tensor.add`, and "numpy.sum" the method
`ndarray.sum`, unless the method has a row of its own.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Writes = Callable[[Sequence[Any], Mapping[str, Any]], Sequence[Any]]
Condition = Callable[[Sequence[Any], Mapping[str, Any]], bool]


@dataclass
class Op:
    name: str
    random: bool = False  # it may draw from Paddle's random stream
    view: bool = False  # a result may share memory with the first tensor operand
    sized_by_values: bool = False  # a result's shape may depend on the values in its tensor operands
    sized_by: tuple[int | str, ...] = ()  # ... or only on tensors given for these parameters (positions and keywords)
    sized_when: Condition | None = None  # ... or only in the forms of the call for which this holds
    fallible: bool = False  # it may raise for some values, so it runs even when its result is unused
    writes: Writes | None = None  # given the arguments, those that it changes in place

    def is_sized(self, args: Sequence[Any], kwargs: Mapping[str, Any], holds_tensor: Callable[[Any], bool]) -> bool:
        """Whether the shape of this call's result may depend on the values in a tensor."""
        if self.sized_by_values or (self.sized_when is not None and self.sized_when(args, kwargs)):
            return True
        given = (*enumerate(args), *kwargs.items())
        return any(holds_tensor(value) for parameter, value in given if parameter in self.sized_by)


TABLE: dict[str, Op] = {}


def first(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
    """The `writes` of an ordinary in-place operation."""
    return args[:1] or [kwargs[name] for name in ("x", "input", "arr") if name in kwargs][:1]


def argument(args: Sequence[Any], kwargs: Mapping[str, Any], position: int, keyword: str, default: Any = None) -> Any:
    return args[position] if position < len(args) else kwargs.get(keyword, default)


def declare(namespace: str, names: str, **facts: Any) -> None:
    """Add a row for each of the space-separated names."""
    for name in names.split():
        path = f"{namespace}.{name}"
        assert path not in TABLE, f"{path} is declared twice"
        TABLE[path] = Op(path, **facts)
