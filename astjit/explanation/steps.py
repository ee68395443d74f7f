"""A recorded graph as a list of steps, each with what became of it."""

from collections import Counter
from collections.abc import Iterable

from astjit.compiler import Executable
from astjit.diagnostics.diagnostic import Location
from astjit.explanation.report import Fate, Step
from astjit.ir.graph import Block, Graph, Jump, Loop, Node, Return, ScalarType, Switch, Value
from astjit.ops.effects import is_call


def steps_of(graph: Graph, executable: Executable | None) -> tuple[Step, ...]:
    """Weights are left out: there is one or two for every other step, and they say nothing of the flow."""
    steps: list[Step] = []
    makers: dict[Value, int] = {}
    heads: dict[Block, int] = {}  # the step that control passes on its way into a block
    is_native = executable is not None and executable.counts.native_calls > 0
    left = Counter((node.op, node.location) for node in (executable.graph if executable else graph).nodes())

    def fate_of(node: Node) -> Fate | None:
        if not is_call(node):
            return None
        left[node.op, node.location] -= 1
        return Fate.PADDLE if left[node.op, node.location] >= 0 else Fate.NATIVE if is_native else Fate.SETTLED

    def add(
        label: str,
        uses: Iterable[Value | None],
        makes: Iterable[Value],
        head: int | None,
        location: Location | None = None,
        fate: Fate | None = None,
    ) -> int:
        after = {makers[value] for value in uses if value in makers}
        if head is not None and max(after, default=-1) < head:
            after.add(head)
        made = list(makes)
        makers.update(dict.fromkeys(made, len(steps)))
        steps.append(Step(label, ", ".join(map(_type, made)), tuple(sorted(after)), fate, location))
        return len(steps) - 1

    for value in graph.inputs:
        if not value.is_weight:
            add(value.name or "input", (), [value], None)
    for block in graph.blocks():
        head, end = heads.get(block), block.end
        for node in block.nodes:
            label = node.op.removeprefix("operator.").removeprefix("scalar.")
            add(label, node.operands, [*node.results, *node.writes], head, node.location, fate_of(node))
        if isinstance(end, Switch):
            branch = add("branch", [end.subject], (), head, end.location)
            heads.update({arm: add(f"if {key!r}", (), (), branch) for key, arm in end.arms.items()})
        elif isinstance(end, Loop):
            heads[end.body] = add("loop", end.initial, end.params, head, end.location)
        elif isinstance(end, Jump | Return):
            add("repeat" if isinstance(end, Jump) else "return", end.values, (), head)
    return tuple(steps)


def _type(value: Value) -> str:
    if isinstance(value.type, ScalarType):
        return value.type.kind.__name__
    sizes = ", ".join(str(size) if isinstance(size, int) else "?" for size in value.type.shape)
    return f"{'ndarray ' * (value.type.device == 'numpy')}{value.type.dtype}[{sizes}]"
