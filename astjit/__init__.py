"""An AST-transforming static-graph compiler for PaddlePaddle.

Names are imported on first use, so that the static tools never load Paddle.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from astjit import collector
from astjit.cores import set_num_threads
from astjit.diagnostics.errors import AstjitError, ExportError, FallbackWarning, GraphBreakError, MismatchError
from astjit.front import compile, eager, reset

if TYPE_CHECKING:
    from astjit.explanation.collect import explain
    from astjit.export.exporting import export
    from astjit.loading.layers import load
    from astjit.loading.predictors import create_predictor
    from astjit.runtime.api import source

__version__ = "0.2.0"
__all__ = [
    "AstjitError",
    "ExportError",
    "FallbackWarning",
    "GraphBreakError",
    "MismatchError",
    "compile",
    "create_predictor",
    "eager",
    "explain",
    "export",
    "load",
    "reset",
    "set_num_threads",
    "source",
]

_HOMES = {
    "create_predictor": "astjit.loading.predictors",
    "explain": "astjit.explanation.collect",
    "export": "astjit.export.exporting",
    "load": "astjit.loading.layers",
    "source": "astjit.runtime.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'astjit' has no attribute {name!r}")
    with collector.paused():
        stand_in = import_module("astjit.unsupported")
        home = import_module(_HOMES[name]) if stand_in.IS_KNOWN else stand_in
    globals()[name] = found = getattr(home, name)
    return found


class _Package(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        """Keep the function `export` from being replaced by the package of that name when that is imported."""
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
