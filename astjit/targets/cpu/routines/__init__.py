"""Matrix products, convolutions and pooling: routines that generated code calls, and the pass that chooses them."""

from astjit.targets.cpu.routines.selection import select_routines, supports

__all__ = ["select_routines", "supports"]
