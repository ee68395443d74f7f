"""Back ends: native kernels for what they cover, and generated Python that calls Paddle for the rest."""

from astjit.compiler.pipeline import compile_graph
from astjit.compiler.plan import Counts, Executable

__all__ = ["Counts", "Executable", "compile_graph"]
