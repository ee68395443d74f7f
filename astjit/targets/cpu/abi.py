"""How generated code calls a routine that is built apart from it, such as a matrix product or a convolution."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class Symbol(NamedTuple):
    """A function of a module in `routines`, where `module.function(cpu, *arguments)` gives code that defines it."""

    module: str
    arguments: tuple[Any, ...] = ()
    function: str = "routine"


@dataclass(frozen=True, repr=False, eq=False)
class Routine:
    """What a "routine" node calls, as `int32 routine(void **context, void **buffers, int64 *sizes)`.

    `buffers` holds the node's `args` and then its results, each dense and row-major; a result that nothing reads is
    scratch memory. `sizes` holds `node.kwargs["sizes"]`, which are ints and scalar Values. A routine may be called from
    several threads at once, without the GIL. It returns 0, or anything else to make the run exit.
    """

    name: str
    entry: Symbol
    context: tuple[Symbol | np.ndarray | None, ...] = ()  # it is given their addresses

    def __repr__(self) -> str:
        return self.name
