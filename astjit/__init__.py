"""An AST-transforming static-graph compiler for PaddlePaddle.

Names are imported on first use, so that the static tools never load Paddle.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from astjit.diagnostics.errors import AstjitError, ExportError, FallbackWarning, GraphBreakError, MismatchError

if TYPE_CHECKING:
    from astjit.explanation import explain
    from astjit.runtime.api import compile, eager, reset, source

__version__ = "0.1.0"
__all__ = [
    "AstjitError",
    "ExportError",
    "FallbackWarning",
    "GraphBreakError",
    "MismatchError",
    "compile",
    "eager",
    "explain",
    "reset",
    "source",
]

_HOMES = {
    "compile": "astjit.runtime.api",
    "eager": "astjit.runtime.api",
    "explain": "astjit.explanation",
    "reset": "astjit.runtime.api",
    "source": "astjit.runtime.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'astjit' has no attribute {name!r}")
    globals()[name] = found = getattr(import_module(_HOMES[name]), name)
    return found
