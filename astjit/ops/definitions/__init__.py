"""Table operations written in primitives, one module for each family. Importing this package registers them.

A call that writes in place is never lowered as it stands. Where `PURE + name` is among the `DECOMPOSITIONS`, it has a
*pure form*: a pseudo-operation with the same arguments that writes nothing, and whose result is a tuple of the call's
own results followed by the new value of each operand in `writes`. `astjit.passes.purify` puts it in the call's place.
"""

from astjit.ops.arguments import call
from astjit.ops.definitions import (  # noqa: F401
    activations,
    arithmetic,
    creation,
    distances,
    images,
    indexing,
    linear,
    losses,
    normalization,
    numpy_shapes,
    numpy_writes,
    recurrence,
    reductions,
    shapes,
    softmax,
    trigonometry,
    unary,
)
from astjit.ops.definitions.mutation import PURE, register_twins

register_twins()

__all__ = ["PURE", "call"]
