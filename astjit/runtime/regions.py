"""A region: a run of statements, its variants, and the recordings that make them."""

from __future__ import annotations

import sys
import threading
import types
from collections.abc import Callable
from typing import Any, Protocol

import paddle

from astjit.diagnostics import render
from astjit.diagnostics.diagnostic import Diagnostic, Location
from astjit.diagnostics.errors import GraphBreakError
from astjit.graph import paddle_internals
from astjit.graph.effects import is_call
from astjit.graph.ir import Graph, Jump, TensorType, Value
from astjit.graph.rewrite import copy_graph
from astjit.runtime import events
from astjit.runtime.guards import Guards, Miss, Slot
from astjit.runtime.kinds import MISSING, UNBOUND
from astjit.runtime.models.dispatch import attempt
from astjit.runtime.recording.context import FunctionKey, Stack, current, locals_of
from astjit.runtime.recording.recorder import Lessons, Options, Recorder
from astjit.runtime.variants import Ending, Variant
from astjit.runtime.verification import verify
from astjit.transformers.base import RegionPlan

MAX_VARIANTS = 64
MAX_PATHS = 12  # through the branches on data; past it, a branch becomes Python control between smaller regions
MAX_FAILURES = 64  # recordings in a row that end in the user's exception
PATIENCE = 3  # recordings with no operation, before the statements are left to Python
SMALL = 2  # operations; a region of no more does not repay many variants


class Owner(Protocol):
    """The place in the call tree that a region belongs to."""

    options: Options

    def keep_in_python(self, stack: Stack, reason: Diagnostic | None = None) -> None: ...

    def enter(self) -> None: ...


class Region:
    def __init__(self, owner: Owner, function: FunctionKey, plan: RegionPlan) -> None:
        self.owner = owner
        self.function = function
        self.plan = plan
        self.location = Location(function[0], plan.lines.start, function=function[2])
        self.variants: list[Variant] = []
        self.lessons = Lessons()
        self.replay: Callable[..., Any] = _no_variant
        self.is_closed = False  # no more recordings are made
        self.recordings = 0
        self.failures = 0
        self.starts_afresh = False  # the next recording does not follow an earlier graph
        self.last_miss = ""
        self.lock = threading.RLock()

    def record(self, *inputs: Any) -> Recording:
        return Recording(self, sys._getframe(1), inputs)

    def install(self, variant: Variant, replacing: Variant | None) -> None:
        with self.lock:
            self.variants = [variant, *(other for other in self.variants if other is not replacing)]
            if not self.owner.options.verify:
                self.replay = _first_that_fits([variant.replay for variant in self.variants])
        summary = f"variant {len(self.variants)}: {variant.operations} operations, {variant.guards.count} guards"
        events.emit(events.Event("variants", self.location, summary, variant=variant))

    def leave_to_python(self) -> None:
        self.is_closed = True
        for line in self.plan.lines:
            self.owner.keep_in_python(((self.function, line),))

    def fall_back(self, diagnostic: Diagnostic, cause: Exception | None = None) -> None:
        """A limit or a fault ends this region's recordings. Its variants go on serving."""
        if self.owner.options.full_graph:
            raise GraphBreakError(render.text(diagnostic)) from cause
        if not self.is_closed:
            self.is_closed = True
            events.warn(diagnostic)

    def fault(self, error: Exception) -> None:
        self.fall_back(Diagnostic("AJ901", f"internal fault while compiling: {error!r}", self.location), error)


def _no_variant(*inputs: Any) -> None:
    return None


def _first_that_fits(replays: list[Callable[..., Any]]) -> Callable[..., Any]:
    if len(replays) == 1:
        return replays[0]

    def replay(*inputs: Any) -> Any:
        nonlocal replays
        order = replays
        for index, candidate in enumerate(order):
            if (outcome := candidate(*inputs)) is not None:
                if index:
                    replays = [candidate, *order[:index], *order[index + 1 :]]
                return outcome
        return None

    return replay


class Recording:
    """The `with` block around a region's statements."""

    def __init__(self, region: Region, frame: types.FrameType, inputs: tuple[Any, ...]) -> None:
        self.region = region
        self.options = region.owner.options
        self.frame = frame
        self.inputs = inputs
        self.recorder: Recorder | None = None
        self.base: Variant | None = None  # the variant whose graph this one follows
        self.base_inputs: dict[Value, Any] = {}  # its inputs, some of which this path may never read
        self.culprit = ""
        self.siblings = 0  # variants whose guards hold, and whose graphs all exited

    def __enter__(self) -> tuple[Any, ...]:
        region, inputs = self.region, self.inputs
        named = inputs[: len(region.plan.inputs)]
        if current.recorder:  # reached from C code that a recording called
            current.recorder.abandon()
        region.owner.enter()
        if region.is_closed or not paddle.in_dynamic_mode():
            return named
        try:
            self.recorder = recorder = self._begin()
        except RecursionError:
            return named
        except Exception as error:
            region.fault(error)
            return named
        current.recorder = recorder
        adopted = attempt(recorder, self._adopt_inputs, recorder)
        self.inputs = ()
        return named if adopted is MISSING else adopted

    def _begin(self) -> Recorder:
        region = self.region
        misses = [(variant, variant.examine(*self.inputs)) for variant in region.variants]
        fitting = [(variant, miss) for variant, miss in misses if not miss.reasons]
        self.siblings = len(fitting)
        if misses and not fitting:
            nearest = min((miss for _, miss in misses), key=lambda miss: (miss.varied is None, len(miss.reasons)))
            region.lessons.varied.update(nearest.varied or ())
            self.culprit = nearest.culprit
            region.last_miss = "; ".join(nearest.reasons[:3])
            events.emit(events.Event("recompiles", region.location, region.last_miss))
        # A graph is specialised by its examples, so a call with other sizes starts its own.
        any_examples = self.options.verify
        if not region.starts_afresh:
            self.base, miss = next((pair for pair in fitting if pair[1].same_examples or any_examples), (None, Miss()))
            self.base_inputs = miss.inputs if any_examples else {}
        region.starts_afresh = False
        self.random_state = paddle_internals.random_state() if self.options.verify else None
        if self.base:
            guards, graph = self.base.guards.copy(), copy_graph(self.base.graph)
        else:
            labels = [*region.plan.inputs, *["the closure"] * region.plan.shares_cells]
            guards, graph = Guards.over(labels), Graph(name=region.function[2].strip("<>"))
        return Recorder(self.frame, guards, graph, region.lessons, self.options)

    def _adopt_inputs(self, recorder: Recorder) -> tuple[Any, ...]:
        guards, count = recorder.guards, len(self.region.plan.inputs)
        mode = guards.load(f"{guards.literal(paddle_internals.has_grad)}()", "the grad mode")
        guards.test_same(mode, recorder.grad_enabled)
        holder, name = paddle_internals.DEFAULT_DTYPE
        default = guards.load(f"{guards.literal(holder)}.{name}", "the default dtype")
        guards.test(f"{default.name} == {guards.literal(getattr(holder, name))}", default)
        if paddle_internals.HAS_DEVICES:
            recorder.guard_query("the device or the precision", paddle_internals.device_state)
        if self.region.plan.shares_cells:
            recorder.adopt_cells(self.inputs[count], guards.parameters[count])
        pairs = zip(self.inputs[:count], guards.parameters)
        return tuple(recorder.outside.adopt(thing, slot, replaceable=True) for thing, slot in pairs)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        recorder, region = self.recorder, self.region
        if recorder is None:
            return
        region.recordings += 1
        try:
            if error is None and recorder.stop is None:
                current.recorder = None
                made = attempt(recorder, self._finish, recorder)
                if made is not MISSING:
                    self._keep(recorder, *made)
                    return
            recorder.abandon()
            self._learn(recorder, error)
        finally:
            recorder.release()
            del self.frame, recorder.frame

    def _learn(self, recorder: Recorder, error: BaseException | None) -> None:
        region, stop = self.region, recorder.stop
        assert stop is not None
        if stop.error:
            if error is not stop.error:
                raise stop.error  # the user's handler swallowed it
        elif stop.diagnostic is None:
            region.failures += 1
            region.is_closed |= region.failures > MAX_FAILURES and not self.options.full_graph
        elif stop.diagnostic.code in ("AJ303", "AJ901"):
            region.fall_back(stop.diagnostic)
        else:
            if stop.diagnostic.code == "AJ302":
                events.warn(stop.diagnostic)
            region.is_closed = True
            region.owner.keep_in_python(stop.stack, stop.diagnostic)

    def _finish(self, recorder: Recorder) -> tuple[Variant | None, int, list[Any]]:
        """The variant that holds this path, or None if the base did already; the path's index; its real results."""
        region, plan, guards = self.region, self.region.plan, recorder.guards
        variables = locals_of(self.frame) if plan.outputs else {}
        blame = [((region.function, max(lines, default=plan.lines.start)),) for lines in plan.bound_at]
        epilogue = recorder.epilogue([(variables.get(name, UNBOUND), at) for name, at in zip(plan.outputs, blame)])
        endings = list(self.base.endings) if self.base else []
        ending = Ending(len(epilogue.outputs), tuple(epilogue.lines))
        end = recorder.trace.finish(len(endings), tuple(epilogue.outputs))
        if end.index == len(endings):
            endings.append(ending)
        results = list(epilogue.outputs.values())
        if self.base and not recorder.trace.added:
            return None, end.index, results
        graph = recorder.trace.graph
        graph.inputs = list(guards.inputs.values())
        if not any(isinstance(value.type, TensorType) and value.type.device != "numpy" for value in graph.inputs):
            guards.test(f"{guards.literal(paddle.in_dynamic_mode)}()", Slot("None", "dynamic mode"))
        options = {"options": self.options, "location": region.location, "on_fault": region.fault}
        return Variant(guards, graph, endings, grad_enabled=recorder.grad_enabled, **options), end.index, results  # type: ignore[arg-type]

    def _keep(self, recorder: Recorder, variant: Variant | None, index: int, results: list[Any]) -> None:
        region = self.region
        if self.options.verify:
            inputs = self.base_inputs | recorder.outside.inputs
            verify(variant or self.base, inputs, recorder.originals, self.random_state, index, results)  # type: ignore[arg-type]
        if variant is None:
            # The graph has this path, so the compiled run left it on an assumption of its own.
            region.starts_afresh = not self.options.verify
            return
        region.failures = 0
        if not self._is_not_worth_keeping(recorder, variant):
            region.install(variant, None if recorder.trace.diverged else self.base)

    def _is_not_worth_keeping(self, recorder: Recorder, variant: Variant) -> bool:
        region, may_give_up = self.region, not self.options.full_graph
        if not region.variants and not any(map(is_call, variant.graph.nodes())):
            if may_give_up and region.recordings >= PATIENCE:
                region.leave_to_python()
            return True
        paths = max(len(variant.endings) + _jumps(variant.graph), self.siblings + 1)
        branch = (recorder.fork or recorder.first_branch) if paths > MAX_PATHS else None
        if len(region.variants) >= MAX_PATHS:  # a loop over a list that keeps changing its length is such a branch too
            branch = branch or recorder.iterated.get(self.culprit)
        if branch:
            region.is_closed = True
            region.owner.keep_in_python(branch)
            return True
        if self.base is None and len(region.variants) >= MAX_VARIANTS // 8 and may_give_up and not self.options.verify:
            if all(other.operations <= SMALL for other in (variant, *region.variants)):
                region.leave_to_python()
                return True
        if len(region.variants) >= MAX_VARIANTS and (self.base is None or recorder.trace.diverged):
            cause = region.last_miss if not self.siblings else "a size or a number that it needs as a constant changed"
            message = f"this region has {MAX_VARIANTS} variants, and runs as Python when none fits: {cause}"
            region.fall_back(Diagnostic("AJ301", message, region.location))
            return True
        return False


def _jumps(graph: Graph) -> int:
    return sum(isinstance(block.end, Jump) for block in graph.blocks())
