"""Recording a whole call, over several examples, as one graph. This is what `export` starts from."""

import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import paddle

from astjit.diagnostics.errors import ExportError, GraphBreakError
from astjit.graph.ir import Graph, Value
from astjit.runtime import hooks, kinds
from astjit.runtime.guards import Guards
from astjit.runtime.models.dispatch import attempt, call
from astjit.runtime.recording.context import current
from astjit.runtime.recording.recorder import Lessons, Options, Recorder

_ATTEMPTS = 8  # each teaches something new about a loop


@dataclass(frozen=True)
class Capture:
    """Each Return of the graph gives the tensors of the result, in the order of `paddle.utils.flatten`.

    An arm that no example took is an `expect` node, with the user's line. A loop on data is a `Loop` from its first
    round, unless a name that it carries is unbound until then.
    """

    graph: Graph
    arguments: list[Value]  # the inputs for the tensors of an example, in the same order
    constants: dict[Value, Any]  # every other input, with the weight, tensor or array that it stands for


def capture(target: Any, examples: Sequence[tuple[Any, ...]], dynamic: Mapping[int, Collection[int]]) -> Capture:
    """`dynamic` maps the position of a tensor among an example's tensors to its axes that vary.

    The target really runs, without gradients, a few times on copies of each example. Raises `ExportError` for host
    work, and for Python state or arguments that differ between the calls.
    """
    lessons = Lessons()
    with paddle.no_grad():
        for example in examples:  # what a first call caches is no change of state
            target(*_copied(example))
        for _ in range(_ATTEMPTS):
            if captured := _capture(target, examples, dynamic, lessons):
                return captured
    raise ExportError("the loops of this call take no steady form")


def _capture(
    target: Any, examples: Sequence[tuple[Any, ...]], dynamic: Mapping[int, Collection[int]], lessons: Lessons
) -> Capture | None:
    guards, graph = Guards.over(["the target", "the arguments"]), Graph()
    inputs: dict[Value, Any] = {}
    rolled, known = set(lessons.rolled), repr(lessons)
    for index, example in enumerate(map(_copied, examples)):
        _require_same_state(guards, target, example)
        recorder = Recorder(sys._getframe(), guards, graph, lessons, Options(full_graph=True))
        recorder.rolled_at_once = rolled
        recorder.outside.free_axes = {id(tensor): dynamic.get(n, ()) for n, tensor in enumerate(_tensors(example))}
        try:
            arguments = _record(recorder, target, example, index)
            inputs |= recorder.outside.inputs
        except GraphBreakError as error:
            raise ExportError(str(error)) from None
        finally:
            recorder.release()
        if arguments is None or repr(lessons) != known:
            return None
        if recorder.trace.diverged:
            raise ExportError(f"example {index} runs other operations than an earlier one, on no branch of a tensor")
    _require_same_state(guards, target, _copied(examples[0]))
    graph.inputs = list(guards.inputs.values())
    assert arguments is not None
    return Capture(graph, arguments, {value: thing for value, thing in inputs.items() if value not in arguments})


def _record(recorder: Recorder, target: Any, example: tuple[Any, ...], index: int) -> list[Value] | None:
    for thing, slot in zip((target, example), recorder.guards.parameters):
        attempt(recorder, recorder.outside.adopt, thing, slot)
    attempt(recorder, hooks.expand_deeply, recorder, example, ())
    arguments = attempt(recorder, list, map(recorder.value_of, _tensors(example)))
    current.recorder = recorder
    result = call(target, *example)
    current.recorder = None
    if recorder.stop is not None:
        if recorder.stop.error:
            raise recorder.stop.error
        return None
    recorder.trace.finish(index, attempt(recorder, tuple, map(recorder.value_of, _tensors(result))))
    return arguments


def _require_same_state(guards: Guards, target: Any, example: tuple[Any, ...]) -> None:
    if reasons := guards.examiner()(target, example).reasons:
        raise ExportError(f"{reasons[0]} between two calls, and an exported model would freeze it")


def _tensors(structure: Any) -> list[Any]:
    return [leaf for leaf in paddle.utils.flatten(structure) if kinds.is_tensor(leaf)]


def _copied(example: tuple[Any, ...]) -> Any:
    return paddle.utils.map_structure(lambda leaf: leaf.detach().clone() if kinds.is_tensor(leaf) else leaf, example)
