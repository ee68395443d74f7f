"""What stands in for the run time on an unknown Paddle, whose private interfaces may not even let it be imported."""

import warnings
from typing import Any, NoReturn

import paddle

from astjit.diagnostics.errors import AstjitError, ExportError, FallbackWarning

KNOWN_PADDLE = ("3.2.", "3.3.")
IS_KNOWN = paddle.__version__.startswith(KNOWN_PADDLE)
_PROBLEM = f"AJ304 astjit does not know Paddle {paddle.__version__}"

if not IS_KNOWN:
    warnings.warn(f"{_PROBLEM}, so everything runs eagerly", FallbackWarning, stacklevel=1)


def source(target: Any) -> NoReturn:
    raise AstjitError(f"{_PROBLEM}, so it rewrites nothing; `astjit dump` works without Paddle")


def explain(target: Any, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise AstjitError(f"{_PROBLEM}, so it compiles nothing that could be explained")


def export(target: Any, path: Any, examples: Any, *, dynamic: Any = None) -> NoReturn:
    raise ExportError(f"{_PROBLEM}, so it cannot export")


def create_predictor(config: Any) -> Any:
    return paddle.inference.create_predictor(config)


def load(path: Any) -> NoReturn:
    raise AstjitError(f"{_PROBLEM}, so it cannot read a model; use `paddle.jit.load`")
