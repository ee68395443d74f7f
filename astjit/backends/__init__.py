"""Back ends: native kernels for what they cover, and generated Python that calls Paddle for the rest."""

from astjit.backends.executable import Counts, Executable
from astjit.backends.pipeline import compile_graph

__all__ = ["Counts", "Executable", "compile_graph"]
