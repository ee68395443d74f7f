"""Compares a saved model with eager, in each runtime that it is meant for."""

import contextlib
import functools
import importlib.util
from collections.abc import Iterator

import numpy as np

from astjit.bridge import paddle_internals, paddle_static
from astjit.diagnostics.errors import ExportError
from astjit.export import runtimes
from astjit.export.recording import Capture
from astjit.export.runtimes import Arrays
from astjit.export.signature import fresh, tensors_of
from astjit.ops import effects
from astjit.signals import raise_if_interruption

_TOLERANCES = {"float64": 1e-9, "complex128": 1e-9, "float16": 1e-2}  # relative to a result's largest element
_DEFAULT_TOLERANCE = 1e-4
# Other kernels round otherwise, which near a tie changes a label or swaps two boxes.
_LOOSER, _STRAY_SHARE = 10, 0.05


class Expectation:
    """Eager's results for the examples. Each is run twice in a model, as some faults spare the first call."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._is_random = any(map(effects.is_random, capture.graph.nodes()))

    @functools.cached_property
    def _wanted(self) -> list[Arrays]:
        """Found only once there is a model: a target that is refused may change its weights when it runs."""
        results = []
        for example in self._capture.examples:
            with self._same_draws():
                results.append([each.numpy() for each in tensors_of(self._capture.target(*fresh(example)))])
        return results

    def difference_when_loaded(self, prefix: str) -> str | None:
        """How the model differs from eager in `paddle.jit.load`."""
        with _read_back(prefix) as model:
            for number, (example, wanted) in [*enumerate(zip(self._capture.examples, self._wanted), 1)] * 2:
                try:
                    with self._same_draws():
                        got = [each.numpy() for each in tensors_of(model.run(*tensors_of(fresh(example))))]
                except Exception as error:
                    raise_if_interruption(error)
                    return f"it fails on example {number}: {error}"
                if problem := _first_difference(got, wanted, 1, 0):
                    return f"on example {number}, {problem}"
        return None

    def difference_in(self, runtime: int | str, prefix: str) -> str | None:
        """How the model differs from eager in one of `runtimes`. Draws differ there, so then it need only run."""
        names = [each.name for each in self._capture.inputs]
        examples = [[each.numpy() for each in tensors_of(example)] for example in self._capture.examples]
        try:
            results = runtimes.run(prefix, runtime, names, examples * 2)
        except ChildProcessError as error:
            return f"it could not be tried, because {error}"
        if isinstance(results, str):
            return results
        for number, (got, wanted) in enumerate(() if self._is_random else zip(results, self._wanted * 2)):
            if problem := _first_difference(got, wanted, _LOOSER, _STRAY_SHARE):
                return f"on example {number % len(examples) + 1}, {problem}"
        return None

    def way_round_inference(self, prefix: str) -> str:
        """What a user can do about a model that is wrong under Paddle Inference's default settings."""
        calls = []
        for method, arguments in runtimes.SETTINGS.items():
            calls.append(f"`config.{method}({', '.join(map(repr, arguments))})`")
            if self.difference_in(len(calls), prefix) is None:
                return f"call {' and '.join(calls)}, or use `astjit.create_predictor`"
        return "use `astjit.create_predictor` or `paddle.jit.load`"

    @contextlib.contextmanager
    def _same_draws(self) -> Iterator[None]:
        """Rewind the random stream afterwards. It belongs to every thread, so only if the model draws from it."""
        state = paddle_internals.random_state()
        try:
            yield
        finally:
            if self._is_random:
                paddle_internals.set_random_state(state)


def has_onnx() -> bool:
    return all(importlib.util.find_spec(package) for package in ("paddle2onnx", "onnxruntime"))


def _read_back(prefix: str) -> contextlib.AbstractContextManager[paddle_static.Trial]:
    try:
        return contextlib.closing(paddle_static.Trial(prefix))
    except Exception as error:
        raise_if_interruption(error)
        raise ExportError(f"the files that were written cannot be read back; is the disk full?\n{error}") from error


def _first_difference(outputs: Arrays, expected: Arrays, slack: float, stray_share: float) -> str | None:
    if len(outputs) != len(expected):
        return f"there are {len(outputs)} outputs instead of {len(expected)}"
    for index, (got, wanted) in enumerate(zip(outputs, expected)):
        if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
            return f"output {index} is {got.dtype}{list(got.shape)} instead of {wanted.dtype}{list(wanted.shape)}"
        is_right = got == wanted
        if wanted.dtype.kind in "fc":
            tolerance = slack * _TOLERANCES.get(wanted.dtype.name, _DEFAULT_TOLERANCE)
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            is_right = np.isclose(got, wanted, tolerance, tolerance * scale, equal_nan=True)
        if np.count_nonzero(~is_right) > stray_share * wanted.size:
            return f"output {index} has other values"
    return None
