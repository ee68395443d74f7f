"""How generated code calls a routine that was built apart from it, such as a matrix product or a convolution."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Routine:
    """The `target` of a "library" node, called as `int32 routine(void *context, void **buffers, int64 *sizes)`.

    `buffers` holds the node's `args` and then its results, each dense and row-major; a result that nothing reads is
    scratch memory. `sizes` holds `node.kwargs["sizes"]`, which are ints and scalar Values. A routine may be called from
    several threads at once, without the GIL. It returns 0, or anything else to make the run exit.
    """

    name: str
    address: int
    context: int = 0
    owner: Any = None  # keeps alive whatever `address` and `context` point to
