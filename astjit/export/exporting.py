"""`astjit.export`: record the examples, build a static program, save it, and compare what was saved with eager."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import paddle

from astjit.bridge import paddle_static
from astjit.bridge.paddle_static import Program
from astjit.export import detection, paths, runtimes, saving
from astjit.export.checking import Expectation, has_onnx
from astjit.export.control import Control
from astjit.export.memory import Memory
from astjit.export.nodes import Faults, Nodes, Spelling
from astjit.export.recording import Capture, Run, StartOver
from astjit.export.refusals import StateError, refusal
from astjit.export.signature import Dynamic, Example, inputs_of, parameter_names
from astjit.passes.tidying import tidy
from astjit.runtime import events
from astjit.runtime.recording.recorder import Lessons
from astjit.runtime.wrappers import narrow_ones_disabled

_RIGHT = "the model gives eager's results in `paddle.jit.load`"


def export(
    target: Any, path: str | os.PathLike[str], examples: Sequence[Example], *, dynamic: Dynamic | None = None
) -> None:
    """Write a function or a Layer to `path.json` and `path.pdiparams`, for `paddle.jit.load` and Paddle Inference.

    `examples` is a list of argument tuples, which between them take both arms of each branch on a tensor. A size that
    differs between them stays dynamic, as do the axes that `dynamic` lists for an input's name: `{"x": [0]}`.
    Raises `ExportError`, and leaves earlier files as they were, if the model would not be what eager runs. Warns if it
    is, but Paddle Inference or an installed paddle2onnx gets it wrong.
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

    with paddle.no_grad(), narrow_ones_disabled(), _attributes_restored(target):
        capture = _capture(target, examples, dynamic or {})
        with saving.staged(Path(path)) as prefix, _faults_reported() as faults, paddle_static.exclusive_use():
            caveats = _write(capture, prefix, faults)
    for caveat in caveats:
        warnings.warn(f"{os.fspath(path)}: {caveat}", stacklevel=2)


def _write(capture: Capture, prefix: str, faults: Faults) -> list[str]:
    """Save the first spelling of the model that is right everywhere, or else in `paddle.jit.load`. Give what is not."""

    def save(spelling: Spelling) -> None:
        _build(capture, spelling, faults).save(*(prefix + suffix for suffix in saving.SUFFIXES))

    expected, caveats = Expectation(capture), []
    in_inference: dict[Spelling, str | None] = {}  # for each spelling that is right when loaded
    has_substitutes = has_onnx() and any(map(detection.is_substituted, capture.graph.nodes()))
    for spelling in Spelling if has_substitutes else (Spelling.PLAIN, Spelling.PRIMITIVES):
        save(spelling)
        if (difference := expected.difference_when_loaded(prefix)) is None:
            in_inference[spelling] = expected.difference_in(0, prefix)
            if in_inference[spelling] is None:
                break
    else:
        if not in_inference:
            way_out = "call `eval()` if it draws random numbers; otherwise export parts of it to find the operation"
            raise refusal(None, f"the exported model differs from eager: {difference}", way_out)
        save(chosen := next(iter(in_inference)))
        problem = f"in Paddle Inference with default settings {in_inference[chosen]}"
        caveats.append(f"{_RIGHT}, but {problem}\nhelp: {expected.way_round_inference(prefix)}")
    if has_onnx() and (difference := expected.difference_in(runtimes.ONNX, prefix)):
        caveats.append(f"{_RIGHT}, but in paddle2onnx or ONNX Runtime {difference}")
    return caveats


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
            capture.require_values()
            return capture
        except StartOver:
            continue
        except StateError:
            if is_warm:
                raise
            is_warm = True  # a first call often fills a cache, which later ones only read


def _build(capture: Capture, spelling: Spelling, faults: Faults) -> Program:
    program = Program()
    with program.building(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the recordings have already given the model's warnings
        fed = [paddle.static.data(each.name, each.shape, each.dtype) for each in capture.inputs]
        terms = capture.constants | {value: fed[position] for value, position in capture.arguments.items()}
        graph = tidy(capture.graph)
        control = Control(graph, Nodes(program, capture, graph, spelling, faults))
        program.finish(control.block(graph.body, Memory(program, terms)))
    return program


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
def _attributes_restored(target: Any) -> Iterator[None]:
    owner = getattr(target, "__self__", target)
    layers = owner.sublayers(include_self=True) if isinstance(owner, paddle.nn.Layer) else []
    tables = [table for layer in layers for table in paddle_static.attribute_tables(layer)]
    snapshots = [dict(table) for table in tables]
    held = [
        (table, name, old, old.copy()) for table in tables for name, old in table.items() if type(old) in (list, dict)
    ]
    try:
        yield
    finally:
        for table, name, old, contents in held:
            if table.get(name) is not old:  # a call filled it, and then put another in its place
                old.clear()
                (old.extend if type(old) is list else old.update)(contents)
        for table, snapshot in zip(tables, snapshots):
            table.update(snapshot)
            for added in table.keys() - snapshot.keys():
                del table[added]
