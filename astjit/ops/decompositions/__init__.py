"""Table operations written in primitives, one module for each family. Importing this package registers them."""

from astjit.ops.decompositions import (  # noqa: F401
    activations,
    arithmetic,
    creation,
    indexing,
    linear,
    reductions,
    shapes,
    unary,
)
from astjit.ops.decompositions.arguments import canonical_keywords

__all__ = ["canonical_keywords"]
