"""The recorder: the parts of one recording, how it adds to the graph, and the ways in which it ends."""

import gc
import threading
import types
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from astjit import collector
from astjit.bridge import paddle_internals
from astjit.diagnostics import render
from astjit.diagnostics.diagnostic import Diagnostic, Location
from astjit.diagnostics.errors import AstjitError, GraphBreakError
from astjit.ir.graph import Graph, Node, Value
from astjit.ops import effects
from astjit.runtime import kinds
from astjit.runtime.guards import Guards, Varied
from astjit.runtime.recording.arrays import OwnArrays
from astjit.runtime.recording.changes import Changes
from astjit.runtime.recording.classes import Classes
from astjit.runtime.recording.context import (
    RECORDERS,
    BreakOff,
    GiveUp,
    HostWork,
    Site,
    Stack,
    current,
    frames,
    locals_of,
)
from astjit.runtime.recording.forks import Forks
from astjit.runtime.recording.gathering import Gathering
from astjit.runtime.recording.handlers import Handlers
from astjit.runtime.recording.lineage import Lineage
from astjit.runtime.recording.outside import Outside
from astjit.runtime.recording.position import Decision, Position, location_of
from astjit.runtime.recording.sharing import THREADS, Sharing, is_alone
from astjit.runtime.recording.trace import Trace
from astjit.runtime.recording.values import OwnObjects, Values
from astjit.targets import checks

MAX_OPERATIONS = 50_000
MAX_REPEATS = 1_000  # operations from one line on one call path; past it, an unrolled loop compiles for many seconds
MAX_REPEATS_ON_DEMAND = 4_000  # where all must be compiled, however little it repays
FREE_STEPS = 40_000  # of Python that a recording follows with no operation to show for them
STEPS_FOR_AN_OPERATION = 1_000
_OURS = f"{__package__}."


@dataclass(frozen=True)
class Options:
    full_graph: bool = False
    freeze: bool = False
    verify: bool = False
    dynamic: bool | Mapping[str, tuple[int, ...]] = False
    precision: str = "float32"

    @property
    def is_thrifty(self) -> bool:
        """Whether code that does not repay compiling is left to Python."""
        return not (self.full_graph or self.verify)


@dataclass
class Lessons:
    """What a region's earlier recordings learned about it."""

    varied: set[Varied] = field(default_factory=set)
    unrolled: set[Site] = field(default_factory=set)  # those whose rounds, arms or lengths must each be a path
    widened: set[Site | str] = field(default_factory=set)  # joins whose sizes differ, and "numbers" or "lists" at any
    shapes: dict[Any, list[int]] = field(default_factory=dict)  # of the tensors among its inputs, the last time
    fruitless: int = 0  # how many recordings in a row broke off with nothing new


@dataclass(frozen=True)
class Stop:
    """Why a recording ended early. With no diagnostic nothing is to blame, and the next call may try again."""

    stack: Stack = ()
    diagnostic: Diagnostic | None = None
    error: AstjitError | None = None  # what it raised under `full_graph=True`
    control: tuple[Stack, ...] = ()  # statements that must become Python control
    why: str = ""  # they must
    keeps_graph: bool = False  # what it added is right, though the path is not complete


class Recorder:
    """One recording. Other modules may read its parts, and change them only through methods."""

    folds_arrays = False  # export does, so arrays may meet tensors in operators, and its own may be written
    may_divide = True  # export has no Python to leave a statement to

    def __init__(
        self,
        frame: types.FrameType,
        guards: Guards,
        graph: Graph,
        lessons: Lessons,
        options: Options,
        *,
        is_part: bool = False,  # of a function that was divided
        wrapped: Location | None = None,  # the function that the region's own wraps
        free_axes: Mapping[int, Collection[int]] | None = None,
    ) -> None:
        RECORDERS.add(weakref.ref(self, RECORDERS.discard))
        self.options = options
        self.grad_enabled = paddle_internals.has_grad()  # on entry
        self.stop: Stop | None = None
        self.steps = 0  # pieces of bookkeeping, by which a recording is priced

        self.position = position = Position(frame)  # where it stands in the user's code
        self.values = values = Values()  # the Value of each tensor, array and symbolic number
        self.trace = Trace(graph, values.get)  # where it stands in the graph
        self.lineage = Lineage()  # what each Value depends on
        self.arrays = OwnArrays(values)  # which arrays share memory
        self.made = OwnObjects()  # the other objects that it made
        self.guards = guards
        self.sharing = Sharing(position.stack, self.may_divide)  # what other threads could disturb
        self.handlers = Handlers()  # what would react to an interruption
        self.outside = Outside(guards, values, self.sharing, position, lessons.varied, options.freeze, free_axes or {})
        self.classes = Classes(self.outside, self.made)  # what it found in classes
        self.changes = Changes(self.outside, position.stack)  # what it changed

        self._most_steps = FREE_STEPS
        self._repeats: Counter[Stack] = Counter()
        self._most_repeats = MAX_REPEATS if options.is_thrifty else MAX_REPEATS_ON_DEMAND
        self.forks = Forks()  # where its arms may meet others
        self.gathering = Gathering()  # the lists that its loops fill
        self.lessons = lessons
        self.has_learnt = False  # something that the graph which it follows is at odds with

        self._restore_collector = collector.relax()
        self._is_part = is_part
        self._wrapped = wrapped
        self._cycles: dict[tuple[int, int], Any] = {}

    def declare(self, axes: Mapping[int, Iterable[int]]) -> None:
        """Let these axes vary, of the outside tensors with these ids, though they have not been seen to."""
        self.outside.declared_axes.update(axes)

    # Building the graph

    def value_of(self, tensor: Any) -> Value:
        """The Value of a tensor or an array. One from outside becomes an input."""
        if (value := self.values.get(tensor)) is not None:
            return value
        if entry := self.outside.entry(tensor):
            self.lineage.note_input(value := self.outside.tensor(entry))
            return value
        raise HostWork("AJ207", "a tensor comes from a place that cannot be guarded")

    def add(self, node: Node) -> Node:
        """Add a node, and give the one to go on with: an earlier recording may have left an equal one."""
        if self.trace.added > MAX_OPERATIONS:
            raise HostWork("AJ303", f"one recording has over {MAX_OPERATIONS:,} operations")
        stack = self.position.stack()
        if effects.is_call(node):
            self._count_operation(stack)
            self.handlers.require_none(stack)
            self.sharing.operation(node, self.lineage.shares_input(*node.writes))
        node.location = self.position.origin(stack)
        node.grad_enabled = paddle_internals.has_grad()
        return self.trace.add(node)

    def _count_operation(self, stack: Stack) -> None:
        self._most_steps += STEPS_FOR_AN_OPERATION
        self._repeats[stack] += not self.trace.is_on_known_path  # a loop in the graph goes over the same nodes again
        if self._repeats[stack] > self._most_repeats and self.may_divide:
            raise HostWork("AJ303", f"a loop unrolls this line into over {self._most_repeats:,} operations")

    def take_step(self) -> None:
        """Count a piece of bookkeeping, and give up on code that is nearly all Python."""
        self.steps += 1
        if self.steps > self._most_steps and self.options.is_thrifty and self.may_divide:
            raise GiveUp(
                [self.position.stack()], "it has too much Python and too little tensor work to repay recording"
            )

    def rebind(self, tensor: Any, op: str, result: Value) -> None:
        """Make a tensor stand for the result of `op` on itself."""
        old = self.value_of(tensor)
        new = self.add(Node(op, (old,), {}, result)).result
        self.values.bind(tensor, new)
        self.lineage.note_view(new, old)

    def expect(self, subject: Value, outcome: Any) -> None:
        """Make the graph exit, or take another arm, unless the scalar comes out so."""
        if is_from_data := self.lineage.is_from_data(subject):
            self.sharing.branch()
            self.position.note("branch")
        if subject not in self.trace.known and (is_from_data or self.lineage.sites_of(subject)):
            self.forks.part(frames(self.position.frame), self.trace.parting, self.values.clock, self._within_reach)
            self.trace.unjoined += 1
        self.position.decisions.append(Decision(stack := self.position.stack(), outcome))
        if self.trace.expect(subject, outcome, location_of(stack), is_from_data):
            self.position.note("fork")

    def decide(self, subject: Value, outcome: Any) -> Any:
        """The truth value that the user's code goes on with. Export steers it, to record the other arm."""
        self.expect(subject, bool(outcome))
        return outcome

    def stand_in(self, function: Any) -> Any:
        """What is called in a function's place, before any model of it. Only export has such calls."""
        return None

    def guard_query(self, label: str, function: Callable[..., Any], *args: Any) -> Any:
        """Guard the answer of a function that only reads the state of the process."""
        answer = function(*args)
        self.guards.test(self.guards.load(label, function, *args), checks.equals, answer)
        return answer

    def stand_apart(self, tensor: Any) -> Any:
        """What a name goes on with after a join, if its tensor is older than the arm. Export gives a new object."""
        return tensor

    # Loops and joins

    def reachable(self, roots: Iterable[Any]) -> dict[int, Any]:
        """The region's own objects, tensors aside, that these lead to or that anything outside may, by their ids."""
        changes, found = self.changes, {}
        pending = [*roots, *(items for _, items in self.gathering.twins)]
        pending += [argument for effect in changes.effects for argument in effect.args]
        pending += [namespace.get(name) for (_, name), (namespace, _, _) in changes.globals_written.items()]
        pending += [kinds.cell_contents(cell) for cell, *_ in changes.cells.values()]
        while pending:
            thing = pending.pop()
            is_leaf = kinds.is_tensor_or_array(thing) or kinds.is_constant(thing) or type(thing) is types.FrameType
            if is_leaf or id(thing) in found or self.outside.entry(thing) or type(thing).__module__.startswith(_OURS):
                continue
            found[id(thing)] = thing
            if type(thing) is types.FunctionType:
                pending += [thing.__closure__, thing.__defaults__, thing.__kwdefaults__]
            elif id(thing) not in self.gathering.lists:
                pending += gc.get_referents(thing)
        return found

    def _within_reach(self, frame: types.FrameType) -> dict[int, Any]:
        return self.reachable(locals_of(frame).values())

    def start_loop(self, frame: types.FrameType, number: int, cycle: Any) -> None:
        """Keep the `Cycle` that follows this run of a frame's loop, or None if it is plainly unrolled."""
        self._cycles[id(frame), number] = cycle

    def cycle_of(self, frame: types.FrameType, number: int) -> Any:
        return self._cycles.get((id(frame), number))

    def may_roll(self, site: Site) -> bool:
        return site not in self.lessons.unrolled

    def unroll(self, sites: Iterable[Site]) -> NoReturn:
        """Give up, and have the region's later recordings make a path of each round, arm or length at these sites."""
        self.start_over(self.lessons.unrolled, sites)

    def start_over(self, lessons: set[Any], learnt: Iterable[Any]) -> NoReturn:
        if self.trace.is_blind:
            raise BreakOff
        lessons.update(learnt)
        self.has_learnt = True
        raise GiveUp

    def pause(self) -> None:
        """Let plain Python run. If the region ends before `resume`, the recording counts as given up."""
        self.stop, current.recorder, current.paused, current.is_waiting = Stop(), None, self, True

    def resume(self) -> None:
        self.stop, current.recorder, current.paused, current.is_waiting = None, self, None, False

    # Stopping and finishing

    def abandon(self, error: Exception | None = None) -> None:
        """Let the call go on as plain Python. `error` is the host work or the fault that ends the recording."""
        if self.stop is None:
            self.stop = self._explain(error) if error else Stop()
            self.release()
        if error and self.stop.error:
            raise self.stop.error from (None if isinstance(error, HostWork) else error)

    def _explain(self, error: Exception) -> Stop:
        if isinstance(error, BreakOff) or self.has_learnt:
            current.is_waiting = True  # a later recording will take in what the rest of this call runs
        if isinstance(error, BreakOff):
            self.guard_at_end()
            return Stop(keeps_graph=not self.trace.diverged)
        if isinstance(error, GiveUp):
            return Stop(control=error.control, why=str(error))
        if isinstance(error, RecursionError):  # the user's own recursion has used up the stack
            return Stop()
        if all(frame is not self.position.frame for frame in frames()):
            return Stop()  # a signal handler raised just as the region ended, and left this recorder on
        if isinstance(error, HostWork):
            stack, code, message = error.stack or self.position.stack(), error.code, str(error)
        else:
            stack, code, message = self.position.stack(), "AJ901", f"internal fault while recording: {error!r}"
        diagnostic = Diagnostic(code, message, location_of(stack, self._wrapped))
        # That an object cannot pass from one region to the next is the division's doing, not the program's.
        is_refused = self.options.full_graph and not (self._is_part and code == "AJ207")
        return Stop(stack, diagnostic, GraphBreakError(render.text(diagnostic)) if is_refused else None)

    def release(self) -> None:
        """Drop the user's objects, whose finalizers must not wait for us."""
        if current.recorder is self:
            current.recorder = None
        if current.paused is self:
            current.paused = None
        for part in (self.values, self.outside, self.changes, self.made, self._cycles, self.classes, self.handlers):
            part.clear()
        self.forks.clear()
        self.gathering.clear()
        self._restore_collector()

    def retire(self) -> None:
        """End its work when its region ends. Until then a scout follows the call, even if the recording has stopped."""
        self.release()
        RECORDERS.discard(weakref.ref(self))  # a traceback may keep it for long

    def finish(self) -> None:
        """Add the guards and effects that only the region's end shows to be needed."""
        self.changes.close()
        if paddle_internals.has_grad() != self.grad_enabled:
            self.changes.defer(paddle_internals.set_has_grad, not self.grad_enabled)
        self.guard_at_end()

    def guard_at_end(self) -> None:
        if self.sharing.hazards.updates:
            self.guards.test_same(self.guards.load(THREADS, is_alone), True)
        if self.sharing.hazards.exclusive:
            self.guard_query(THREADS, threading.get_ident)
        self.outside.guard_aliasing()
