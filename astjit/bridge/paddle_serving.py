"""The private parts of `paddle.jit.load`'s Layers, and the state of Paddle that a predictor sets while it runs."""

import contextlib
import functools
import types
from collections.abc import Iterator
from typing import Any

import paddle
from paddle.base import core, framework
from paddle.jit.pir_translated_layer import PirTranslatedLayer

from astjit.bridge import paddle_programs
from astjit.bridge.paddle_internals import thread_count
from astjit.bridge.paddle_programs import Program

# The attributes of such a Layer: whether it is in evaluation mode, and for each method an object with its program.
IS_EVALUATING, HOLDERS = "_is_test", "_program_holder_dict"

_METHOD = PirTranslatedLayer._execution_method_creator("forward", None).__code__

own_create_predictor = core.create_predictor  # `astjit run --compile` replaces the public name


def runs_program(function: Any) -> bool:
    """Whether it is a method of a Layer from `paddle.jit.load`, which hands a program to Paddle's executor."""
    return type(function) is types.FunctionType and function.__code__ is _METHOD


def program_of(layer: Any, holder: Any) -> tuple[Program, dict[str, str]]:
    """One of the Layer's programs, and the attribute under which the Layer has each of its weights."""
    program = paddle_programs.describe(holder.infer_program, holder.output_vars)
    in_file = holder._suffix_varname_dict
    return program, {name: layer._persistable_var_name_dict[in_file[name]] for name in program.weights}


def dynamic_mode() -> contextlib.AbstractContextManager[None]:
    """Dynamic mode on the CPU, also for a script that has called `paddle.enable_static()`."""
    return contextlib.nullcontext() if paddle.in_dynamic_mode() else framework._dygraph_guard(_tracer())


@functools.cache
def _tracer() -> Any:
    tracer = paddle.base.dygraph.tracer.Tracer()
    tracer._expected_place = paddle.CPUPlace()
    return tracer


@contextlib.contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Set Paddle's number of threads meanwhile, which native code follows unless astjit was given its own."""
    before = thread_count() if thread_count else 1
    try:
        if count != before:
            core.set_num_threads(count)
        yield
    finally:
        if count != before:
            core.set_num_threads(before)


def as_tensor(data: Any) -> paddle.Tensor | None:
    """A tensor with the memory of one, or of its `get_tensor()`. None for anything else."""
    if isinstance(data, core.DenseTensor):
        tensor = paddle.Tensor()
        tensor.get_tensor()._share_data_with(data)
        return tensor
    return data if isinstance(data, paddle.Tensor) else None
