"""The recorder: the state of one recording, and the ways in which it ends."""

from __future__ import annotations

import functools
import threading
import types
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from astjit.bridge import paddle_internals
from astjit.diagnostics import render
from astjit.diagnostics.diagnostic import Diagnostic, Location
from astjit.diagnostics.errors import AstjitError, GraphBreakError
from astjit.ir.graph import Graph, Node, Value
from astjit.ops import effects
from astjit.runtime import kinds
from astjit.runtime.guards import Guards, Slot, Varied
from astjit.runtime.recording.arrays import OwnArrays
from astjit.runtime.recording.context import (
    FunctionKey,
    GiveUp,
    HostWork,
    Stack,
    current,
    frames,
    location_of,
    stack_from,
)
from astjit.runtime.recording.journal import Effect, Epilogue, store_cell, store_global
from astjit.runtime.recording.outside import Outside
from astjit.runtime.recording.sharing import THREADS, is_alone
from astjit.runtime.recording.trace import Trace
from astjit.runtime.recording.values import Values
from astjit.targets import checks

MAX_OPERATIONS = 50_000

LoopKey = tuple[FunctionKey, int]


@dataclass(frozen=True)
class Options:
    full_graph: bool = False
    freeze: bool = False
    verify: bool = False


@dataclass
class Lessons:
    """What a region's earlier recordings learned about it."""

    varied: set[Varied] = field(default_factory=set)
    unrolled: set[LoopKey] = field(default_factory=set)  # loops whose rounds proved to differ


@dataclass(frozen=True)
class Stop:
    """Why a recording ended early. With no diagnostic nothing is to blame, and the next call may try again."""

    stack: Stack = ()
    diagnostic: Diagnostic | None = None
    error: AstjitError | None = None  # what it raised under `full_graph=True`
    control: tuple[Stack, ...] = ()  # statements that must become Python control


class Recorder:
    folds_arrays = False  # export does, so arrays may meet tensors in operators, and its own may be written
    may_divide = True  # export has no Python to leave a statement to

    def __init__(
        self, frame: types.FrameType, guards: Guards, graph: Graph, lessons: Lessons, options: Options
    ) -> None:
        self.frame = frame
        self.guards = guards
        self.lessons = lessons
        self.options = options
        self.trace = Trace(graph)
        self.values = Values()
        self.arrays = OwnArrays(self.values)
        self.outside = Outside(
            guards, self.values, lessons.varied, options.freeze, functools.partial(stack_from, frame)
        )
        self.outside.sharing.is_watchful = self.may_divide
        self.grad_enabled = paddle_internals.has_grad()
        self.is_part = False  # of a function that was divided
        self.stop: Stop | None = None
        self.exit: tuple[str, Any, Stack] = ("next", None, ())

        self.class_attributes: dict[tuple[int, str, type | None], Any] = {}  # found and guarded, by the class's id
        self.effects: list[Effect] = []
        self.cells: dict[int, tuple[types.CellType, str, Any, Stack]] = {}  # outside cells, with what they held
        self.rebound: set[str] = set()  # the closure variables that recorded code may bind
        self.globals_written: dict[tuple[int, str], tuple[dict[str, Any], Any, Stack]] = {}  # likewise
        self.protected: set[tuple[FunctionKey, int, int]] = set()  # the lines of `try` statements
        self.handlers = 0  # how many of those were entered that have an `except`
        self.watchful: dict[int, Stack] = {}  # the open `with` statements that would react to an exception
        self.mutated: list[int | None] = []  # ids, in order; None stands for any outside state

        # Objects that the recording made, by id.
        self.instances: dict[int, Any] = {}
        self.ranges: dict[int, tuple[Any, ...]] = {}  # each range with symbolic bounds, and those
        self.sized: dict[int, tuple[Any, Any]] = {}  # each `Tensor.size`, and its tensor
        self.cleaning_up: set[FunctionKey] = set()  # generator functions with a `try` or a `with`
        self.suspended: weakref.WeakKeyDictionary[Any, Stack] = weakref.WeakKeyDictionary()  # their generators
        self.hashed: dict[int, Any] = {}  # outside objects that served as keys

        self.origins: dict[Value, frozenset[Any]] = {}  # "data" for what depends on tensors' contents; loops' keys
        self.constants: set[Value] = set()  # tensors and arrays computed from constants alone
        self.shares_input: set[Value] = set()  # views of outside tensors
        self.originals: dict[Value, tuple[Any, Any]] = {}  # under `verify`, each input and what it held before a write
        self.loops: dict[tuple[int, int], Any] = {}
        self.decisions_made = 0  # of any kind
        self.branches = 0
        self.first_branch: Stack | None = None
        self.iterated: dict[str, Stack] = {}  # where each outside sequence was first looped over, by its label
        self.first_pin: Stack | None = None
        self.fork: Stack | None = None  # where it opened a new arm

    def stack(self) -> Stack:
        return stack_from(self.frame)

    def location(self) -> Location:
        return location_of(self.stack())

    # Building the graph

    def value_of(self, tensor: Any) -> Value:
        if (value := self.values.get(tensor)) is not None:
            return value
        if entry := self.outside.entry(tensor):
            self.shares_input.add(value := self.outside.tensor(entry))
            return value
        raise HostWork("AJ207", "a tensor comes from a place that cannot be guarded")

    def add(self, node: Node) -> Node:
        if self.trace.added > MAX_OPERATIONS:
            raise HostWork("AJ303", f"one recording has over {MAX_OPERATIONS:,} operations")
        stack = self.stack()
        if effects.is_call(node):
            self._require_unprotected(stack)
            self.outside.sharing.operation(node, not self.shares_input.isdisjoint(node.writes))
        node.location = location_of(stack)
        node.grad_enabled = paddle_internals.has_grad()
        return self.trace.add(node)

    def _require_unprotected(self, stack: Stack) -> None:
        """An interrupted graph leaves its region at once, past the handlers that stand in it."""
        if self.watchful:
            raise GiveUp(self.watchful.values())
        for function, first, last in self.protected:
            for depth, (key, line) in enumerate(stack):
                if key == function and first <= line <= last:
                    raise GiveUp([(*stack[:depth], (key, first))])

    def expect(self, subject: Value, outcome: Any) -> None:
        stack = self.stack()
        self.decisions_made += subject not in self.trace.known
        if "data" in self.origins.get(subject, ()):
            self.branches += 1
            self.outside.sharing.branch()
            self.first_branch = self.first_branch or stack
        if self.trace.expect(subject, outcome, location_of(stack)):
            self.fork = self.fork or stack

    def decide(self, subject: Value, outcome: Any) -> Any:
        """The truth value that the user's code goes on with. Export steers it, to record the other arm."""
        self.expect(subject, bool(outcome))
        return outcome

    def stand_in(self, function: Any) -> Any:
        """What is called in a function's place, before any model of it. Only export has such calls."""
        return None

    # Effects

    def defer(self, function: Callable[..., Any], *args: Any) -> None:
        self.effects.append(Effect(function, args, self.stack()))
        self.mutated.append(None)

    def guard_query(self, label: str, function: Callable[..., Any], *args: Any) -> Any:
        """Guard the answer of a function that only reads the state of the process."""
        answer = function(*args)
        self.guards.test(self.guards.load(label, function, *args), checks.equals, answer)
        return answer

    def adopt_cells(self, function: types.FunctionType, slot: Slot) -> None:
        """Guard what an outside function closes over. Whatever is written there is found at the end."""
        for index, (name, cell) in enumerate(zip(function.__code__.co_freevars, function.__closure__ or ())):
            holder = self.guards.cell(slot, index, name)
            self.outside.adopt(cell, holder)
            if id(cell) not in self.cells:
                found = kinds.cell_contents(cell)
                read = (kinds.cell_contents, holder) if found is kinds.MISSING else (getattr, holder, "cell_contents")
                adopted = self.outside.adopt(found, self.guards.load(name, *read), replaceable=True)
                if adopted is not found and kinds.cell_contents(cell) is found:
                    cell.cell_contents = adopted
                self.cells[id(cell)] = cell, name, adopted, self.stack()
                self.outside.entries[id(cell)].read.add("cell_contents")

    def pause(self) -> None:
        """Let plain Python run. If the region ends before `resume`, the recording counts as given up."""
        self.stop, current.recorder, current.is_waiting = Stop(), None, True

    def resume(self) -> None:
        self.stop, current.recorder, current.is_waiting = None, self, False

    # Ending

    def abandon(self, error: Exception | None = None) -> None:
        """Let the call go on as plain Python. `error` is the host work or the fault that ends the recording."""
        if self.stop is None:
            self.stop = self._explain(error) if error else Stop()
            self.release()
        if error and self.stop.error:
            raise self.stop.error from (None if isinstance(error, HostWork) else error)

    def _explain(self, error: Exception) -> Stop:
        if isinstance(error, GiveUp):
            return Stop(control=error.control)
        if isinstance(error, RecursionError):  # the user's own recursion has used up the stack
            return Stop()
        if self.frame not in frames():  # a signal handler raised just as the region ended, and left this recorder on
            return Stop()
        if isinstance(error, HostWork):
            stack, code, message = error.stack or self.stack(), error.code, str(error)
        else:
            stack, code, message = self.stack(), "AJ901", f"internal fault while recording: {error!r}"
        diagnostic = Diagnostic(code, message, location_of(stack))
        # That an object cannot pass from one region to the next is the division's doing, not the program's.
        is_refused = self.options.full_graph and not (self.is_part and code == "AJ207")
        return Stop(stack, diagnostic, GraphBreakError(render.text(diagnostic)) if is_refused else None)

    def release(self) -> None:
        """Drop the user's objects, whose finalizers must not wait for us."""
        if current.recorder is self:
            current.recorder = None
        self.exit = ("next", None, ())
        outside = self.outside
        tables: list[Any] = [self.values, outside.entries, outside.globals, outside.adopted, outside.inputs]
        tables += [self.effects, self.cells, self.globals_written, self.instances, self.sized, self.hashed, self.loops]
        for table in (*tables, self.class_attributes):
            table.clear()

    def epilogue(self, outputs: Sequence[tuple[Any, Stack]]) -> Epilogue:
        """Finish the guards, and write what a compiled run does after its graph."""
        for generator, stack in self.suspended.items():
            if generator.gi_frame is not None:
                raise HostWork("AJ207", "a generator is left half way, and will clean up after the graph", stack)
        self.outside.require_undisturbed()
        self._defer_bindings()
        self._guard_threads()
        if paddle_internals.has_grad() != self.grad_enabled:
            self.defer(paddle_internals.set_has_grad, not self.grad_enabled)
        self.outside.guard_writes_are_unseen()
        self.outside.guard_distinct(self.hashed.values())

        # What is stored only in a container that nobody can reach any more need not leave the graph.
        dropped = {id(entry.thing): entry for entry in self.outside.dropped()}
        epilogue = self._write_epilogue(outputs, dropped)
        if not epilogue.mentioned.isdisjoint(dropped):
            return self._write_epilogue(outputs, ())
        for entry in dropped.values():
            self.outside.guard_unshared(entry)
        return epilogue

    def _defer_bindings(self) -> None:
        """Closure variables and globals are bound by Python itself, so they are compared with what they held."""
        stored_into = {id(effect.args[0]) for effect in self.effects}
        for cell, name, before, stack in self.cells.values():
            if (now := kinds.cell_contents(cell)) is not before:
                if name not in self.rebound and not self.outside.entries[id(cell)].written:
                    raise GiveUp  # another thread's doing
                self.outside.will_write(cell, "cell_contents")
                self.effects.append(Effect(store_cell, (cell, now), stack))
        for (_, name), (namespace, before, stack) in self.globals_written.items():
            now = namespace.get(name, kinds.MISSING)
            if now is not before or id(namespace) in stored_into:
                self.effects.append(Effect(store_global, (namespace, name, now), stack))

    def _guard_threads(self) -> None:
        hazards = self.outside.sharing.hazards
        if hazards.updates:
            self.guards.test_same(self.guards.load(THREADS, is_alone), True)
        if hazards.exclusive:
            self.guard_query(THREADS, threading.get_ident)

    def _write_epilogue(self, outputs: Sequence[tuple[Any, Stack]], dropped: Collection[int]) -> Epilogue:
        epilogue = Epilogue(self)
        kind, value, stack = self.exit
        results = [epilogue.build(thing, blame) for thing, blame in [(value, stack), *outputs]]
        for effect in self.effects:
            if id(effect.args[0]) not in dropped:
                epilogue.perform(effect)
        epilogue.lines.append(f"return {kind!r}, {results[0]}, ({' '.join(f'{name},' for name in results[1:])})")
        return epilogue
