"""What compiling a graph gives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from astjit.ir.graph import Graph


@dataclass
class Counts:
    operations: int = 0  # calls of Paddle and NumPy that were recorded
    native_operations: int = 0  # those of them that no longer run as calls
    native_calls: int = 0
    kernels: int = 0
    differentiated_calls: int = 0  # native calls that have a native backward


@dataclass(eq=False)
class Executable:
    """`run(*inputs)` gives `(index, *values)` of the Return that it reached, or None after an exit."""

    run: Callable[..., tuple[Any, ...] | None]
    source: str
    graph: Graph
    counts: Counts
    lowers_arrays: bool = False  # whether some of NumPy's calls run natively
