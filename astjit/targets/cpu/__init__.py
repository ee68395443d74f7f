"""A fusing compiler from graphs of primitives to machine code."""

from astjit.targets.cpu.program import compile_native, supports

__all__ = ["compile_native", "supports"]
