"""What stands in for the run time on an unknown Paddle, whose private interfaces may not even let it be imported."""

import warnings
from typing import Any

import paddle

from astjit.diagnostics.errors import FallbackWarning

KNOWN_PADDLE = ("3.2.", "3.3.")
IS_KNOWN = paddle.__version__.startswith(KNOWN_PADDLE)

if not IS_KNOWN:
    _message = f"AJ304 astjit does not know Paddle {paddle.__version__}, so everything runs eagerly"
    warnings.warn(_message, FallbackWarning, stacklevel=1)


def compile(target: Any = None, *, full_graph: bool = False, freeze: bool = False, verify: bool = False) -> Any:
    return eager if target is None else eager(target)


def eager(function: Any) -> Any:
    if not callable(function) and not isinstance(function, classmethod):
        raise TypeError(f"astjit takes a function, a method or a Layer, not {type(function).__name__}")
    return function


def reset(target: Any = None) -> None:
    """Nothing was compiled."""
