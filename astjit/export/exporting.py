"""`astjit.export`: record the examples, build a static program, save it, and compare what was saved with eager."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from astjit.bridge import paddle_internals, paddle_static
from astjit.bridge.paddle_static import Program
from astjit.diagnostics.errors import ExportError
from astjit.export import paths, saving
from astjit.export.control import Control
from astjit.export.memory import Memory
from astjit.export.nodes import Faults, Nodes
from astjit.export.recording import Capture, Run, StartOver
from astjit.export.refusals import StateError, refusal
from astjit.export.signature import Dynamic, Example, fresh, inputs_of, parameter_names, tensors_of
from astjit.ops import effects
from astjit.runtime import events
from astjit.runtime.recording.recorder import Lessons
from astjit.signals import raise_if_interruption

_TOLERANCES = {"float64": 1e-9, "complex128": 1e-9, "float16": 1e-2}  # relative to a result's largest element
_DEFAULT_TOLERANCE = 1e-4


def export(
    target: Any, path: str | os.PathLike[str], examples: Sequence[Example], *, dynamic: Dynamic | None = None
) -> None:
    """Write a function or a Layer to `path.json` and `path.pdiparams`, for `paddle.jit.load` and Paddle Inference.

    `examples` is a list of argument tuples, which between them take both arms of each branch on a tensor. A size that
    differs between them stays dynamic, as do the axes that `dynamic` lists for an input's name: `{"x": [0]}`.
    Raises `ExportError`, and leaves earlier files as they were, if the model would not be what eager runs.
    """
    if not callable(target):
        raise TypeError(f"astjit.export takes a function, a method or a Layer, not {type(target).__name__}")
    if not isinstance(examples, list | tuple) or not all(isinstance(each, tuple) for each in examples):
        raise TypeError("`examples` must be a list of argument tuples, such as [(x,)]")
    if not examples:
        raise ValueError("`examples` is empty")
    if not isinstance(dynamic, dict | None):
        raise TypeError('`dynamic` must map input names to axes, such as {"x": [0]}')
    if not os.path.basename(path):
        raise ValueError(f"`path` must end in the model's name, as in {os.path.join(path, 'model')!r}")
    if not paddle.in_dynamic_mode():
        raise refusal(None, "Paddle is in static mode", "call `paddle.disable_static()` first")

    with paddle.no_grad(), _attributes_restored(target):
        capture = _capture(target, examples, dynamic or {})
        with saving.staged(Path(path)) as prefix, _faults_reported() as faults, paddle_static.exclusive_use():
            for prefer_primitives in (False, True):
                _build(capture, prefer_primitives, faults).save(*(prefix + suffix for suffix in saving.SUFFIXES))
                with _read_back(prefix) as model:
                    difference = _difference(capture, model)
                if difference is None:
                    return
            way_out = "call `eval()` if it draws random numbers; otherwise export parts of it to find the operation"
            raise refusal(None, f"the exported model differs from eager: {difference}", way_out)


def _capture(target: Any, examples: Sequence[Example], dynamic: Dynamic) -> Capture:
    """Record every path of the target into one graph, starting over for as long as recordings learn something."""
    names = parameter_names(target, max(map(len, examples)))
    inputs = inputs_of(names, examples, dynamic)
    lessons, is_warm = Lessons(), False
    while True:
        capture = Capture(target, names, examples, inputs, lessons)
        try:
            for example in range(len(examples)):
                capture.record(Run(example))
            capture.refuse_hidden_arguments()
            paths.complete(capture)
            return capture
        except StartOver:
            continue
        except StateError:
            if is_warm:
                raise
            is_warm = True  # a first call often fills a cache, which later ones only read


def _build(capture: Capture, prefer_primitives: bool, faults: Faults) -> Program:
    program = Program()
    with program.building(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the recordings have already given the model's warnings
        fed = [paddle.static.data(each.name, each.shape, each.dtype) for each in capture.inputs]
        terms = capture.constants | {value: fed[position] for value, position in capture.arguments.items()}
        control = Control(capture.graph, Nodes(program, capture, prefer_primitives, faults))
        program.finish(control.block(capture.graph.body, Memory(program, terms)))
    return program


def _read_back(prefix: str) -> contextlib.AbstractContextManager[paddle_static.Trial]:
    try:
        return contextlib.closing(paddle_static.Trial(prefix))
    except Exception as error:
        raise_if_interruption(error)
        raise ExportError(f"the files that were written cannot be read back; is the disk full?\n{error}") from error


def _difference(capture: Capture, model: paddle_static.Trial) -> str | None:
    """How the saved model differs from eager. Each example runs twice, as some faults spare the first call."""
    is_random = any(map(effects.is_random, capture.graph.nodes()))
    for number, example in enumerate(capture.examples, 1):
        with _random_state_restored(is_random):
            expected = tensors_of(capture.target(*fresh(example)))
        for _ in range(2):
            try:
                with _random_state_restored(is_random):
                    actual = tensors_of(model.run(*tensors_of(fresh(example))))
            except Exception as error:
                raise_if_interruption(error)
                return f"it fails on example {number}: {error}"
            for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
                if problem := _compare(got.numpy(), wanted.numpy()):
                    return f"on example {number}, output {index} {problem}"
    return None


def _compare(got: np.ndarray, wanted: np.ndarray) -> str | None:
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"is {got.dtype}{list(got.shape)} instead of {wanted.dtype}{list(wanted.shape)}"
    if wanted.dtype.kind not in "fc":
        return None if np.array_equal(got, wanted) else "has other values"
    tolerance = _TOLERANCES.get(wanted.dtype.name, _DEFAULT_TOLERANCE)
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    return None if np.allclose(got, wanted, tolerance, tolerance * scale, equal_nan=True) else "has other values"


@contextlib.contextmanager
def _faults_reported() -> Iterator[Faults]:
    """Collect the compiler's faults, and warn once of each, even if the export then fails."""
    faults: Faults = {}
    try:
        yield faults
    finally:
        for fault in faults.values():
            events.warn(fault)


@contextlib.contextmanager
def _random_state_restored(is_needed: bool) -> Iterator[None]:
    """Rewind the random stream afterwards. It belongs to every thread, so only if the model draws from it."""
    state = paddle_internals.random_state()
    try:
        yield
    finally:
        if is_needed:
            paddle_internals.set_random_state(state)


@contextlib.contextmanager
def _attributes_restored(target: Any) -> Iterator[None]:
    owner = getattr(target, "__self__", target)
    layers = owner.sublayers(include_self=True) if isinstance(owner, paddle.nn.Layer) else []
    tables = [table for layer in layers for table in paddle_static.attribute_tables(layer)]
    snapshots = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, snapshot in zip(tables, snapshots):
            table.update(snapshot)
            for added in table.keys() - snapshot.keys():
                del table[added]
