"""Python in place of the program in a Layer from `paddle.jit.load`, so that the compiler can see into it."""

import types
import warnings
from typing import Any

import paddle

from astjit.bridge import paddle_serving
from astjit.bridge.paddle_programs import Unsupported
from astjit.diagnostics.errors import FallbackWarning
from astjit.loading.layers import function_of, generate
from astjit.loading.trees import expression, statement

STAND_IN = "astjit_stand_in"  # the attribute under which the object that holds a program keeps its Python


def stand_in(layer: Any, method: str) -> types.FunctionType | None:
    """The function that does what a method of the Layer would at present, or None if Paddle has to run it."""
    if not (paddle.in_dynamic_mode() and getattr(layer, paddle_serving.IS_EVALUATING, False)):
        return None  # in training it has dropout, batch statistics and gradients
    if (holder := getattr(layer, paddle_serving.HOLDERS).get(method)) is None:
        return None
    if STAND_IN not in vars(holder):
        try:
            vars(holder).setdefault(STAND_IN, _written(layer, holder))
        except Unsupported as reason:
            vars(holder)[STAND_IN] = None
            warnings.warn(f"AJ305 the loaded model is left to Paddle, because {reason}", FallbackWarning, stacklevel=3)
    return vars(holder)[STAND_IN]


def _written(layer: Any, holder: Any) -> types.FunctionType:
    """In evaluation Paddle passes no gradient back, but marks each output as the file does."""
    program, attributes = paddle_serving.program_of(layer, holder)
    module = generate(program, attributes)
    summary, *body, end = module.function.body
    without_gradients = statement("with paddle.no_grad(): pass")
    outputs = getattr(end.value, "elts", [end.value])
    names = [expression(f"_output_{position}") for position in range(len(outputs))]
    detached = tuple(expression("x.detach()", x=output) for output in outputs)
    without_gradients.body = [*body, statement("names = detached", names=tuple(names), detached=detached)]
    marked = (name for name, variable in zip(names, program.body.results) if variable.needs_grad)
    marks = [statement("x.stop_gradient = False", x=name) for name in marked]
    end = statement("return outputs", outputs=names if len(names) > 1 else names[0])
    module.function.body = [summary, without_gradients, *marks, end]
    return function_of(module)
