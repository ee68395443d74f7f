"""Regions: runs of statements, their variants, and the policy that bounds those."""

import sys
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any, Protocol

from astjit.diagnostics import render
from astjit.diagnostics.diagnostic import Diagnostic, Location
from astjit.diagnostics.errors import GraphBreakError
from astjit.ops import OPS
from astjit.ops.registry import Kind
from astjit.runtime import events
from astjit.runtime.decorators import Wrapped
from astjit.runtime.recall import Recall
from astjit.runtime.record_block import Outcome, RecordBlock
from astjit.runtime.recording.context import FunctionKey, Stack, location_of
from astjit.runtime.recording.recorder import Lessons, Options, Stop
from astjit.runtime.recording.sharing import SHARED_STATE, THREADS
from astjit.runtime.variants import Variant
from astjit.runtime.warm_up import WarmUp
from astjit.transformers.base import RegionPlan

MAX_VARIANTS = 64
MAX_PATHS = 12  # through the branches on data; past it, a branch becomes Python control between smaller regions
MAX_FAILURES = 64  # recordings in a row that end in the user's exception
PATIENCE = 3  # recordings with next to no work, before the statements are left to Python
SMALL = 2  # operations; a region of no more does not repay many variants
SMALL_ON_ARRAYS = 4  # NumPy's calls are so cheap that no more than these do not repay any guards


class Owner(Protocol):
    """The place in the call tree that a region belongs to."""

    options: Options
    warm_up: WarmUp

    @property
    def python_lines(self) -> Collection[int]: ...

    @property
    def is_divided(self) -> bool: ...

    def keep_in_python(self, stack: Stack, reason: Diagnostic | str) -> None: ...

    def enter(self) -> None: ...


class Region:
    """Rewritten code calls `replay` with its inputs, and if that gives None, runs the statements under `record`."""

    def __init__(self, owner: Owner, function: FunctionKey, plan: RegionPlan, wrapped: Wrapped | None) -> None:
        self.owner = owner
        self.options = owner.options
        self.warm_up = owner.warm_up
        self.has_threshold = not (self.options.full_graph or self.options.verify)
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
        self._failures = 0
        self._spared_lines = frozenset(owner.python_lines).intersection(plan.lines)
        self._slips: set[str] = set()

    def record(self, *closure: Any) -> RecordBlock:
        return RecordBlock(self, sys._getframe(1), closure)

    def admit(self, outcome: Outcome) -> None:
        """Keep what a finished recording made, unless it shows that the region should be divided or given up."""
        self._failures = 0
        variant, rivals = outcome.variant, [other for other in self.variants if other is not outcome.replaces]
        measured = outcome.position.first("length", outcome.miss.culprit)
        if not rivals and self._is_trivial(variant):
            if self.recordings >= PATIENCE and not self.options.full_graph:
                self._leave_to_python("it has too little tensor work to repay the guards")
        elif branch := self._branch_to_divide(outcome):
            self._divide(branch, f"the region would have over {MAX_PATHS} paths with this branch")
        elif measured and len(rivals) >= MAX_PATHS and not self.options.full_graph:
            message = f"the length of `{outcome.miss.culprit}` keeps changing"
            self._divide(measured, Diagnostic("AJ207", message, location_of(measured)))
        elif self._is_small_and_restless([variant, *rivals]):
            self._leave_to_python("it has little tensor work, and its guards keep failing")
        elif len(rivals) >= MAX_VARIANTS:
            cause = outcome.miss.reasons[0] if outcome.miss.reasons else "a number that it needs as a constant changed"
            message = f"this region has {MAX_VARIANTS} variants, and runs as Python when none fits: {cause}"
            self._fall_back(Diagnostic("AJ301", message, self.location))
            if outcome.siblings and (pin := outcome.position.first("pin")):  # the other statements need not suffer
                self._divide(pin, "it needs as a constant a number that keeps changing")
        else:
            self._install(variant, outcome.replaces)

    def _is_trivial(self, variant: Variant) -> bool:
        """Whether the guards would cost more than the graph saves, as on a line with one operator."""
        if self.has_threshold and variant.operations <= SMALL_ON_ARRAYS and not variant.uses_paddle:
            return True
        if self.has_threshold and variant.operations == len(self.plan.lines) == 1:
            names = {node.op for node in variant.graph.nodes()}
            return "operator.matmul" not in names and all(OPS[name].kind is Kind.OPERATOR for name in names)
        return not variant.operations

    def _branch_to_divide(self, outcome: Outcome) -> Stack | None:
        branch = outcome.position.first("fork") or outcome.position.first("branch")
        if branch and max(outcome.variant.paths, outcome.siblings + 1) > MAX_PATHS:
            return branch
        # A loop over a list that keeps changing its length is such a branch too.
        return outcome.position.first("iteration", outcome.miss.culprit) if len(self.variants) >= MAX_PATHS else None

    def _is_small_and_restless(self, variants: list[Variant]) -> bool:
        return self.has_threshold and len(variants) > MAX_VARIANTS // 8 and all(v.operations <= SMALL for v in variants)

    def _install(self, variant: Variant, replaced: Variant | None) -> None:
        self._serve([variant, *(other for other in self.variants if other is not replaced)])
        self.recall.keep(self.lessons.varied, variant.graph)
        summary = f"variant {len(self.variants)}: {variant.operations} operations, {len(variant.guards.tests)} guards"
        events.emit(events.Event("variants", self.location, summary, variant=variant))

    def _serve(self, variants: list[Variant]) -> None:
        self.variants = variants
        if not self.options.verify:
            self.replay = _first_that_fits([variant.replay for variant in variants])

    def retread(self, variant: Variant, siblings: int) -> None:
        """React to a recording that found nothing new: the compiled graph had exited on an assumption of its own."""
        if variant.drop_borrowed_plan():
            return
        if siblings < PATIENCE:
            self.starts_afresh = True  # other examples may lead to other assumptions
        else:
            variant.add_safety_net()

    def learn(self, stop: Stop) -> None:
        """Take note of why a recording ended early."""
        reason = stop.diagnostic
        if stop.control:
            self._leave_control(stop.control, stop.why)
        elif reason is None:
            self._failures += 1
            self.is_closed |= self._failures > MAX_FAILURES and not self.options.full_graph
        elif reason.code in ("AJ303", "AJ901"):
            self._fall_back(reason)
        else:
            if reason.code == "AJ302":
                events.warn(reason)
            self._divide(stop.stack, reason)

    def _leave_control(self, statements: Iterable[Stack], why: str) -> None:
        for stack in statements:
            self._divide(stack, why)

    def resolve_conflicts(self, inputs: tuple[Any, ...]) -> None:
        """Drop each variant that only threads or a changing flag keep from serving, and divide the region for it."""
        for variant in self.variants:
            hazards = variant.hazards
            statements = hazards.loops if hazards.was_outrun else hazards.conflicts()
            if statements and (hazards.was_outrun or variant.guards.examine(inputs).culprit == THREADS):
                self._serve([other for other in self.variants if other is not variant])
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
            self._leave_to_python("it cannot be divided from a line that runs as Python")

    def _leave_to_python(self, why: str) -> None:
        self.is_closed = True
        for line in self.plan.lines:
            self.owner.keep_in_python(((self.function, line),), why)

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
