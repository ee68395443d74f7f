"""One kernel for layers that differ only in size, wherever fixed sizes would not make it faster.

A network has the same few kernels at dozens of sizes, and compiling them is most of its warm-up. What a kernel gains
from fixed sizes lies in its innermost loop: no tail, and short sums written out. So one that runs there in whole
unrolled vectors keeps just that knowledge, and takes its sizes as arguments.
"""

import struct
from dataclasses import replace
from itertools import starmap

from astjit.ir.sizes import Extent, atom
from astjit.targets.cpu.kernels.kernel import MOST_COPIES, Argument, Kernel, Launch
from astjit.targets.cpu.kernels.nests import SHORT_ROW
from astjit.targets.cpu.kernels.stages import INDEXED, Affine, Instruction

_MOST_DISTANCES = 8  # each takes a register
_LEAST_COUNT = 64


def shared(launch: Launch) -> Launch:
    """The launch, with a kernel that serves other sizes too if that costs nothing."""
    kernel, step = launch.kernel, launch.kernel.lanes * MOST_COPIES
    distances = _fixed_distances(kernel)
    if not _runs_in_whole_vectors(kernel, step) or len(distances) > _MOST_DISTANCES:
        return launch
    arguments, dtypes = list(launch.arguments), list(kernel.arguments)

    def taken(argument: Argument, dtype: str) -> int:
        arguments.append(argument)
        dtypes.append(dtype)
        return len(arguments) - 1

    def varying(size: Extent, unit: int = 1) -> Extent:
        return atom(taken(size // unit, "int64")) * unit if isinstance(size, int) else size

    loops = (*map(varying, kernel.loops[:-1]), varying(kernel.loops[-1], step))
    named: dict[Extent, Extent] = {distance: varying(distance) for distance in distances}
    counts = _counts(kernel)

    def general(number: int, each: Instruction) -> Instruction:
        if number in counts:
            return each._replace(op="scalar", detail=taken((counts[number], each.dtype), each.dtype))
        if each.at is None:
            return each
        offset, *strides = (named.get(distance, distance) for distance in (each.at.offset, *each.at.strides))
        return each._replace(at=Affine(offset, tuple(strides)))

    body = tuple(starmap(general, enumerate(kernel.body)))
    kernel = replace(kernel, loops=loops, body=body, arguments=tuple(dtypes), splits=kernel.rows > 0)
    return replace(launch, kernel=kernel, arguments=tuple(arguments))


def _fixed_distances(kernel: Kernel) -> list[int]:
    """Its offsets and strides, but for the plainest."""
    distances = (distance for each in kernel.body if each.at for distance in (each.at.offset, *each.at.strides))
    return list(dict.fromkeys(each for each in distances if isinstance(each, int) and each not in (0, 1)))


def _counts(kernel: Kernel) -> dict[int, float]:
    """The instructions that are large whole numbers to divide by, as a mean does, and those numbers."""
    divisors = [each.args[1] for each in kernel.body if each.op == "div" and kernel.body[each.args[1]].op == "literal"]
    numbers = {at: struct.unpack(">d", bytes.fromhex(kernel.body[at].detail[2:]))[0] for at in divisors}
    return {at: number for at, number in numbers.items() if number >= _LEAST_COUNT and number.is_integer()}


def _runs_in_whole_vectors(kernel: Kernel, step: int) -> bool:
    """Whether its innermost loop is a dense one of several such steps, and no short row that it reduces."""
    last = len(kernel.loops) - 1
    if kernel.vector != last or kernel.tile is not None:
        return False
    is_dense = all(each.op not in INDEXED and (not each.at or each.at.strides[last] in (0, 1)) for each in kernel.body)
    length, least = kernel.loops[last], SHORT_ROW * kernel.lanes if kernel.rows == last else step
    return is_dense and isinstance(length, int) and length > least and length % step == 0
