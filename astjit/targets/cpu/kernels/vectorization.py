"""A cost model that picks the loop to run in vector lanes, and the loop to pair with it for a transposition."""

import math
from collections.abc import Sequence

from astjit.ir.sizes import Extent, estimate, product
from astjit.targets.cpu.kernels.expansions import COMBINERS
from astjit.targets.cpu.kernels.fusion import Group
from astjit.targets.cpu.kernels.stages import INDEXED, Buffer, Instruction, weight_of
from astjit.targets.cpu.llvm import target
from astjit.targets.cpu.llvm.lanes import MOST_SHUFFLED_STRIDE

_HORIZONTAL_COST = 48  # of combining lanes; it is mostly latency, which a short row cannot hide
_HEAVIEST_TILED = 48
_CACHE_WAY = 1024  # elements; lanes that store this far apart evict each other from the first-level cache


def loops_of(body: Sequence[Instruction], kept: int, every: int) -> list[int]:
    """For each instruction, a bit for each loop that its value changes with. `kept` are the loops not reduced."""
    masks: list[int] = []
    for op, _, args, _, at in body:
        mask = sum(1 << loop for loop, stride in enumerate(at.strides) if stride != 0) if at else 0
        for arg in args:
            mask |= masks[arg]
        masks.append(kept if op in COMBINERS else every if op in ("cumsum", *INDEXED) else mask)
    return masks


def lane_count(body: list[Instruction]) -> int:
    """How many elements to take at once: the narrowest float fills a vector, and wider values take several."""
    floats = [each.dtype.bytes for each in body if each.dtype.is_float]
    widths = floats or [each.dtype.bytes for each in body if each.op in ("load", "store")]
    return target.current().vector_bytes // max(4, min(widths, default=4))


def vector_loop(group: Group, body: list[Instruction], lanes: int) -> int | None:
    """The loop whose vectorisation leaves the fewest instructions for each element, if any beats scalar code."""
    every = (1 << len(group.loops)) - 1
    swept = sum(1 << loop for loop, reduced in enumerate(group.reduced) if reduced)
    masks = loops_of(body, every & ~swept, every)
    row = estimate(product(extent for extent, reduced in zip(group.loops, group.reduced) if reduced))

    def is_once_a_row(instruction: Instruction, mask: int) -> bool:
        return not (mask & swept or instruction.op in COMBINERS)

    def cost(loop: int) -> float:
        bit, extent = 1 << loop, estimate(group.loops[loop])
        total = 1 / extent  # for entering the loop
        for each, mask in zip(body, masks):
            accumulates = each.op in COMBINERS or each.op == "cumsum"
            if accumulates and bit & swept:
                total += math.inf if each.op == "cumsum" else _HORIZONTAL_COST / row
            price: float = each.cost
            if isinstance(each.detail, Buffer) and each.at and mask & bit:
                distance = each.args if each.op == "load" else each.args[1:]
                is_indirect = any(masks[arg] & bit for arg in distance)
                price = _access_cost(each.op, None if is_indirect else each.at.strides[loop], lanes)
            runs = math.ceil(extent / lanes) if mask & bit or accumulates else 1  # what does not change is hoisted
            total += price * runs / extent / (row if is_once_a_row(each, mask) and not bit & swept else 1)
        return total

    scalar = sum(each.cost / (row if is_once_a_row(each, mask) else 1) for each, mask in zip(body, masks))
    best = min(reversed(range(len(group.loops))), key=cost, default=None)
    return best if best is not None and cost(best) <= scalar + 1 else None


def _access_cost(op: str, stride: Extent | None, lanes: int) -> float:
    if stride == 1:
        return 1
    if op in INDEXED:
        return math.inf  # two lanes might write to one place
    if op == "load" and isinstance(stride, int) and 0 < abs(stride) <= MOST_SHUFFLED_STRIDE:
        return 2 * abs(stride)
    # Lanes that are far apart each need a cache line of their own.
    distance = 1 if stride is None else abs(estimate(stride))
    price = 1 if op == "load" else 6 if isinstance(stride, int) and stride % _CACHE_WAY == 0 else 1.5
    return lanes * price * (1 + math.log2(1 + distance) / 8)


def tile_loop(group: Group, body: list[Instruction], vector: int | None, lanes: int) -> int | None:
    """The loop along which a load that is strided in the vector loop is contiguous, if transposing tiles pays."""
    if vector is None or any(group.reduced) or weight_of(body) > _HEAVIEST_TILED:
        return None
    for each in body:
        if each.op == "load" and not each.args and each.at and each.at.strides[vector] not in (0, 1):
            for loop, stride in enumerate(each.at.strides):
                if stride == 1 and min(estimate(group.loops[loop]), estimate(group.loops[vector])) >= lanes:
                    return None if body[-1].op in INDEXED else loop
    return None
