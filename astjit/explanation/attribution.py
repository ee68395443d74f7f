"""From what a stopwatch saw to a `Profile`: each activity gets its line, its Layer and its reason."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from paddle.nn import Layer

from astjit.diagnostics.diagnostic import Location
from astjit.explanation.profile import Cost, Part, Profile
from astjit.explanation.stopwatch import Activity, Stopwatch
from astjit.ir.graph import Node
from astjit.runtime.recording.context import is_library

_UNUSUAL_RUN = "this run could not use the native code"
_ENGINE = "autograd's own work, and the gradients of all calls that stayed in Paddle"


def profile_of(stopwatch: Stopwatch, calls: int, why_python: Callable[[Location], str]) -> Profile:
    """The mean of the calls that the stopwatch timed. `why_python` gives the reason why a line runs as Python."""
    seconds: dict[Cost, float] = defaultdict(float)
    attribution = _Attribution(stopwatch, why_python)
    for activity, spent in stopwatch.seconds.items():
        shares = list(attribution.costs(activity))
        for cost in shares:
            seconds[cost] += spent / len(shares) / calls
    costs = (replace(cost, seconds=spent) for cost, spent in seconds.items())
    return Profile(calls, tuple(sorted(costs, key=lambda cost: -cost.seconds)))


def dotted(label: str) -> str:
    """A guard's label for a Layer, as Paddle would name it: `self.a._sub_layers['0']` is `self.a.0`."""
    return ".".join(step for step in re.split(r"[.\[\]']+", label) if step not in ("", "_sub_layers"))


class _Attribution:
    def __init__(self, stopwatch: Stopwatch, why_python: Callable[[Location], str]) -> None:
        self._steps = stopwatch.steps
        self._why_python = why_python
        self._names = layer_names(stopwatch)
        self._reasons: dict[Node, str] = {}
        # A backward step has the very Location of the node that it belongs to, which leads to that node's runs.
        self._forwards: dict[int, list[Activity]] = {}
        runs = defaultdict(list)
        for activity in stopwatch.seconds:
            if activity.run and activity.part is Part.PYTHON:
                runs[activity.run.variant].append(activity)
        for variant, activities in runs.items():
            self._forwards.update({id(node.location): activities for node in variant.graph.nodes() if node.location})
            self._reasons.update(variant.executable.plan.reasons if variant.executable else {})

    def costs(self, activity: Activity) -> Iterator[Cost]:
        """Where an activity belongs, with no seconds. Layers that share a variant share its backward evenly."""
        work, label, origin, reason = activity.work, "", None, ""
        if isinstance(work, int):
            label, origin = self._steps[work].label, self._steps[work].location
        elif isinstance(work, Node):
            label, origin, reason = work.op, work.location, self._reasons.get(work) or _UNUSUAL_RUN
        elif work:
            why = self._why_python(line) if (line := _line(activity, None)) else ""
            label, reason = work, f"its line runs as Python: {why}" if why else "it is called from Python"
            reason = _ENGINE if activity.is_backward else reason
        for scope in [activity] if activity.run else self._forwards.get(id(origin), [activity]):
            layer = self._layer(scope, origin)
            yield Cost(activity.part, label, _line(scope, origin), layer, activity.is_backward, reason, 0.0)

    def _layer(self, scope: Activity, origin: Location | None) -> str:
        given = {dotted(label): self._names[layer] for label, layer in scope.run.layers} if scope.run else {}
        path = dotted(origin.layer) if origin else ""
        if not path:  # the region's own work; a wrapper's region runs in no method, but is given the Layer
            return self._names.get(scope.layer) or given.get("args.0", "")
        for root, name in given.items():
            if f"{path}.".startswith(f"{root}."):
                return name + path.removeprefix(root)
        return path


def _line(scope: Activity, origin: Location | None) -> Location | None:
    """The line of the node, else of the region, else of the running Python; but the user's before a library's."""
    region = scope.run.variant.location if scope.run else None
    python = Location(scope.line[0], scope.line[1], function=scope.line[2]) if scope.line else None
    known = [replace(each, layer="") for each in (origin, region, python) if each]
    return min(known, key=lambda each: is_library(each.path), default=None)


def layer_names(stopwatch: Stopwatch) -> dict[int, str]:
    """A name for each Layer's id: the class of the outermost Layer that holds it, and the path from there."""
    inside = {key: _sublayers(layer) for key, layer in stopwatch.layers.items()}
    held = {key for sublayers in inside.values() for key in sublayers}
    names: dict[int, str] = {}
    seen: Counter[str] = Counter()
    for key, layer in sorted(stopwatch.layers.items(), key=lambda item: item[0] in held):
        if key not in names:
            seen[root := type(layer).__name__] += 1
            root += f"#{seen[root]}" * (seen[root] > 1)
            names = {inner: f"{root}.{name}" for inner, name in inside[key].items()} | {key: root} | names
    return names


def _sublayers(layer: Layer) -> dict[int, str]:
    try:
        return {id(inner): name for name, inner in Layer.named_sublayers(layer)}
    except AttributeError:  # its constructor never ran
        return {}
