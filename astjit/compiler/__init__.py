"""From a recorded graph to a plan (`pipeline`), and from the plan to a function that runs (`linking`)."""

from astjit.compiler.linking import Executable, compile_graph
from astjit.compiler.plan import Settings

__all__ = ["Executable", "Settings", "compile_graph"]
