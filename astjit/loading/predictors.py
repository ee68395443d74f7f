"""`astjit.create_predictor`: Paddle Inference's interface, over a loaded and compiled model."""

import math
import os
import warnings
from collections.abc import Sequence
from typing import Any, overload

import numpy as np
import paddle
from paddle import inference

from astjit import front
from astjit.bridge import paddle_serving
from astjit.diagnostics.errors import AstjitError, FallbackWarning
from astjit.loading import files, layers
from astjit.loading.files import File
from astjit.loading.layers import LoadedModel


def create_predictor(config: inference.Config) -> Any:
    """Stands in for `paddle.inference.create_predictor`, and runs the model as astjit's native code.

    A config that asks for another device than the CPU, or a model that astjit cannot express, gets Paddle's own
    predictor and a `FallbackWarning`. A missing or damaged file raises, as in `astjit.load`.
    """
    if not isinstance(config, inference.Config):
        raise TypeError(f"astjit.create_predictor takes a paddle.inference.Config, not {type(config).__name__}")
    if front.is_set("ASTJIT_DISABLE"):
        return paddle_serving.own_create_predictor(config)
    try:
        _require_cpu(config)
        with paddle_serving.dynamic_mode():
            return Predictor(_compiled(_model_of(config)), config.cpu_math_library_num_threads())
    except AstjitError as reason:
        if config.model_from_memory() and files.is_json(_buffer(config.prog_file)):
            raise  # given that, Paddle's own predictor kills the process
        warnings.warn(f"AJ305 the predictor is Paddle's own: {reason}", FallbackWarning, stacklevel=2)
    return paddle_serving.own_create_predictor(config)


def _require_cpu(config: inference.Config) -> None:
    if config.use_gpu() or config.use_xpu():
        raise AstjitError("the config asks for another device than the CPU")
    if paddle.device.get_all_custom_device_type():  # a config does not tell whether it was given one
        raise AstjitError("the config may ask for one of the custom devices that are installed")
    if paddle.get_device() != "cpu":
        raise AstjitError("new tensors are not made on the CPU; call `paddle.set_device('cpu')` first")


def _model_of(config: inference.Config) -> LoadedModel:
    if config.model_from_memory():
        program, weights = _buffer(config.prog_file), _buffer(config.params_file)
        kind = layers.class_of(File("the config's program buffer", program))
        return layers.with_weights(kind, File("the config's buffer of weights", weights))
    if config.prog_file() and config.params_file():
        return layers.load_files(config.prog_file(), config.params_file())
    if not (path := config.prog_file() or config.model_dir()):
        raise ValueError("the config names no model")
    if os.path.isfile(os.path.join(path, "__model__")):
        raise AstjitError(f"{path} is in the oldest layout, with a file for each weight")
    return layers.load_files(*files.find(path))


def _buffer(read: Any) -> bytes:
    """What a config holds in place of a path. It tries to give that as text, and the error then has the bytes."""
    try:
        return str(read()).encode()
    except UnicodeDecodeError as error:
        return error.object


def _compiled(model: LoadedModel) -> LoadedModel:
    shapes = (variable.shape for variable in model.program.inputs.values())
    open_axes = [[axis for axis, size in enumerate(shape) if size < 0] for shape in shapes]
    dynamic = dict(zip(model.parameter_names, open_axes)) if any(open_axes) else None
    return front.compile(model, freeze=True, dynamic=dynamic)


class Handle:
    """One input or output of a predictor, as `paddle.inference.Tensor` is. It stays valid from run to run."""

    def __init__(self, name: str, dtype: str) -> None:
        self._name, self._dtype = name, dtype
        self._shape = [0]
        self._lod: list[list[int]] = []
        self._tensor: Any = None

    def hold(self, tensor: paddle.Tensor) -> None:
        self._tensor, self._shape, self._dtype = tensor, list(tensor.shape), tensor.dtype.name

    def tensor(self) -> paddle.Tensor:
        if self._tensor is None:
            raise ValueError(f"{self._name!r} holds nothing yet: fill each input with `copy_from_cpu`, and call `run`")
        return self._tensor

    def reshape(self, shape: Sequence[int]) -> None:
        """Set the shape. The data stay only if they fit it."""
        self._shape = [int(size) for size in shape]
        if self._tensor is not None and self._shape != self._tensor.shape:
            fits = math.prod(self._shape) == math.prod(self._tensor.shape)
            with paddle_serving.dynamic_mode():
                self._tensor = self._tensor.reshape(self._shape) if fits else None

    def copy_from_cpu(self, data: np.ndarray) -> None:
        if not isinstance(data, np.ndarray):
            raise TypeError(f"`copy_from_cpu` takes a NumPy array, not {type(data).__name__}")
        with paddle_serving.dynamic_mode():
            self.hold(paddle.to_tensor(data))

    def share_external_data(self, data: Any) -> None:
        """Read the input from a tensor's own memory, on every run."""
        with paddle_serving.dynamic_mode():
            if (tensor := paddle_serving.as_tensor(data)) is None:
                raise TypeError(f"`share_external_data` takes a tensor, not {type(data).__name__}")
        self.hold(tensor)

    def copy_to_cpu(self) -> np.ndarray:
        with paddle_serving.dynamic_mode():
            return np.require(self.tensor().numpy(), requirements="C")

    def shape(self) -> list[int]:
        return list(self._shape)

    def type(self) -> inference.DataType:
        return getattr(inference.DataType, self._dtype.upper())

    def lod(self) -> list[list[int]]:
        return self._lod

    def set_lod(self, lod: list[list[int]]) -> None:
        """Keep the lengths of sequences. No operation that astjit loads reads them."""
        self._lod = lod


class Predictor:
    """As `paddle.inference.Predictor`. Its handles make it one thread's, and `clone` gives another thread its own."""

    def __init__(self, model: LoadedModel, threads: int) -> None:
        self._model, self._threads = model, max(threads, 1)
        program = model.program
        self._inputs = {name: Handle(name, variable.dtype) for name, variable in program.inputs.items()}
        self._outputs = {name: Handle(name, each.dtype) for name, each in zip(program.outputs, program.body.results)}

    def get_input_names(self) -> list[str]:
        return list(self._inputs)

    def get_output_names(self) -> list[str]:
        return list(self._model.program.outputs)

    def get_input_handle(self, name: str) -> Handle:
        return _named(self._inputs, name, "input")

    def get_output_handle(self, name: str) -> Handle:
        return _named(self._outputs, name, "output")

    @overload
    def run(self) -> None: ...
    @overload
    def run(self, inputs: Sequence[paddle.Tensor]) -> list[paddle.Tensor]: ...

    def run(self, inputs: Sequence[paddle.Tensor] | None = None) -> list[paddle.Tensor] | None:
        """Run on what the input handles hold; or on a list of tensors, and then give the outputs as one."""
        if inputs is not None:
            if not isinstance(inputs, list | tuple) or not all(isinstance(each, paddle.Tensor) for each in inputs):
                raise TypeError("`run` takes a list of tensors, or nothing")
            if len(inputs) != len(self._inputs):
                raise ValueError(f"`run` is given {len(inputs)} tensors, and the inputs are {list(self._inputs)}")
            for handle, tensor in zip(self._inputs.values(), inputs):
                handle.hold(tensor)
        given = [handle.tensor() for handle in self._inputs.values()]
        for tensor, (name, declared) in zip(given, self._model.program.inputs.items()):
            if tensor.ndim < len(declared.shape) > 1:  # old files declare one element for what is now 0-d
                raise ValueError(
                    f"{name!r} has {len(declared.shape)} axes, and is given the shape {list(tensor.shape)}"
                )
        with paddle_serving.dynamic_mode(), paddle_serving.using_threads(self._threads), paddle.no_grad():
            outputs = paddle.utils.flatten(self._model(*given))
        for name, output in zip(self._model.program.outputs, outputs):
            self._outputs[name].hold(output)
        return None if inputs is None else outputs

    def clone(self) -> "Predictor":
        """A predictor with handles of its own, which shares the weights and the compiled code."""
        return Predictor(self._model, self._threads)

    def try_shrink_memory(self) -> int:
        """Give the number of bytes freed: none, since a run keeps only the scratch memory that the next one needs."""
        return 0

    def clear_intermediate_tensor(self) -> None:
        """Do nothing, since no intermediate tensor outlives a run."""


def _named(handles: dict[str, Handle], name: str, kind: str) -> Handle:
    if name not in handles:
        raise ValueError(f"the model has no {kind} {name!r}; it has {list(handles)}")
    return handles[name]
