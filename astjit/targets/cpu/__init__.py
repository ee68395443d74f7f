"""A fusing compiler from graphs of primitives to machine code: `compile_program` plans it, and `load` makes it run."""

from astjit.targets.cpu.loading import compile_native, load
from astjit.targets.cpu.program import Program, compile_program, pack, supports
from astjit.targets.cpu.updates import with_log

__all__ = ["Program", "compile_native", "compile_program", "load", "pack", "supports", "with_log"]
