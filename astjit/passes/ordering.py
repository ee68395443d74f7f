"""Reorder a block's nodes into as few runs of native nodes as possible.

Nodes get *phases*: even ones run in Python and odd ones natively. Each node first takes the earliest phase that it can.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby

from astjit.ir.graph import Node, Value
from astjit.ir.rewrite import holds_memory, is_scalar_node, requires_grad, touches_list
from astjit.ops import effects
from astjit.passes.aliases import Aliases

IsNative = Callable[[Node], bool]
Needs = dict[Node, list[Node]]


@dataclass(eq=False)
class Run:
    """Neighbouring nodes that all run natively, or all in Python."""

    is_native: bool
    nodes: list[Node] = field(default_factory=list)
    is_differentiated: bool = False  # whether a result that requires a gradient is used after the run


def schedule(nodes: list[Node], live_out: set[Value], is_native: IsNative, aliases: Aliases) -> list[Run]:
    """Order a block's nodes into runs. `live_out` is what is used after the block."""
    phases = _assign_phases(nodes, _dependencies(nodes, aliases), is_native)
    groups = groupby(sorted(nodes, key=phases.__getitem__), lambda node: phases[node] % 2 == 1)
    runs = [Run(native, list(group)) for native, group in groups]
    if runs and not runs[0].is_native and all(map(is_native, runs[0].nodes)):  # only scalars, which go either way
        runs[:2] = [Run(True, [node for run in runs[:2] for node in run.nodes])]

    ordered: list[Run] = []
    used_later = set(live_out)
    for run in reversed(runs):
        ordered += _split_by_gradient(run.nodes, used_later) if run.is_native else [run]
        used_later.update(value for node in run.nodes for value in node.operands)
    return ordered[::-1]


def _dependencies(nodes: list[Node], aliases: Aliases) -> Needs:
    """What must run before each node: its operands' producers, and whatever its effects are ordered with."""
    needs: Needs = {}
    producers: dict[Value, Node] = {}
    last_write: dict[Value, Node] = {}
    readers: dict[Value, list[Node]] = defaultdict(list)
    last_draw: list[Node] = []
    last_on_list: list[Node] = []  # a list grows in place
    last_check: list[Node] = []
    gradients: list[Node] = []  # these read whatever autograd has saved, so no write may overtake them
    for node in nodes:
        operands = node.operands
        needs[node] = before = last_check + [producers[value] for value in operands if value in producers]
        for memory in {aliases.class_of(value) for value in operands if holds_memory(value)}:
            if memory in last_write:
                before.append(last_write[memory])
            readers[memory].append(node)
        for memory in set(map(aliases.class_of, node.writes)):
            before += [reader for reader in readers.pop(memory, ()) if reader is not node]
            last_write[memory] = node
        if node.writes:
            before += gradients
        if node.op == effects.GRAD:
            gradients.append(node)
        if effects.is_random(node):
            before += last_draw
            last_draw = [node]
        if touches_list(node):
            before += last_on_list
            last_on_list = [node]
        if node.op == "expect":
            last_check = [node]
        producers.update(dict.fromkeys(node.results, node))
    return needs


def _assign_phases(nodes: list[Node], needs: Needs, is_native: IsNative) -> dict[Node, int]:
    earliest: dict[Node, int] = {}
    for node in nodes:
        phase = max(map(earliest.__getitem__, needs[node]), default=0)
        fits = (phase % 2 == 1 or is_scalar_node(node)) if is_native(node) else phase % 2 == 0
        earliest[node] = phase if fits else phase + 1

    # A value that is made early only to wait costs memory and fusion, unless it is made from one that is at hand then.
    # Stores wait too: what is written after the last possible exit needs no backup.
    movable = {node for node in nodes if (earliest[node] % 2 == 1 and node.op != "expect") or node.op == effects.STORE}
    latest = _postpone(movable, needs, earliest)
    for node in nodes:
        at_hand = (other for other in needs[node] if earliest[other] == earliest[node] and other.op != "expect")
        if not effects.is_view(node) and any(other not in movable for other in at_hand):
            if node.op != effects.STORE:
                movable.discard(node)
        elif latest[node] == earliest[node]:
            movable.discard(node)
    return _postpone(movable, needs, earliest)


def _postpone(movable: set[Node], needs: Needs, earliest: dict[Node, int]) -> dict[Node, int]:
    last = max(earliest.values(), default=0)
    deadlines: dict[Node, int] = {}
    phases = dict(earliest)
    for node in reversed(earliest):
        if node in movable:
            deadline = deadlines.get(node, last + 1 if node.op == effects.STORE else last)
            phases[node] = deadline - (deadline - earliest[node]) % 2
        for other in needs[node]:
            deadlines[other] = min(deadlines.get(other, phases[node]), phases[node])
    return phases


def _split_by_gradient(nodes: list[Node], used_later: set[Value]) -> list[Run]:
    """Cut native nodes into runs, last first, into each of which gradients come back through one node only.

    Autograd may start from, stop at, hook or never reach any tensor that leaves a run. So each such tensor ends a run,
    which holds just the nodes whose gradients all pass through it.
    """
    if not any(requires_grad(value) and value in used_later for node in nodes for value in node.results):
        return [Run(True, nodes)]
    runs = [Run(True)]
    has_gradients = False  # whether the newest run holds a differentiable node
    users: dict[Value, set[int]] = defaultdict(set)
    for node in reversed(nodes):
        tracked = list(filter(requires_grad, node.results))
        homes = {home for value in node.results for home in users[value]}
        home = max(homes, default=len(runs) - 1)
        if tracked and (len(homes) > 1 or not used_later.isdisjoint(tracked)):
            if has_gradients:
                runs.append(Run(True))
            home = len(runs) - 1
            runs[home].is_differentiated = True
        if home == len(runs) - 1:
            has_gradients |= bool(tracked)
        runs[home].nodes.append(node)
        for value in node.operands:
            users[value].add(home)
    for run in runs:
        run.nodes.reverse()
    return runs
