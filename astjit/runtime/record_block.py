"""The `with` block around a region's statements: it starts a recorder, and turns what that found into a variant."""

from __future__ import annotations

import os
import sys
import threading
import types
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import paddle

from astjit.bridge import paddle_internals, paddle_setup
from astjit.ir.graph import Graph, TensorType, Value
from astjit.ir.rewrite import copy_graph
from astjit.passes.tidying import complete_blocks
from astjit.runtime import declared, events
from astjit.runtime.guards import Guards, Miss
from astjit.runtime.kinds import MISSING, UNBOUND, is_tensor
from astjit.runtime.models.dispatch import attempt
from astjit.runtime.recording.context import current, locals_of
from astjit.runtime.recording.ending import write_ending
from astjit.runtime.recording.position import Position
from astjit.runtime.recording.recorder import Recorder, Stop
from astjit.runtime.scouting import Scout, is_host_work
from astjit.runtime.variants import Variant
from astjit.runtime.verification import verify
from astjit.signals import is_interruption, raise_if_interruption

if TYPE_CHECKING:
    from astjit.runtime.regions import Region

MAX_FRUITLESS = 8  # recordings in a row, and one more for each join that would be lost


@dataclass(frozen=True)
class Outcome:
    """A recording that reached the end of its region on a new path."""

    variant: Variant
    replaces: Variant | None
    miss: Miss  # why the nearest variant did not fit
    siblings: int  # variants whose guards held, and whose graphs all exited
    position: Position  # with the statements to blame for a new variant


class RecordBlock:
    def __init__(self, region: Region, frame: types.FrameType, closure: tuple[Any, ...]) -> None:
        self.region = region
        self.frame = frame
        self.closure = closure  # a function over the cells that the region mentions, if there are any
        self.recorder: Recorder | None = None
        self.scout: Scout | None = None  # if this is the thread's outermost recording
        self.base: Variant | None = None  # the variant whose graph this recording follows
        self.base_inputs: dict[Value, Any] = {}  # for `verify`: its inputs, some of which this path may never read
        self.miss = Miss()
        self.siblings = 0
        self.thread = os.getpid(), threading.get_ident()

    def __enter__(self) -> tuple[Any, ...]:
        """Start recording, and give the region's named inputs back, with copies for the numbers that are symbolic."""
        region, holders = self.region, self._count_holders()
        named = self._read(region.plan.inputs)
        inputs, self.closure = named + self.closure, ()
        if current.recorder:  # reached from C code that a recording called
            current.recorder.abandon()
        region.owner.enter()
        region.resolve_conflicts(inputs)
        if not paddle.in_dynamic_mode() or paddle_setup.current().needs_eager:
            return named
        if not region.is_closed and not self._take_turn():
            current.is_waiting = True
            return named
        if not region.wants_recording():
            self.thread = 0, 0
            return named
        self._count_time = region.warm_up.start_recording()
        try:
            self.recorder = recorder = self._begin(inputs)
            recorder.outside.note_holders(holders)
        except RecursionError:  # the user's own recursion has used up the stack
            return named
        except Exception as error:
            raise_if_interruption(error)
            region.fault(error)
            return named
        try:
            current.recorder = recorder
            adopted = attempt(recorder, self._adopt, recorder, inputs)
        except BaseException:  # `__exit__` will not be called
            recorder.abandon()
            raise
        if (current.scout is None or current.scout.is_lost) and not region.options.full_graph:
            current.scout = self.scout = Scout(recorder)
        return named if adopted is MISSING else adopted

    def _read(self, names: tuple[str, ...]) -> tuple[Any, ...]:
        """What these variables of the region's frame hold."""
        variables = locals_of(self.frame) if names else {}
        return tuple([variables.get(name, UNBOUND) for name in names])

    def _count_holders(self) -> dict[int, int]:
        """How many references there are to each tensor among the region's inputs, by its id."""
        variables = {} if self.region.is_closed else locals_of(self.frame)
        names = [name for name in self.region.plan.inputs if is_tensor(variables.get(name))]
        ours = 2  # `variables`, and the argument of `getrefcount`
        return {id(variables[name]): sys.getrefcount(variables[name]) - ours for name in names}

    def _take_turn(self) -> bool:
        """Whether this thread may record. Beside another it would only repeat that one's work, or disturb it."""
        other, met_compiler, current.met_compiler = self.region.recording(), current.met_compiler, False
        if met_compiler:
            return False
        if other and other.thread[0] == self.thread[0] and other.thread != self.thread:
            return self.region.options.verify
        self.region.recording = weakref.ref(self)
        return True

    def _begin(self, inputs: tuple[Any, ...]) -> Recorder:
        region, verifies = self.region, self.region.options.verify
        misses = [(variant, variant.guards.examine(inputs)) for variant in region.variants]
        fitting = [(variant, miss) for variant, miss in misses if not miss.reasons]
        self.siblings = len(fitting)
        region.lessons.varied.update(region.recall.varied())
        if misses and not fitting:
            self.miss = min((miss for _, miss in misses), key=lambda miss: (miss.varied is None, len(miss.reasons)))
            region.lessons.varied.update(self.miss.varied or (), *(miss.lessons for _, miss in misses))
            reasons = "; ".join(self.miss.reasons[:3])
            region.last_miss = region.wrapped.spell(reasons) if region.wrapped else reasons
            events.emit(events.Event("recompiles", region.location, region.last_miss))
        # A graph is specialised by its examples, so a call with other sizes starts one of its own, unless what it lacks
        # is likely an arm or a count of rounds.
        for variant, miss in (
            () if region.starts_afresh else sorted(fitting, key=lambda pair: not pair[1].same_examples)
        ):
            if miss.same_examples or verifies or variant.recorded.targets():
                self.base, self.base_inputs = variant, miss.inputs if verifies else {}
                break
        region.starts_afresh = False
        self.random_state = paddle_internals.random_state() if verifies else None
        if self.base:
            guards, graph = self.base.guards.copy(), copy_graph(self.base.recorded)
        else:
            labels = [*region.plan.inputs, *["the closure"] * bool(region.plan.cells)]
            guards, graph = Guards.over(labels), Graph(name=region.location.function.strip("<>"))
        is_part, wrapped = region.owner.is_divided, region.wrapped.location if region.wrapped else None
        recorder = Recorder(self.frame, guards, graph, region.lessons, region.options, is_part=is_part, wrapped=wrapped)
        recorder.position.look_out_for(self.miss.culprit)
        recorder.changes.may_bind_cells(region.plan.rebinds)
        named = list(zip(region.plan.inputs, inputs))
        if not self.base:
            tensors = declared.tensors_among(named)
            recorder.declare(declared.carried_axes(tensors, region.lessons.shapes))
            region.lessons.shapes = {path: tensor.shape for path, tensor in tensors.items()}
        if region.options.dynamic:
            recorder.declare(declared.free_axes(named, region.options.dynamic))
            region.lessons.varied.update(declared.sizes_among(named, locals_of(self.frame)) if is_part else ())
        if self.base:
            recorder.sharing.inherit(self.base.hazards)
        return recorder

    def _adopt(self, recorder: Recorder, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        guards, count = recorder.guards, len(self.region.plan.inputs)
        guards.test(guards.constant(paddle_setup.current(), "Paddle's flags or functions"), paddle_setup.is_current)
        recorder.guard_query("the grad mode", paddle_internals.has_grad)
        recorder.guard_query("the default dtype", getattr, *paddle_internals.DEFAULT_DTYPE)
        if paddle_internals.HAS_DEVICES:
            recorder.guard_query("the device or the precision", paddle_internals.device_state)
        if self.region.plan.cells:
            recorder.changes.adopt_cells(inputs[count], guards.parameters[count])
        pairs = zip(inputs[:count], guards.parameters)
        return tuple(recorder.outside.adopt(thing, slot, replaceable=True) for thing, slot in pairs)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        recorder, current.is_waiting = self.recorder, False
        if recorder is None:
            return
        if self.scout:
            current.scout = None
        self.region.recordings += 1
        try:
            if error is None and recorder.stop is None:
                current.recorder = None
                if (made := attempt(recorder, self._finish, recorder)) is not MISSING:
                    self._hand_over(recorder, *made)
                    return
            recorder.abandon()
            assert recorder.stop is not None
            if error is not None and is_interruption(error):  # recording draws out the entry to a `no_grad` block
                paddle_internals.set_has_grad(recorder.grad_enabled)
            else:  # breaking off is the price of joins, and MAX_FRUITLESS bounds it
                self.region.charge(recorder, self.miss, is_extension=recorder.stop.keeps_graph)
            if recorder.stop.keeps_graph:
                self._keep_part(recorder)
            elif recorder.stop.error is None:
                if recorder.has_learnt:
                    self.region.discard(self.base)
                self._learn(recorder.stop)
            elif error is not recorder.stop.error:
                raise recorder.stop.error  # the user's handler swallowed it
        finally:
            recorder.retire()
            recorder.position.release()
            self._count_time()
            del self.frame
            self.thread = 0, 0  # a traceback may keep this block

    def _learn(self, stop: Stop) -> None:
        """Pass on why the recording ended early, and the host work that the rest of its call has met."""
        if current.scout and is_host_work(stop.diagnostic):
            current.scout.note(stop.diagnostic, stop.stack)
        self.region.learn(stop, self.scout.found if self.scout else {})

    def _finish(self, recorder: Recorder) -> tuple[Variant, int, list[Any]]:
        """The variant that holds this path, the path's index in it, and the real values of its results."""
        region, plan = self.region, self.region.plan
        outputs = self._read(plan.outputs)
        blame = [((region.function, max(lines, default=plan.lines.start)),) for lines in plan.bound_at]
        recorder.trace.require_sight()
        recorder.finish()
        ending = write_ending(recorder, list(zip(outputs, blame)))
        endings = list(self.base.endings) if self.base else []
        index = recorder.trace.finish(len(endings), tuple(ending.outputs)).index
        results = list(ending.outputs.values())
        if self.base and not recorder.trace.added:
            return self.base, index, results
        if index == len(endings):
            endings.append(ending.lines)
        return self._variant(recorder, endings), index, results

    def _keep_part(self, recorder: Recorder) -> None:
        """Keep the arms that a recording completed before it broke off. If there keep being none, change its joins."""
        region, graph, lessons = self.region, recorder.trace.graph, self.region.lessons
        if self.base and _complete_ends(graph) not in (0, _complete_ends(self.base.recorded)):
            variant = self._variant(recorder, self.base.endings)
            region.admit(Outcome(variant, self.base, self.miss, self.siblings, recorder.position))
            return
        lessons.fruitless += 1
        if lessons.fruitless >= MAX_FRUITLESS + len(graph.targets()):
            lessons.unrolled |= recorder.trace.blinded_at
            region.discard(self.base)

    def _variant(self, recorder: Recorder, endings: list[list[str]]) -> Variant:
        region, guards, graph = self.region, recorder.guards, recorder.trace.graph
        region.lessons.fruitless = 0
        graph.inputs = list(guards.inputs.values())
        if not any(isinstance(value.type, TensorType) and value.type.device != "numpy" for value in graph.inputs):
            # Eager tensors exist only in dynamic mode, so with one among the inputs this goes without saying.
            recorder.guard_query("dynamic mode", paddle.in_dynamic_mode)
        hazards, grad_enabled = recorder.sharing.hazards, recorder.grad_enabled
        # After a sibling's exit, only these examples can tell what to assume. A warm-up's were chosen for that.
        may_borrow = self.base.may_borrow if self.base else not (self.siblings or region.options.dynamic)
        return Variant(guards, graph, endings, hazards, grad_enabled, region, may_borrow)

    def _hand_over(self, recorder: Recorder, variant: Variant, index: int, results: list[Any]) -> None:
        region = self.region
        if region.options.verify:
            inputs = self.base_inputs | recorder.outside.inputs
            verify(variant, inputs, recorder.outside.originals, self.random_state, index, results)
        replaces = None if recorder.trace.diverged else self.base
        region.charge(recorder, self.miss, is_extension=replaces is not None and variant is not self.base)
        if variant is not self.base:
            region.admit(Outcome(variant, replaces, self.miss, self.siblings, recorder.position))
            if region.options.dynamic and variant in region.variants:
                variant.compile_ahead()
        elif not region.options.verify:
            region.retread(variant, self.siblings)


def _complete_ends(graph: Graph) -> int:
    """How many jumps and returns lie on paths that a run can take to their end."""
    complete = complete_blocks(graph)
    return sum(not block.children for block in complete) if graph.body in complete else 0
