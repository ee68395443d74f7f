"""What is known about each operation, and the symbolic tensors that decompositions are written in. No Paddle here."""

from astjit.ops import definitions  # noqa: F401  (it fills the registry)
from astjit.ops.registry import CALLS, OPS

__all__ = ["CALLS", "OPS"]
