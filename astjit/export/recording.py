"""Records every example into one graph.

Unlike a region's, these recordings share their slots, so that an input is the same Value in all of them, and their
guards are never checked: whatever is not an argument becomes a constant of the model.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from astjit.bridge import paddle_internals
from astjit.bridge.paddle_tensors import twin_of
from astjit.diagnostics.diagnostic import Location
from astjit.diagnostics.errors import ExportError, GraphBreakError
from astjit.export.outside_state import State
from astjit.export.refusals import refusal
from astjit.export.signature import Example, Input, fresh, holder_of_tensors, tensors_of
from astjit.export.stand_ins import stand_in
from astjit.ir.graph import Graph, Join, Node, Value, map_values
from astjit.ops import effects
from astjit.passes.aliases import Aliases
from astjit.passes.lists import families
from astjit.runtime import kinds
from astjit.runtime.guards import Guards
from astjit.runtime.models import dispatch
from astjit.runtime.recording import lists
from astjit.runtime.recording.context import HostWork, Site, current, frames
from astjit.runtime.recording.recorder import Lessons, Options, Recorder
from astjit.signals import raise_if_interruption


@dataclass(frozen=True)
class Run:
    """An example, and the numbers of the decisions at which it is made to go the other way."""

    example: int
    reversed: tuple[int, ...] = ()


class StartOver(Exception):
    """A recording has learnt what the graph so far does not reflect, such as that a loop has to be unrolled."""


class _Rejoined(BaseException):
    """Ends a steered run that is back on a known path. Its data never led there, so it might not end by itself."""


@dataclass
class Capture:
    """A target with its examples, and the graph that their recordings have built so far."""

    target: Any
    names: Sequence[str]
    examples: Sequence[Example]
    inputs: Sequence[Input]
    lessons: Lessons
    graph: Graph = field(default_factory=Graph)
    arguments: dict[Value, int] = field(default_factory=dict)  # for these inputs of the graph, the model's input
    constants: dict[Value, Any] = field(default_factory=dict)  # for the others, the tensor or the array
    reversals: dict[Value, Run] = field(default_factory=dict)  # for each condition, a run that takes its other arm
    from_data: set[Value] = field(default_factory=set)  # scalars and sizes that depend on what tensors hold
    sites: dict[Value, set[Site]] = field(default_factory=dict)  # for one Value of each list, why it is followed
    state: State = field(default_factory=State)

    def __post_init__(self) -> None:
        self.guards = Guards.over(["self", *self.names])

    def record(self, run: Run) -> None:
        """Add one run to the graph, and undo its writes and draws. Raises ExportError and StartOver."""
        args = fresh(self.examples[run.example])
        positions = {id(tensor): position for position, tensor in enumerate(tensors_of(args))}
        recorder = _Steered(self, run, {key: self.inputs[position] for key, position in positions.items()})
        random_state = paddle_internals.random_state()
        try:
            self._follow(recorder, args)
        except _Rejoined:
            pass
        except Exception as error:
            raise_if_interruption(error)
            if not recorder.has_learnt:
                raise _explained(recorder, error) from None
        finally:
            current.recorder, current.is_waiting = None, False
            self._keep_inputs(recorder, positions)
            self.sites.update({known.value: known.sites for known in recorder.gathering.lists.values()})
            self.from_data.update(recorder.lineage.all_from_data())
            for tensor, before in reversed(recorder.outside.originals.values()):
                twin_of(tensor)[...] = before
            if recorder.has_drawn:
                paddle_internals.set_random_state(random_state)
            recorder.retire()
        if recorder.has_learnt:
            raise StartOver

    def _follow(self, recorder: "_Steered", args: Example) -> None:
        current.recorder = recorder
        pairs = zip((self.target, *args), self.guards.parameters)
        for thing, slot in pairs:
            dispatch.attempt(recorder, recorder.outside.adopt, thing, slot)
        result = dispatch.call(self.target, *args)
        current.recorder = None
        if recorder.stop is not None:
            problem = "an exception that was raised and handled here depends on values that the graph does not check"
            raise recorder.stop.error or refusal(recorder.last_place, problem, "test the condition with `if`")
        for known in [known for key, known in recorder.gathering.lists.items() if key in recorder.reachable([result])]:
            lists.give_up(recorder, known)  # each of its items is an output
        if holder := holder_of_tensors(result):
            problem = f"the result holds tensors inside a `{holder}`, which cannot be outputs"
            raise refusal(recorder.last_place, problem, "return tensors directly, or in lists, tuples and dicts")
        outputs = tuple(map(recorder.value_of, tensors_of(result)))
        self.state.check(recorder, recorder.last_place)  # to return a tensor is to use it
        if not outputs:
            raise refusal(recorder.last_place, "the result holds no tensor", "return what is needed as tensors")
        recorder.trace.finish(0, outputs)
        if recorder.trace.diverged:
            problem = "two calls differ here, though no tensor decided it"
            raise refusal(recorder.parting or recorder.last_place, problem, "pass what changes as a tensor")

    def _keep_inputs(self, recorder: Recorder, positions: dict[int, int]) -> None:
        for value, thing in recorder.outside.inputs.items():
            if id(thing) in positions:
                self.arguments[value] = positions[id(thing)]
            else:
                self.constants[value] = thing
        self.graph.inputs = [*self.arguments, *self.constants]

    def require_values(self) -> None:
        """Start over without the joins and lists that need what a program lacks: shared memory, or real lists."""
        memory = Aliases(self.graph, inputs_apart=True).class_of
        written = {memory(value) for node in self.graph.nodes() for value in node.writes}
        joins = (each for each in self.graph.targets() if isinstance(each, Join))
        unfit = {j.label.site for j in joins if not written.isdisjoint(memory(j.params[at]) for at in j.label.borrowed)}
        for value, family in families(self.graph).items():
            unfit.update(self.sites.get(value, ()) if family.obstacle or memory(value) in written else ())
        if unfit:
            self.lessons.unrolled |= unfit
            raise StartOver

    def refuse_hidden_arguments(self) -> None:
        for value, thing in self.constants.items():
            if kinds.is_tensor(thing) and not value.is_weight and re.split(r"\W", value.name)[0] in self.names:
                problem = f"`{value.name}` is a tensor inside an object, so it cannot be an input"
                raise refusal(None, problem, "pass tensors directly, or in lists, tuples and dicts")


class _Steered(Recorder):
    """A recorder that reverses the decisions which its `Run` names."""

    folds_arrays = True
    may_divide = False

    def __init__(self, capture: Capture, run: Run, inputs: dict[int, Input]) -> None:
        options = Options(full_graph=True, verify=True)  # `verify` keeps what the run overwrites
        free_axes = {key: each.dynamic_axes for key, each in inputs.items()}
        super().__init__(next(frames()), capture.guards, capture.graph, capture.lessons, options, free_axes=free_axes)
        self.reversals = capture.reversals
        self.run = run
        self.decisions = 0
        self.has_drawn = False
        self._writes = 0
        self._numbers: dict[Any, int] = {}
        self._meanings: dict[Value, int] = {}
        self._decided: dict[int, bool] = {}
        self.parting: Location | None = None  # where it first contradicted the graph
        self.last_place: Location | None = None

    def add(self, node: Node) -> Node:
        added = super().add(node)
        self._name_results(added)
        self.has_drawn |= effects.is_random(node)
        self.parting = self.parting or (node.location if self.trace.diverged else None)
        self.last_place = node.location
        return added

    def stand_in(self, function: Any) -> Any:
        return stand_in(self, function)

    def stand_apart(self, tensor: Any) -> Any:
        self.values.bind(twin := twin_of(tensor), self.value_of(tensor))
        return twin

    def decide(self, subject: Value, outcome: Any) -> Any:
        self.decisions += 1
        steered = self.run.reversed
        if steered and self.decisions > steered[-1] and self.trace.is_on_known_path:
            raise _Rejoined
        meaning = self._meanings[subject]
        if meaning not in self._decided:
            self.reversals.setdefault(subject, Run(self.run.example, (*steered, self.decisions)))
            self._decided[meaning] = bool(outcome) != (self.decisions in steered)
        return super().decide(subject, type(outcome)(self._decided[meaning]))

    def _name_results(self, node: Node) -> None:
        """Number the values so that those which are sure to be equal match: a repeated test must go the same way."""
        self._writes += bool(node.writes)
        # A later round, or what follows a join, may be reached without passing an earlier test.
        moment = self._writes, self.trace.jumps, len(self.trace.joins)
        is_repeatable = not effects.is_random(node)
        is_repeatable &= all(value in self._meanings or value in self.outside.inputs for value in node.operands)
        operands = map_values(lambda value: ("value", self._meanings.get(value, id(value))), (node.args, node.kwargs))
        for index, value in enumerate(node.results):
            key = (node.op, node.callee, repr(operands), index, moment) if is_repeatable else object()
            self._meanings[value] = self._numbers.setdefault(key, len(self._numbers))


def _explained(recorder: Recorder, error: Exception) -> Exception:
    """A graph break as an ExportError. The user's own exceptions stay as they are."""
    if isinstance(error, HostWork):
        return refusal(None, str(error), "return only tensors that the model computes")
    cause = recorder.stop.error if recorder.stop and recorder.stop.error else error
    return ExportError(f"the model is not one graph:\n{cause}") if isinstance(cause, GraphBreakError) else error
