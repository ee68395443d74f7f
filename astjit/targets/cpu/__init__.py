"""A fusing compiler from graphs of primitives to machine code: `compile_program` plans it, and `load` makes it run."""

from astjit.targets.cpu.caching import cached, request
from astjit.targets.cpu.loading import compile_native, load
from astjit.targets.cpu.out_arguments import watch_out_arguments
from astjit.targets.cpu.program import Program, compile_program, pack, supports
from astjit.targets.cpu.updates import with_log

__all__ = [
    "Program",
    "cached",
    "compile_native",
    "compile_program",
    "load",
    "pack",
    "request",
    "supports",
    "watch_out_arguments",
    "with_log",
]
