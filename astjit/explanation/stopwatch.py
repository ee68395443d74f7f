"""Timing a call as it runs: each moment is put down to the one activity that was under way.

Python is followed with `sys.settrace`, and native code reports its own steps. So the code that is timed is the code
that always runs, and the activities add up to the call.
"""

import inspect
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

from paddle.nn import Layer

from astjit.bridge import paddle_internals
from astjit.bridge.paddle_api import PADDLE_FOLDER
from astjit.explanation.profile import Part
from astjit.ir.graph import Node
from astjit.ops import effects
from astjit.runtime import kinds, variants
from astjit.runtime.recording.context import BASIC_LAYERS, OWN_FOLDER, current, is_library
from astjit.targets import steps
from astjit.targets.replay import writer

Tracer = Callable[[FrameType, str, Any], Any]
Starter = Callable[["Stopwatch", FrameType], Tracer | None]

_BACKWARD_PASSES = ("backward", "grad")
_NO_OPERATIONS = frozenset(
    {"__enter__", "__exit__", "in_profiler_mode", *(query.__name__ for query in paddle_internals.MODE_QUERIES)}
)


class Run(NamedTuple):
    """A variant at work on particular Layers. One variant serves all Layers that its guards cannot tell apart."""

    variant: variants.Variant
    layers: tuple[tuple[str, int], ...]  # the label and the id of each Layer among its arguments


class Activity(NamedTuple):
    """What is running, and for whom."""

    part: Part = Part.PYTHON
    work: Node | str | int | None = None  # a graph's call, the name of Paddle's function, or the id of a step
    line: tuple[str, int, str] | None = None  # the file, line and function at which the user's Python stands
    layer: int = 0  # the id of the innermost Layer whose method Python is in
    run: Run | None = None
    is_backward: bool = False


class Stopwatch:
    """Adds up the time of each activity on the calling thread, less the time that it takes itself."""

    def __init__(self, is_patient: bool) -> None:
        self.seconds: dict[Activity, float] = defaultdict(float)
        self.steps: dict[int, steps.Step] = {}  # by id, as equal steps may belong to different Layers
        self.layers: dict[int, Layer] = {}  # by id, outer ones first
        self.weights: dict[tuple[variants.Variant, int], dict[int, Any]] = {}  # by variant and position, then by id
        self.gave_up = False  # unless it is patient it does so at a recording, which tracing would slow down
        self._is_patient = is_patient
        self._thread = threading.get_ident()
        self._suspended: Any = None  # the trace function, while it is off
        self._stack = [Activity()]  # one for each frame that is followed
        self._now, self._since = self._stack[0], 0.0
        self._starters: dict[int, tuple[CodeType, Starter | None]] = {}

    def time(self, call: Callable[[], Any]) -> Any:
        """Make the call, and give its result."""
        outer, own = sys.gettrace(), self._on_call
        with steps.observing(self._on_step):
            self._since = perf_counter()
            sys.settrace(own)
            try:
                return call()
            finally:
                if sys.gettrace() in (own, None):  # or else the target has started a debugger
                    sys.settrace(outer)
                self._pause()

    def _pause(self) -> None:
        self.seconds[self._now] += perf_counter() - self._since

    def _resume(self, activity: Activity) -> None:
        self._now = activity
        self._since = perf_counter()

    def _on_step(self, step: steps.Step | None) -> None:
        if threading.get_ident() != self._thread or self.gave_up:
            return
        self._pause()
        activity = self._stack[-1]
        if step:
            self.steps[id(step)] = step
            activity = activity._replace(part=Part.PYTHON if step.kind == "python" else Part.NATIVE, work=id(step))
        if step and step.kind == "python":  # it makes many small calls, which tracing would slow down
            self._suspended = sys.gettrace()
            sys.settrace(None)
        elif self._suspended and not step:
            sys.settrace(self._suspended)
            self._suspended = None
        self._resume(activity)

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Tracer | None:
        if current.recorder and not self._is_patient:
            self._give_up(frame)
            return None
        code = frame.f_code
        known = self._starters.get(id(code)) or self._starters.setdefault(id(code), (code, self._starter(frame)))
        if (start := known[1]) is None:
            return None
        self._pause()
        tracer = start(self, frame)
        self._resume(self._stack[-1] if tracer else self._now)
        return tracer

    def _give_up(self, frame: FrameType | None) -> None:
        self.gave_up = True
        sys.settrace(None)
        while frame and frame.f_code is not Stopwatch.time.__code__:
            frame.f_trace, frame = None, frame.f_back

    def _starter(self, frame: FrameType) -> Starter | None:
        """The method that starts following a frame of this code, or None if its time is its caller's."""
        code, path = frame.f_code, frame.f_code.co_filename
        if variants.ITSELF in frame.f_globals:
            return Stopwatch._start_variant if code.co_name == "replay" else None
        if writer.NODES in frame.f_globals:
            return Stopwatch._start_graph
        is_rewritten = any(type(constant) is ModuleType for constant in code.co_consts)
        if is_rewritten or path.startswith(BASIC_LAYERS):
            return Stopwatch._start_source
        if path.startswith(PADDLE_FOLDER):
            is_wrapper = code.co_flags & inspect.CO_VARARGS and code.co_freevars and not code.co_argcount
            return None if is_wrapper or code.co_name in _NO_OPERATIONS else Stopwatch._start_paddle
        is_foreign = is_library(path) or path.startswith((OWN_FOLDER, "<string>")) or "-packages" in path
        return None if is_foreign else Stopwatch._start_source

    def _follow(self, first: Activity, at_line: Callable[[int], Activity]) -> Tracer:
        """Push a frame's activity, and give the tracer that keeps it up to date."""
        self._stack.append(first)
        return _Follower(self, at_line)

    def _start_source(self, frame: FrameType) -> Tracer | None:
        code, outer = frame.f_code, self._stack[-1]
        is_borrowed = is_library(code.co_filename)
        if is_borrowed and (outer.run or outer.part is not Part.PYTHON):
            return None
        first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        layer = self._note(first) if hasattr(type(first), code.co_name) else 0
        base = Activity(line=outer.line, layer=layer or outer.layer, is_backward=outer.is_backward)
        if is_borrowed and (code.co_name != "forward" or (outer.line and not is_library(outer.line[0]))):
            return self._follow(base, lambda line: base)
        return self._follow(base, lambda line: base._replace(line=(code.co_filename, line, code.co_name)))

    def _start_paddle(self, frame: FrameType) -> Tracer | None:
        outer, name = self._stack[-1], frame.f_code.co_name
        if outer.run or outer.part is not Part.PYTHON or self._now.part is Part.NATIVE:
            return None
        call = outer._replace(part=Part.PADDLE, work=name, is_backward=outer.is_backward or name in _BACKWARD_PASSES)
        frame.f_trace_lines = False
        return self._follow(call, lambda line: call)

    def _start_variant(self, frame: FrameType) -> Tracer:
        variant = frame.f_globals[variants.ITSELF]
        given = {slot.label: thing for slot, thing in zip(variant.guards.parameters, frame.f_locals["arguments"])}
        for label, thing in list(given.items()):  # a wrapper has its Layer among its `*args`
            given.update({f"{label}[{at}]": item for at, item in enumerate(thing[:4])} if type(thing) is tuple else {})
        layers = tuple((label, id(thing)) for label, thing in given.items() if self._note(thing))
        guards = self._stack[-1]._replace(part=Part.GUARDS, work=None, run=Run(variant, layers))
        rest = guards._replace(part=Part.PYTHON)

        def at_line(line: int) -> Activity:
            if line == variants.LINES_OF_GUARDS + 1:
                self._note_weights(variant, frame.f_locals["arguments"], frame.f_locals["loaded"])
            return guards if line <= variants.LINES_OF_GUARDS else rest

        return self._follow(guards, at_line)

    def _note_weights(self, variant: variants.Variant, arguments: Sequence[Any], loaded: Sequence[Any]) -> None:
        banks = arguments, loaded, variant.guards.constants
        for at, (((bank, position), _), value) in enumerate(variant.guards.inputs.items()):
            if value.is_weight:
                weight = banks[bank][position]
                self.weights.setdefault((variant, at), {})[id(weight)] = weight

    def _start_graph(self, frame: FrameType) -> Tracer:
        nodes, base = frame.f_globals[writer.NODES], self._stack[-1]

        def at_line(line: int) -> Activity:
            node = nodes.get(line)
            return base._replace(part=Part.PADDLE, work=node) if node and effects.is_recorded(node) else base

        return self._follow(base, at_line)

    def _note(self, thing: Any) -> int:
        """Remember a Layer, and give its id; or 0 for anything else."""
        return id(self.layers.setdefault(id(thing), thing)) if kinds.is_a(thing, Layer) else 0

    def move(self, at_line: Callable[[int], Activity], line: int | None) -> None:
        """The innermost frame has come to this line, or with None has been left."""
        self._pause()
        if line is None:
            self._stack.pop()
        else:
            self._stack[-1] = at_line(line)
        self._resume(self._stack[-1])


@dataclass
class _Follower:
    """The trace function of one frame."""

    stopwatch: Stopwatch
    at_line: Callable[[int], Activity]

    def __call__(self, frame: FrameType, event: str, _: Any) -> None:
        if event == "line":
            self.stopwatch.move(self.at_line, frame.f_lineno or 0)
        elif event == "return":
            frame.f_trace = None  # a generator's frame lives on
            self.stopwatch.move(self.at_line, None)
