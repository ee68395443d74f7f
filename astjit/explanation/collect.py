"""Calling a target until it is warm, and reading what the run time then knows about it."""

import functools
import re
from collections.abc import Callable
from typing import Any

from astjit import worker
from astjit.bridge import paddle_internals
from astjit.diagnostics.diagnostic import Diagnostic, Location
from astjit.explanation import report
from astjit.explanation.attribution import profile_of
from astjit.explanation.boxes import boxes_of
from astjit.explanation.listings import listings_of
from astjit.explanation.narrowing import narrow_weights, narrowing_of
from astjit.explanation.profile import Part
from astjit.explanation.reasons import Reasons
from astjit.explanation.source_outline import Outline
from astjit.explanation.stopwatch import Stopwatch
from astjit.explanation.summary import Explanation
from astjit.ops.effects import is_recorded
from astjit.runtime import events
from astjit.runtime.api import compiled_of
from astjit.runtime.functions import CallPath
from astjit.runtime.recording.recorder import Options
from astjit.runtime.regions import Region
from astjit.runtime.variants import Variant
from astjit.runtime.wrappers import Compiled

MAX_CALLS = 8


def explain(target: Any, /, *args: Any, **kwargs: Any) -> Explanation:
    """Run the target, and report where its time goes, and its regions, eager statements, guards and kernels.

    It is called, side effects and all, until a call records and compiles nothing: once if it is warm already, and at
    most eight times. That last call is profiled. A target that was not compiled is left so. One with narrow
    weights is then called once more, as eager, to find the error.
    """
    if not callable(target):
        raise TypeError(f"astjit.explain takes a function, a method or a Layer, not {type(target).__name__}")
    name = _name_of(target)
    compiled = compiled_of(target)
    if compiled is None:
        target = compiled = Compiled(target, Options())
    study = _Study(name, compiled, functools.partial(target, *args, **kwargs))
    while True:
        stopwatch = Stopwatch(is_patient=study.calls == MAX_CALLS - 1)
        if (is_warm := study.call(stopwatch)) or study.calls == MAX_CALLS:
            return study.explanation(stopwatch, 1, is_warm)


class _Study:
    """The calls that are made of one target, and what they have shown."""

    def __init__(self, name: str, compiled: Compiled, call: Callable[[], Any]) -> None:
        self.calls = 0
        self._name = name
        self._compiled = compiled
        self._call = call
        self._result: Any = None
        self._latest: tuple[Any, object] | None = None  # at a narrow precision: a result, and the random state before
        self._seen: list[events.Event] = []

    def call(self, stopwatch: Stopwatch) -> bool:
        """Time one call, and tell whether it recorded and compiled nothing."""
        warm_up = self._compiled.root.warm_up
        before, counted, waited = self._progress(), warm_up.compiling, worker.seconds_waited()
        random_state = paddle_internals.random_state()
        with events.listen(self._seen.append):
            result = stopwatch.time(self._call)
        if self._compiled.options.precision != "float32":
            self._latest = result, random_state
        # Backward passes and optimizers are compiled where no target is known.
        warm_up.compiling = max(warm_up.compiling, counted + worker.seconds_waited() - waited)
        self._result = self._result if self.calls else result
        self.calls += 1
        return before == self._progress() and not stopwatch.gave_up

    def _progress(self) -> tuple[object, ...]:
        recordings = sum(region.recordings for region in _regions(self._compiled.root))
        return len(self._seen), recordings, worker.seconds_waited()

    def measure(self, calls: int) -> Explanation:
        stopwatch = Stopwatch(is_patient=True)
        are_warm = [self.call(stopwatch) for _ in range(calls)]
        return self.explanation(stopwatch, calls, all(are_warm))

    def explanation(self, stopwatch: Stopwatch, timed_calls: int, is_warm: bool) -> Explanation:
        root, outline = self._compiled.root, functools.cache(Outline)
        regions = tuple(_described(region, outline) for region in _regions(root) if region.variants)
        reasons = Reasons(root, outline)
        profile = profile_of(stopwatch, timed_calls, lambda location: str(reasons.line(location) or ""))
        ran = {each.line for each in stopwatch.seconds if each.part is Part.PYTHON and not each.run}
        python_lines = reasons.python_lines(
            Location(file, line, function=name) for file, line, name in filter(None, ran)
        )
        misses = [(event.location, event.message) for event in self._seen if event.topic == "recompiles"]
        misses += [(region.location, region.last_miss) for region in _regions(root) if region.last_miss]
        return Explanation(
            name=self._name,
            result=self._result,
            calls=self.calls,
            is_warm=is_warm,
            profile=profile,
            recording_seconds=root.warm_up.recording,
            compiling_seconds=root.warm_up.compiling,
            regions=regions,
            eager_statements=self._eager_statements(),
            python_lines=python_lines,
            recompilations=tuple(report.Recompilation(*miss) for miss in dict.fromkeys(misses)),
            listings=tuple(listings_of(regions, python_lines, outline)),
            narrowing=self._narrowing(stopwatch),
            _measure=self.measure,
        )

    def _narrowing(self, stopwatch: Stopwatch) -> report.Narrowing | None:
        if self._latest is None:
            return None
        weights = narrow_weights(_regions(self._compiled.root), stopwatch)
        return narrowing_of(self._compiled, weights, self._call, *self._latest)

    def _eager_statements(self) -> tuple[Diagnostic, ...]:
        paths = list(self._compiled.root.walk())
        reasons: list[object] = [reason for path in paths for reason in path.python_lines.values()]
        reasons += [partition.reason for path in paths for partition in path.partitions.values()]
        reasons += [event.diagnostic for event in self._seen]
        eager = {(one.location.path, one.location.line, one.code): one for one in reasons if type(one) is Diagnostic}
        return tuple(eager[key] for key in sorted(eager))


def _name_of(target: Any) -> str:
    if type(target) in (Compiled, functools.partial):
        return _name_of(target.func if type(target) is functools.partial else target.callable())
    return getattr(target, "__qualname__", type(target).__name__)


def _regions(root: CallPath) -> list[Region]:
    return [region for path in root.walk() for partition in path.partitions.values() for region in partition.regions]


def _described(region: Region, outline: Callable[[str], Outline]) -> report.Region:
    location = region.location
    name = outline(location.path).name_at(location.line, location.function)
    variants = tuple(_described_variant(variant, region) for variant in region.variants[::-1])
    return report.Region(location, name, region.lines, variants)


def _described_variant(variant: Variant, region: Region) -> report.Variant:
    executable = variant.executable
    plan = executable.plan if executable else None
    spell = region.wrapped.spell if region.wrapped else str
    boxes = boxes_of(
        variant.graph, plan, {value: spell(slot.label) for slot, value in variant.guards.inputs.items()}, spell
    )
    return report.Variant(
        operations=sum(map(is_recorded, variant.graph.nodes())),
        native_operations=plan.native_operations if plan else 0,
        native_calls=plan.native_calls if plan else 0,
        kernels=plan.kernels if plan else 0,
        is_compiled=executable is not None,
        guards=_guard_labels(variant, region),
        steps=boxes,
        source=variant.source,
    )


def _guard_labels(variant: Variant, region: Region) -> tuple[str, ...]:
    """What is guarded: the region's inputs and what they hold, then other names, then Paddle's modes."""
    labels, inputs = [test.slot.label for test in variant.guards.tests], set(region.plan.inputs)
    if wrapped := region.wrapped:
        labels = [wrapped.spell(label) for label in labels if not wrapped.is_private(label)]
        inputs.update(wrapped.parameters.values())

    def rank(label: str) -> tuple[bool, ...]:
        return label not in inputs, re.split(r"\W", label)[0] not in inputs, " " in label

    return tuple(sorted(dict.fromkeys(labels), key=rank))
