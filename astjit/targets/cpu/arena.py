"""Where each buffer lives: in a tensor that is returned, in a loop's variable, or in the arena, planned by liveness.

Blocks are laid end to end, each before those below it, and a buffer lives from its first mention to its last, or to
the end of any loop that it was made outside of. A join's parameter points at what it was given, so a mention of it is
one of every buffer that it may be. Buffers of static size share the arena's slot 0 at fixed offsets; the others take
turns in further slots, which grow at run time. Each pile has a slot to itself.
"""

from bisect import insort
from collections import Counter
from typing import NamedTuple

from astjit.ir.graph import Block, Join, Jump, Loop, Node, Return, Target, Value
from astjit.ops.effects import MEMBER, PUSH
from astjit.targets.cpu.kernels.kernel import Launch
from astjit.targets.cpu.kernels.stages import Buffer
from astjit.targets.cpu.schedule import Schedule, in_memory, passed_on, tensors

_ALIGNMENT = 64


class _Life(NamedTuple):
    block: Block
    first: int


class MemoryPlan:
    """The place of every buffer of a schedule that is not an input or a constant."""

    def __init__(self, schedule: Schedule) -> None:
        self.outputs: dict[Buffer, Value] = {}  # computed straight into the tensor of this Value
        self.next_values: dict[Buffer, Value] = {}  # computed into the spare of this loop parameter
        self.pairs: dict[Value, tuple[Buffer, Buffer]] = {}  # a parameter's two buffers, which swap
        self.offsets: dict[Buffer, int] = {}
        self.slots: dict[Buffer, int] = {}
        self.static_bytes = 0
        self._schedule = schedule
        self._time = 0
        self._born: dict[Buffer, _Life] = {}
        self._last: dict[Buffer, int] = {}
        self._defined: dict[Value, int] = {}
        self._loops: dict[Block, tuple[Loop, ...]] = {schedule.graph.body: ()}  # those around each block
        self._starts: dict[Target, int] = {}
        self._ends: dict[Loop, int] = {}
        self._outlives: list[tuple[Buffer, Loop]] = []
        self._meanings: dict[Buffer, dict[Buffer, None]] = {}  # the buffers that each parameter may be
        self._jumps = Counter(block.end.target for block in schedule.steps if isinstance(block.end, Jump))
        graph = schedule.graph
        given = [*graph.inputs, *(node.result for node in graph.nodes() if node.op in ("constant", MEMBER))]
        given += [param for target in graph.targets() for param in target.params]
        self._given = {schedule.buffers[value] for value in given if value in schedule.buffers}

        for block in schedule.steps:
            self._visit(block)
        for buffer, loop in self._outlives:
            self._last[buffer] = max(self._last[buffer], self._ends[loop])
        for root, param in self.next_values.items():
            self._last.update({buffer: max(self._last[buffer], self._last[root]) for buffer in self.pairs[param]})
        in_arena = [buffer for buffer in self._born if self._is_unplaced(buffer)]
        self._assign_offsets([buffer for buffer in in_arena if isinstance(buffer.count, int)])
        self._assign_slots([buffer for buffer in in_arena if not isinstance(buffer.count, int)])
        piles = dict.fromkeys(node.kwargs["pile"] for node in graph.nodes() if node.op == PUSH)
        self.piles = {pile: slot for slot, pile in enumerate(piles, 1 + max(self.slots.values(), default=0))}

    def _visit(self, block: Block) -> None:
        """Note when each buffer of a block is in use, and place those that its end takes."""
        buffers, end = self._schedule.buffers, block.end
        for step in self._schedule.steps[block]:
            if isinstance(step, Node):
                self._defined.update(dict.fromkeys(step.results, self._time))
            if isinstance(step, Launch):
                self._mention(block, step.buffers)
            elif step.op != "constant":
                self._mention(block, [buffers[value] for value in in_memory(step) + tensors(step.results)])
        mentioned = [buffers[value] for value in passed_on(block)]
        inner = self._loops[block]
        if isinstance(end, Loop):
            for param in end.params:
                if whole := buffers.get(param):
                    self.pairs[param] = pair = Buffer(whole.dtype, whole.count), Buffer(whole.dtype, whole.count)
                    self._meanings[whole] = dict.fromkeys(pair)
                    mentioned += pair
                    self._outlives += [(buffer, end) for buffer in pair]
            inner = (*inner, end)
            self._starts[end] = self._time + 1
        self._mention(block, mentioned)
        self._loops.update(dict.fromkeys(block.children, inner))
        self._ends.update(dict.fromkeys(self._loops[block], self._time))
        if isinstance(end, Return):
            self._place_outputs(block)
        elif isinstance(block.target, Join):
            for param, value in block.bindings:
                if param in buffers:
                    self._meanings.setdefault(buffers[param], {}).update(dict.fromkeys(self._roots([buffers[value]])))
        elif isinstance(end, Jump):
            self._place_next_values(block, end)

    def _roots(self, buffers: list[Buffer]) -> list[Buffer]:
        return [root for buffer in buffers for root in self._meanings.get(buffer.root, [buffer.root])]

    def _mention(self, block: Block, buffers: list[Buffer]) -> None:
        for root in self._roots(buffers):
            if root not in self._given:
                first = self._born.setdefault(root, _Life(block, self._time)).first
                self._last[root] = self._time
                self._outlives += [(root, loop) for loop in self._loops[block] if first < self._starts[loop]]
        self._time += 1

    def _is_unplaced(self, buffer: Buffer) -> bool:
        return buffer in self._born and buffer not in self.outputs and buffer not in self.next_values

    def _movable(self, value: Value) -> Buffer | None:
        buffer = self._schedule.buffers[value]
        is_whole = buffer.offset == 0 and buffer.count == buffer.root.count != 0
        return buffer.root if is_whole and self._is_unplaced(buffer.root) else None

    def _place_outputs(self, block: Block) -> None:
        for value in passed_on(block):
            if (root := self._movable(value)) and self._born[root].block is block:
                scalars = self._schedule.extents.scalars(value)
                if all(self._defined.get(scalar, -1) < self._born[root].first for scalar in scalars):
                    self.outputs[root] = value

    def _place_next_values(self, block: Block, jump: Jump) -> None:
        """Compute values straight into spares. Each needs one writer on any path: next to the jump, or the only one."""
        for param, value in block.bindings:
            if param in self.pairs and (root := self._movable(value)):
                life = self._born[root]
                is_only_writer = life.block is block or self._jumps[jump.target] == 1
                fits = root.count == self.pairs[param][0].count
                if is_only_writer and fits and life.first >= self._starts[jump.target]:
                    self.next_values[root] = param

    def _assign_offsets(self, buffers: list[Buffer]) -> None:
        live: list[tuple[int, int, int]] = []  # start, stop and last use, in order of address
        for buffer in buffers:
            assert isinstance(buffer.bytes, int)
            size = -(-buffer.bytes // _ALIGNMENT) * _ALIGNMENT
            live = [entry for entry in live if entry[2] >= self._born[buffer].first]
            offset = 0
            for start, stop, _ in live:
                if offset + size <= start:
                    break
                offset = max(offset, stop)
            insort(live, (offset, offset + size, self._last[buffer]))
            self.offsets[buffer] = offset
            self.static_bytes = max(self.static_bytes, offset + size)

    def _assign_slots(self, buffers: list[Buffer]) -> None:
        tenants: list[Buffer] = []
        for buffer in buffers:
            free = [slot for slot, tenant in enumerate(tenants) if self._last[tenant] < self._born[buffer].first]
            slot = min(free, key=lambda slot: tenants[slot].bytes != buffer.bytes, default=len(tenants))
            tenants[slot : slot + 1] = [buffer]
            self.slots[buffer] = 1 + slot
