"""A recorded graph as the boxes of a picture, each with what the plan has made of it."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from astjit.compiler.plan import Plan
from astjit.diagnostics.diagnostic import Location
from astjit.explanation.attribution import dotted
from astjit.explanation.report import Box, Fate
from astjit.ir.graph import Block, Graph, Join, Jump, Loop, Node, Return, ScalarType, Switch, Value
from astjit.ops import OPS
from astjit.ops.effects import is_call
from astjit.ops.registry import Kind


def boxes_of(
    graph: Graph, plan: Plan | None, labels: Mapping[Value, str], spell: Callable[[str], str]
) -> tuple[Box, ...]:
    """A box for each input, node and terminator. Weights are left out: they are many, and say nothing of the flow.

    `labels` names the inputs, and `spell` puts a guard's label into the user's words.
    """
    boxes: list[Box] = []
    makers: dict[Value, int] = {}
    heads: dict[Block, int | None] = {}  # the box that control passes on its way into a block
    calls = [step for step in plan.steps() if step.kind == "call"] if plan else []
    left = Counter(_key(step.label, step.location) for step in calls)
    reasons = {_key(step.label, step.location): step.reason for step in calls}

    def fate_of(node: Node) -> Fate | None:
        if not is_call(node):
            return None
        left[key := _key(node.op, node.location)] -= 1
        if plan is None or left[key] >= 0:
            return Fate.PADDLE
        return Fate.NATIVE if plan.natives else Fate.SETTLED

    def add(
        label: str,
        uses: Iterable[Value | None],
        makes: Iterable[Value],
        head: int | None,
        location: Location | None = None,
        fate: Fate | None = None,
        reason: str = "",
    ) -> int:
        after = {makers[value] for value in uses if value in makers}
        if head is not None and max(after, default=-1) < head:
            after.add(head)
        made = list(makes)
        makers.update(dict.fromkeys(made, len(boxes)))
        layer = dotted(spell(location.layer)) if location else ""
        boxes.append(Box(label, ", ".join(map(_type, made)), tuple(sorted(after)), fate, location, reason, layer))
        return len(boxes) - 1

    for value in graph.inputs:
        if not value.is_weight:
            name = labels.get(value, "input")
            makers[value] = len(boxes)
            boxes.append(Box(name, _type(value), (), is_state="." in name))
    ends: dict[Join, list[int]] = {}  # of the arms that meet at each
    for block in graph.blocks():
        head, end = heads.get(block), block.end
        if join := next((each for each in ends if each.after is block), None):
            head = len(boxes)
            makers.update(dict.fromkeys(join.params, head))
            boxes.append(Box("join", ", ".join(map(_type, join.params)), tuple(ends.pop(join)), None, join.location))
        for node in block.nodes:
            op, fate = OPS[node.op], fate_of(node)
            label = op.attribute if op.kind in (Kind.OPERATOR, Kind.PRIMITIVE) else op.name
            reason = reasons.get(_key(node.op, node.location), "") if fate is Fate.PADDLE else ""
            add(label, node.operands, [*node.results, *node.writes], head, node.location, fate, reason)
        if isinstance(end, Switch):
            branch = add("branch", [end.subject], (), head, end.location)
            heads.update({arm: add(f"if {key!r}", (), (), branch) for key, arm in end.arms.items()})
        elif isinstance(end, Loop):
            heads[end.body] = add("loop", end.initial, end.params, head, end.location)
        elif isinstance(end, Join):
            heads[end.body], ends[end] = head, []
        elif isinstance(end, Jump) and isinstance(end.target, Join):
            ends[end.target].append(add("end", end.values, (), head))
        elif isinstance(end, Jump | Return):
            add("repeat" if isinstance(end, Jump) else "return", end.values, (), head)
    return tuple(boxes)


def _key(op: str, location: Location | None) -> tuple[object, ...]:
    """What a recorded call has in common with the plan's copy of it."""
    return op, location, location and location.layer


def _type(value: Value) -> str:
    if isinstance(value.type, ScalarType):
        return value.type.kind.__name__
    sizes = ", ".join(str(size) if isinstance(size, int) else "?" for size in value.type.shape)
    return f"{'ndarray ' * (value.type.device == 'numpy')}{value.type.dtype}[{sizes}]"
