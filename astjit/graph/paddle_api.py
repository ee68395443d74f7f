"""The callables that the table's rows name, Paddle's private kernels among them."""

import functools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle

from astjit.ops import TABLE, Op

_NAMESPACES = {
    "paddle": paddle,
    "F": paddle.nn.functional,
    "tensor": sys.modules["paddle.tensor"],  # Paddle's own layers call these, some of which `paddle` wraps again
    "Tensor": paddle.Tensor,
    "_C_ops": paddle._C_ops,
    "_legacy_C_ops": paddle._legacy_C_ops,
    "numpy": np,
    "ndarray": np.ndarray,
}

# These methods share a name with a NumPy function, but work in place or take their arguments in another order.
_UNLIKE_THEIR_FUNCTIONS = frozenset({"ndarray.sort", "ndarray.partition", "ndarray.resize", "ndarray.compress"})


def callable_named(name: str) -> Any:
    """What a row's name stands for, or None if that is no callable in the installed versions."""
    namespace, *path = name.split(".")
    found = _NAMESPACES.get(namespace)
    for attribute in path:
        found = getattr(found, attribute, None)
    return found if callable(found) else None


def operation_of(function: Any) -> Op | None:
    """The table row of a function or an unbound method, under whichever alias it was reached."""
    entry = _rows_by_identity().get(id(function))
    return entry[1] if entry else None


@functools.cache
def _rows_by_identity() -> dict[int, tuple[Any, Op]]:
    """An entry holds its callable, so that no other object can come to have that id."""
    rows: dict[int, tuple[Any, Op]] = {}
    for name, op in (*TABLE.items(), *_methods_served_by_functions()):
        function = callable_named(name)
        if function is not None:
            rows.setdefault(id(function), (function, op))
    return rows


def _methods_served_by_functions() -> Iterator[tuple[str, Op]]:
    owners = {"paddle": "Tensor", "numpy": "ndarray"}
    for name, op in TABLE.items():
        namespace, _, attribute = name.partition(".")
        if namespace in owners and (method := f"{owners[namespace]}.{attribute}") not in _UNLIKE_THEIR_FUNCTIONS:
            yield method, op
        if namespace == "paddle":
            yield f"tensor.{attribute}", op
