"""Regions: runs of statements, their variants, and when they are divided or left to Python."""

import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from astjit.compiler.ledger import IN_FULL, PROGRESS, UNFINISHED, Ledger, Reserve
from astjit.diagnostics import render
from astjit.diagnostics.diagnostic import Diagnostic, Location
from astjit.diagnostics.errors import GraphBreakError
from astjit.ir.rewrite import is_tensor
from astjit.runtime import events
from astjit.runtime.blame import Suspects
from astjit.runtime.decorators import Wrapped
from astjit.runtime.guards import Miss
from astjit.runtime.recall import Recall
from astjit.runtime.record_block import Outcome, RecordBlock
from astjit.runtime.recording.context import FunctionKey, Stack
from astjit.runtime.recording.position import location_of
from astjit.runtime.recording.recorder import Lessons, Options, Recorder, Stop
from astjit.runtime.recording.sharing import SHARED_STATE, THREADS
from astjit.runtime.sources import Original
from astjit.runtime.variants import Variant
from astjit.runtime.warm_up import WarmUp
from astjit.transformers.base import RegionPlan

MAX_VARIANTS = 64
MAX_PATHS = 12  # through the branches on data; past it, a branch becomes Python control between smaller regions
MAX_ARMS = 64  # likewise, of those that meet at one join
PATIENCE = 3  # recordings with next to no work, before the statements are left to Python


class Owner(Protocol):
    """The place in the call tree that a region belongs to."""

    options: Options
    warm_up: WarmUp
    reserve: Reserve

    @property
    def python_lines(self) -> Collection[int]: ...

    @property
    def is_divided(self) -> bool: ...

    @property
    def follows_a_loss(self) -> bool: ...

    def keep_in_python(self, stack: Stack, reason: Diagnostic | str) -> None: ...

    def rest(self, statements: Iterable[Stack], reason: Diagnostic | str, calls: int | None) -> None: ...

    def enter(self) -> None: ...


class Region:
    """Rewritten code calls `replay` with its inputs, and if that gives None, runs the statements under `record`."""

    def __init__(
        self, owner: Owner, function: FunctionKey, plan: RegionPlan, wrapped: Wrapped | None, original: Original
    ) -> None:
        self.owner = owner
        self.options = owner.options
        self.warm_up = owner.warm_up
        self.function = function
        self.plan = plan
        # Reports know a region of a decorator's wrapper as the function that it wraps.
        self.wrapped = wrapped
        self.lines = wrapped.lines if wrapped else plan.lines
        home = wrapped.location if wrapped else Location(function[0], function[1], function=function[2])
        self.location = replace(home, line=self.lines.start)
        self.variants: list[Variant] = []
        self.lessons = Lessons()
        self.recall = Recall(function, plan.lines.start, plan.lines.stop)
        self.replay: Callable[..., Any] = _first_that_fits([])
        self.is_closed = False  # no more recordings are made
        self.starts_afresh = False  # the next recording does not follow an earlier graph
        self.recordings = 0
        self.recording: Callable[[], RecordBlock | None] = lambda: None  # the latest, held weakly
        self.last_miss = ""
        self.fallback: Diagnostic | None = None  # the limit or the fault that closed it
        self._ledger = Ledger(owner.reserve, owner.follows_a_loss)
        self._suspects = Suspects(plan.lines.start, partial(original.lines_that_read, plan.lines))
        self._lessons_counted = 0
        self._tensor_kinds: set[tuple[str, int]] = set()  # the dtype and rank of each input so far
        self._spared_lines = frozenset(owner.python_lines).intersection(plan.lines)
        self._slips: set[str] = set()

    def record(self, *closure: Any) -> RecordBlock:
        return RecordBlock(self, sys._getframe(1), closure)

    def wants_recording(self) -> bool:
        """Whether to record a call that no variant has served. If that cannot be afforded, the region may end here."""
        if not self.options.is_thrifty or (self.is_closed and not self.fallback):
            return not self.is_closed
        tallies = [variant.tally for variant in self.variants]
        self._ledger.note_miss(tallies)
        if not self.is_closed and self._ledger.can_afford_more(tallies):
            return True
        if self._ledger.is_losing:
            self._retreat()
        return False

    def charge(self, recorder: Recorder, miss: Miss, is_extension: bool = False) -> None:
        """Enter a recording in the ledger, however it ended."""
        lessons = len(self.lessons.varied) + len(self.lessons.unrolled) + len(self.lessons.widened)
        kinds = {(x.tensor.dtype, len(x.tensor.shape)) for x in recorder.outside.inputs if is_tensor(x)}
        has_new_kind = bool(miss.reasons) and not kinds <= self._tensor_kinds
        is_progress = is_extension or has_new_kind or lessons > self._lessons_counted
        self._lessons_counted = lessons
        self._tensor_kinds |= kinds
        weights = [tensor.name for value, tensor in recorder.outside.inputs.items() if value.is_weight]
        owed = PROGRESS if is_progress else UNFINISHED if recorder.stop else IN_FULL
        self._ledger.charge(recorder.trace.graph, recorder.steps, weights, owed)
        if not is_progress:
            self._suspects.note(recorder.position, miss, has_finished=recorder.stop is None)

    def admit(self, outcome: Outcome) -> None:
        """Keep what a finished recording made, unless it shows that the region should be divided or given up."""
        variant, rivals = outcome.variant, [other for other in self.variants if other is not outcome.replaces]
        if not self.variants and not self._is_worth_starting(variant):
            if self.recordings >= PATIENCE and not self.options.full_graph:
                self._rest(self._statements, "it has too little tensor work to repay the guards")
        elif branch := self._branch_to_divide(outcome):
            self._divide(branch, f"the region would have over {MAX_PATHS} paths with this branch")
        elif len(rivals) >= MAX_VARIANTS:
            cause = self._suspects.most_to_blame().cause
            message = f"this region has {MAX_VARIANTS} variants, and runs as Python when none fits: {cause}"
            self._fall_back(Diagnostic("AJ301", message, self.location))
        else:
            if self.options.is_thrifty:
                variant.extensions = outcome.replaces.extensions + 1 if outcome.replaces else 0
                # Graphs that exit though their statements do the same have met an assumption of lowering.
                variant.lowers_floats = outcome.siblings < 2 or not self._suspects.was_last_alike
            self._install(variant, outcome.replaces)

    def _is_worth_starting(self, variant: Variant) -> bool:
        return self._ledger.is_worth_starting(variant.tally) if self.options.is_thrifty else variant.operations > 0

    def _branch_to_divide(self, outcome: Outcome) -> Stack | None:
        branch = outcome.position.first("fork") or outcome.position.first("branch")
        if branch and (max(outcome.variant.paths, outcome.siblings + 1) > MAX_PATHS or outcome.variant.arms > MAX_ARMS):
            return branch
        # A loop over a list that keeps changing its length is such a branch too.
        return outcome.position.first("iteration", outcome.miss.culprit) if len(self.variants) >= MAX_PATHS else None

    def _install(self, variant: Variant, replaced: Variant | None) -> None:
        self._serve([variant, *(other for other in self.variants if other is not replaced)])
        self.recall.keep(self.lessons.varied, variant.graph)
        summary = f"variant {len(self.variants)}: {variant.operations} operations, {len(variant.guards.tests)} guards"
        events.emit(events.Event("variants", self.location, summary, variant=variant))

    def _serve(self, variants: list[Variant]) -> None:
        self.variants = variants
        if not self.options.verify:
            self.replay = _first_that_fits([variant.replay for variant in variants])

    def discard(self, variant: Variant | None) -> None:
        self._serve([other for other in self.variants if other is not variant])

    def retread(self, variant: Variant, siblings: int) -> None:
        """React to a recording that found nothing new: the compiled graph had exited on an assumption of its own."""
        if variant.drop_borrowed_plan():
            return
        if siblings < PATIENCE:
            self.starts_afresh = True  # other examples may lead to other assumptions
        else:
            variant.add_safety_net()

    def learn(self, stop: Stop, further: Mapping[Stack, Diagnostic]) -> None:
        """Take note of why a recording ended early, and of the further host work that its call met."""
        reason = stop.diagnostic
        if stop.control:
            self._leave_control(stop.control, stop.why)
        elif reason is None:
            return
        elif reason.code == "AJ901":
            self._fall_back(reason)
        else:
            if reason.code in ("AJ302", "AJ303"):
                events.warn(reason)
            self._divide(stop.stack, reason)
        for stack, work in further.items():
            self.owner.keep_in_python(stack, work)

    def _leave_control(self, statements: Iterable[Stack], why: str) -> None:
        for stack in statements:
            self._divide(stack, why)

    def resolve_conflicts(self, inputs: tuple[Any, ...]) -> None:
        """Drop each variant that only threads or a changing flag keep from serving, and divide the region for it."""
        for variant in self.variants:
            hazards = variant.hazards
            statements = hazards.loops if hazards.was_outrun else hazards.conflicts()
            if statements and (hazards.was_outrun or variant.guards.examine(inputs).culprit == THREADS):
                self.discard(variant)
                self._leave_control(statements, SHARED_STATE)

    def fault(self, error: Exception) -> None:
        self._fall_back(Diagnostic("AJ901", f"internal fault while compiling: {error!r}", self.location), error)

    def slip(self, fault: str) -> None:
        """Report, once, a fault that has only left a call to Paddle."""
        diagnostic = Diagnostic("AJ901", fault, self.location)
        if self.options.full_graph:
            self._fall_back(diagnostic)
        elif fault not in self._slips:
            self._slips.add(fault)
            events.warn(diagnostic)

    def _divide(self, stack: Stack, reason: Diagnostic | str) -> None:
        self.is_closed = True
        self.owner.keep_in_python(stack, reason)
        if stack[0][1] in self._spared_lines:  # that line is no statement's, and marking it did not help before
            for statement in self._statements:
                self.owner.keep_in_python(statement, "it cannot be divided from a line that runs as Python")

    @property
    def _statements(self) -> list[Stack]:
        return [((self.function, line),) for line in self.plan.lines]

    def _retreat(self) -> None:
        """Leave to Python the statements that keep the region recording, or all of them if none stands out."""
        blame = self._suspects.most_to_blame()
        statements = [stack for stack in blame.statements if stack[0][1] not in self._spared_lines] or self._statements
        cause = self.wrapped.spell(blame.cause) if self.wrapped else blame.cause
        message = f"{self.recordings} recordings have not repaid their cost, so this runs as Python: {cause}"
        place = location_of(statements[0], self.wrapped.location if self.wrapped else None)
        reason = Diagnostic("AJ301", message, place)
        # A warning is for a loss that matters, and that the user can avoid by passing something else.
        is_lost = len(statements) == len(self.plan.lines) and self._ledger.had_much_to_gain
        self._rest(statements, self.fallback or reason, warns=is_lost and blame.is_a_constant)

    def _rest(self, statements: Iterable[Stack], reason: Diagnostic | str, warns: bool = False) -> None:
        """Leave statements to Python for many calls; for good, after a limit or a fault that has been reported."""
        calls = None if self.fallback or not self.options.is_thrifty else self._ledger.calls_before_retrying
        self.is_closed, self.fallback = True, None
        self._serve([])
        self.owner.rest(statements, reason, calls)
        if calls and isinstance(reason, str):
            events.emit(events.Event("fallbacks", self.location, f"this runs as Python: {reason}"))
        elif calls and isinstance(reason, Diagnostic):
            (events.warn if warns else partial(events.report, "fallbacks"))(reason)

    def _fall_back(self, diagnostic: Diagnostic, cause: Exception | None = None) -> None:
        """End this region's recordings for a limit or a fault. Its variants go on serving."""
        if self.options.full_graph:
            raise GraphBreakError(render.text(diagnostic)) from cause
        if not self.is_closed:
            self.is_closed, self.fallback = True, diagnostic
            events.warn(diagnostic)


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
