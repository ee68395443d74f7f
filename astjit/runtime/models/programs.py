"""The model of a Layer from `paddle.jit.load`: its program is recorded as the Python that `astjit.load` would write."""

import importlib
import operator
import types
from typing import Any

from astjit import worker
from astjit.bridge.paddle_serving import HOLDERS, IS_EVALUATING, runs_program
from astjit.runtime.models.dispatch import Action, call, modelled, resolver
from astjit.runtime.recording.context import HostWork
from astjit.runtime.recording.recorder import Recorder

_translated = worker.once(lambda: importlib.import_module("astjit.loading.translated"))


def in_place_of(method: types.MethodType) -> types.MethodType | None:
    """The method in Python, if it runs a program that can be written so."""
    if not runs_program(method.__func__):
        return None
    function = _translated().stand_in(method.__self__, method.__name__)
    return function and types.MethodType(function, method.__self__)


@resolver
def _see_into(recorder: Recorder, function: Any) -> Any:
    return modelled(_run_program, function) if runs_program(function) else None


def _run_program(recorder: Recorder, function: Any, layer: Any, /, *inputs: Any) -> Action:
    if in_place_of(types.MethodType(function, layer)) is None:
        raise HostWork("AJ203", "a loaded model that is in training mode or has no Python runs in Paddle's executor")

    def action() -> Any:
        call(getattr, layer, IS_EVALUATING)  # read so that it is guarded
        holder = call(operator.getitem, call(getattr, layer, HOLDERS), function.__name__)
        return call(call(getattr, holder, _translated().STAND_IN), layer, *inputs)

    return action
