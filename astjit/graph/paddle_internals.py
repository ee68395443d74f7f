"""Paddle's private classes and its global state: modes, defaults, the random stream and saved-tensor hooks."""

import functools
from types import FrameType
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
in_profiler_mode = layers.in_profiler_mode


def device_state() -> tuple[object, ...]:
    """The default device and the mixed-precision settings, which decide where and how new tensors are made."""
    amp = paddle.base.core._get_amp_attrs()
    return paddle.get_device(), int(amp._amp_level), amp._amp_dtype, framework._dygraph_tracer()._get_amp_op_list()


def random_state() -> object:
    return paddle.base.core.default_cpu_generator().get_state()


def set_random_state(state: object) -> None:
    paddle.base.core.default_cpu_generator().set_state(state)


def frees_graph(caller: FrameType) -> bool:
    """Whether the pass that this frame started frees what was saved. `paddle.grad` never does: it runs on copies.

    Autograd does not tell its hooks, and the other sign, a saved tensor's release, adds a tenth to a small step.
    """
    is_backward = caller.f_code.co_name == "backward" and caller.f_globals.get("__name__", "").startswith("paddle.")
    return is_backward and not caller.f_locals.get("retain_graph", True)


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
