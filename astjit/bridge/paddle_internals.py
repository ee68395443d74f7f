"""Paddle's private classes, the insides of a Layer, and global state: modes, defaults and the random stream."""

import ctypes
import functools
import types
from collections.abc import Callable
from typing import Any

import paddle
from paddle.base import framework
from paddle.base.dygraph import base as dygraph
from paddle.base.layer_helper_base import LayerHelperBase
from paddle.nn.layer import layers

Parameter = framework.EagerParamBase
Place = paddle.base.libpaddle.Place
Device = getattr(paddle.device, "Device", Place)  # since Paddle 3.3
DataType = paddle.base.core.DataType
DTYPES = (paddle.dtype, paddle.base.core.VarDesc.VarType)

IS_OLD = paddle.__version__.startswith("3.2.")

has_grad = paddle.base.core._has_grad
set_has_grad = paddle.base.core._set_has_grad  # `paddle.set_grad_enabled` without its context manager
LayerHelper = paddle.base.layer_helper.LayerHelper
get_all_custom_device_type = paddle.base.core.get_all_custom_device_type
name_struct = framework.name_struct
unique_name = paddle.base.unique_name.generate

# Reading the class attribute costs a tenth of `paddle.get_default_dtype()`.
DEFAULT_DTYPE = (LayerHelperBase, "_LayerHelperBase__dtype")

# Without an accelerator every tensor is on the CPU and `auto_cast` does nothing, which saves two guards.
HAS_DEVICES = bool(
    paddle.is_compiled_with_cuda() or paddle.is_compiled_with_xpu() or paddle.device.get_all_custom_device_type()
)

# What these answer is fixed by dynamic mode, the only one in which regions are compiled.
MODE_QUERIES = (
    framework.in_dygraph_mode,
    framework.in_dynamic_or_pir_mode,
    framework.in_pir_mode,
    dygraph.in_to_static_mode,
    layers.in_sot_simulation_mode,
)
in_to_static_mode = dygraph.in_to_static_mode
in_profiler_mode = layers.in_profiler_mode

# The C function, if any, that tells how many threads Paddle's kernels use: OpenMP's, or OpenBLAS's in wheels for ARM.
# Several such libraries may be loaded, and looking through Paddle's own finds the one that it is bound to.
_core = ctypes.CDLL(paddle.base.libpaddle.__file__)
thread_count: Any = getattr(_core, "omp_get_max_threads", None) or getattr(_core, "openblas_get_num_threads", None)

# The attributes of a Layer that hold its members and its hooks, and the method that may set it up at its first call.
LAYER_REGISTERS = ("_parameters", "_sub_layers", "_buffers")
LAYER_HOOKS = ("_forward_pre_hooks", "_forward_post_hooks")
HOOK_OPTIONS = (
    "_forward_pre_hooks_with_kwargs_flag",
    "_forward_post_hooks_with_kwargs_flag",
    "_forward_post_hooks_always_called",
)
LAYER_BUILD = "_build_once"

_HOOK_CLOSURES = [each for each in layers.Layer._dygraph_call_func.__code__.co_consts if type(each) is types.CodeType]
HOOK_RUNNERS = (layers.Layer._dygraph_call_func.__code__, *_HOOK_CLOSURES)


def runs_hooks(function: types.FunctionType) -> bool:
    """Whether it is one of the functions that lead from the call of a Layer to its hooks and its `forward`."""
    return function in (layers.Layer.__call__, layers.Layer._dygraph_call_func) or function.__code__ in _HOOK_CLOSURES


def runs_forward_only(layer: Any) -> bool:
    has_hooks = layer._forward_pre_hooks or layer._forward_post_hooks
    return not has_hooks and type(layer)._build_once is layers.Layer._build_once


def device_state() -> tuple[object, ...]:
    """The default device and the mixed-precision settings, which decide where and how new tensors are made."""
    amp = paddle.base.core._get_amp_attrs()
    return paddle.get_device(), int(amp._amp_level), amp._amp_dtype, framework._dygraph_tracer()._get_amp_op_list()


def random_state() -> object:
    return paddle.base.core.default_cpu_generator().get_state()


def set_random_state(state: object) -> None:
    paddle.base.core.default_cpu_generator().set_state(state)


def has_fixed_seed() -> bool:
    """Whether the default program has a seed, from which `dropout` starts afresh in every call."""
    return bool(paddle.static.default_main_program().random_seed)


def wrap_engine(backward: Callable[..., Any], grad: Callable[..., Any]) -> None:
    """Send each `backward` and `paddle.grad` through these, which take autograd's own entry and then its arguments."""
    eager = paddle.base.core.eager
    eager.run_backward = functools.partial(backward, eager.run_backward)
    eager.run_partial_grad = functools.partial(grad, eager.run_partial_grad)


class SavedTensorsHooks:
    """Whether a `saved_tensors_hooks` block is open. Paddle cannot be asked, so its two switches are watched."""

    are_active = False

    @classmethod
    def watch(cls, method: str, active: bool) -> None:
        switch = getattr(paddle.autograd.saved_tensors_hooks, method)

        @functools.wraps(switch)
        def watched(*args: Any) -> Any:
            cls.are_active = active
            return switch(*args)

        setattr(paddle.autograd.saved_tensors_hooks, method, watched)


SavedTensorsHooks.watch("__enter__", active=True)
SavedTensorsHooks.watch("__exit__", active=False)
