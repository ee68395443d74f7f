"""A result that is an input with more rows, as a decoder's cache of keys is, at the cost of the new rows.

Such a result may not share memory with the input, as the caller can still write either. But it may take that of the
input's own predecessor once nobody holds it, and most of the rows lie there already. So a cache alternates between two
*rooms*, and each step copies two rows. A room is used again only if neither it nor its successor was written, and that
is known as surely as it is of a frozen weight. So only programs with frozen weights do this.
"""

import weakref
from functools import partial
from itertools import accumulate
from operator import mul
from typing import Any

import paddle

from astjit.bridge import paddle_layout, paddle_setup, paddle_tensors, paddle_watch
from astjit.bridge.paddle_tensors import inplace_version
from astjit.ir.graph import Graph, Node, Return, Value
from astjit.ir.sizes import Extents, dense_strides
from astjit.ir.verify import verified
from astjit.targets.cpu.out_arguments import watch_out_arguments

LENGTHENED = "lengthened"  # (x, owner=): a longer tensor that begins with x, which is all of the input `owner`
LEAST_BYTES = 32 << 10  # fewer are copied in less time than it takes to find a room


@verified
def lengthen_inputs(graph: Graph) -> None:
    """Restate each returned `concat` that begins with all of an input as updates of that input, `lengthened`."""
    owners = {value: value for value in graph.inputs}
    for node in graph.nodes():
        if node.op == "reshape" and node.args[0] in owners:  # as when its sizes are checked to be another's
            owners[node.result] = owners[node.args[0]]
    for block in graph.blocks():
        returned = set(block.end.values) if isinstance(block.end, Return) else set()
        joined = (node for node in block.nodes if node.op == "concat" and node.result in returned)
        if growing := [node for node in joined if node.args[0] in owners and _may_grow(node)]:
            extents = Extents(graph)
            restated = {node: _as_updates(node, owners[node.args[0]], extents) for node in growing}
            block.nodes = [new for node in block.nodes for new in restated.get(node, [node])]


def _may_grow(concat: Node) -> bool:
    """Whether its first part varies in length, and is one run of the result's memory."""
    shape, axis = concat.args[0].tensor.shape, concat.kwargs["axis"]
    return isinstance(shape[axis], Value) and all(size == 1 for size in shape[:axis])


def _as_updates(concat: Node, owner: Value, extents: Extents) -> list[Node]:
    (old, *parts), nodes = concat.args, list[Node]()
    axis, steps = concat.kwargs["axis"], dense_strides(extents.shape(concat.result))
    strides = (0,) * axis + tuple(extents.as_size(step, nodes) for step in steps[axis:])
    offsets = [extents.as_size(total, nodes) for total in accumulate(map(extents.count, concat.args[:-1]))]
    nodes.append(Node(LENGTHENED, (old,), {"owner": owner}, Value(concat.result.type), location=concat.location))
    for part, offset in zip(parts, offsets):
        place = {"offset": offset, "strides": strides}
        result = Value(concat.result.type)
        nodes.append(Node("update", (nodes[-1].result, part), place, result, location=concat.location))
    nodes[-1].result = concat.result
    return nodes


class _Room:
    """Memory with space to grow. Its *tenant* is the result that lies at its start, and shares its version."""

    __slots__ = ("capacity", "holders", "is_exposed", "memory", "shape", "spare", "start", "tenant", "used", "width")

    def __init__(self, capacity: int, dtype: Any) -> None:
        self.memory, self.capacity = paddle_tensors.empty([capacity], dtype, paddle.CPUPlace()), capacity
        self.start, self.width = self.memory.data_ptr(), self.memory.element_size()
        self.holders = paddle_layout.holders_of(self.memory)
        self.is_exposed = False  # to a write that leaves the version alone
        self.shape: list[int] = []  # the tenant's
        self.used = 0  # the tenant's elements
        self.tenant: weakref.ref[paddle.Tensor] | None = None
        self.spare: _Room | None = None  # of the tensor that the tenant was lengthened from

    @property
    def is_unwritten(self) -> bool:
        return not (self.is_exposed or inplace_version(self.memory))

    def still_holds(self, tenant: paddle.Tensor) -> bool:
        is_in_place = tenant.data_ptr() == self.start and tenant.shape == self.shape and tenant.is_contiguous()
        return is_in_place and self.is_unwritten and not inplace_version(tenant)

    def is_free_for(self, count: int) -> bool:
        return self.holders.value == 1 and count <= self.capacity and self.is_unwritten


_rooms: dict[int, _Room] = {}  # by the id of the tenant, until that is lengthened or freed


def lengthened(old: paddle.Tensor, shape: list[int], dtype: Any) -> tuple[paddle.Tensor, int]:
    """A new tensor, and how many of its first bytes are those of `old` already."""
    if not (paddle_setup.last_seen().has_strides and paddle_layout.counts_holders()):
        return paddle_tensors.empty(shape, dtype, paddle.CPUPlace()), 0
    count, *strides = reversed([*accumulate(reversed(shape), mul, initial=1)])
    previous = _rooms.pop(id(old), None)  # so only one successor ever has the use of it
    if previous and not previous.still_holds(old):
        previous = None
    if previous and (room := previous.spare) and room.is_free_for(count):
        kept = room.used * room.width
    else:
        paddle_watch.watch_writes(_expose_between)
        watch_out_arguments()
        room, kept = _Room(count + count // 2, dtype), 0
    if previous:
        previous.spare = None
    result = paddle_tensors.as_strided(room.memory, shape, strides, 0)
    room.shape, room.used, room.spare = shape, count, previous
    room.tenant, _rooms[id(result)] = weakref.ref(result, partial(_rooms.pop, id(result))), room
    return result, kept


def _expose_between(start: int, end: int) -> None:
    for newest in list(_rooms.values()):
        for room in filter(None, (newest, newest.spare)):
            room.is_exposed |= start < room.start + room.capacity * room.width and room.start < end
