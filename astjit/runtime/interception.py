"""Stand-ins by which `astjit run --compile` finds the outermost Layers and the predictors of a script.

They are installed as soon as Paddle is imported. As in `front`, the run time is loaded only when it is needed.
"""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from importlib import import_module
from types import FrameType
from typing import Any

import paddle

import astjit
from astjit.front import run_time

LAYER_CALL = paddle.nn.Layer.__call__

# A Layer that is called from one of these is not outermost. In the run time it is part of another Layer, or of what the
# script has compiled or marked as eager. Paddle's own tools trace the Layer, or hang hooks on it that would divide it.
_ENCLOSING = (
    *(os.path.join(os.path.dirname(astjit.__file__), package, "") for package in ("runtime", "export", "loading")),
    os.path.join(os.path.dirname(paddle.jit.__file__), ""),
    *(inspect.getfile(inspect.unwrap(tool)) for tool in (paddle.summary, paddle.flops)),
)


def install() -> None:
    paddle.nn.Layer.__call__ = call_layer
    if import_module("astjit.unsupported").IS_KNOWN:
        paddle.inference.create_predictor = create_predictor


def create_predictor(config: Any) -> Any:
    return astjit.create_predictor(config)


@functools.wraps(LAYER_CALL)
def call_layer(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    choose = _is_outermost(sys._getframe().f_back) and _chooser()
    return (choose(layer) if choose else LAYER_CALL)(layer, *args, **kwargs)


def _is_outermost(frame: FrameType | None) -> bool:
    while frame is not None:
        if frame.f_code.co_filename.startswith(_ENCLOSING):
            return False
        frame = frame.f_back
    # A DataLoader's workers are made anew for each epoch, and would compile again each time.
    return paddle.in_dynamic_mode() and paddle.io.get_worker_info() is None


@functools.cache
def _chooser() -> Callable[[Any], Any] | None:
    """The function that gives what to call for an outermost Layer, or None if astjit is off."""
    return run_time() and import_module("astjit.runtime.outermost").function_for
