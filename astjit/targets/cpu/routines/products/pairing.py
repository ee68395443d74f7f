"""Two terms of a product for one multiplication, on CPUs whose adders would otherwise stand idle.

By Winograd's identity, `a0 * b0 + a1 * b1` is `(a0 + b1) * (a1 + b0) - a0 * a1 - b0 * b1`. The last two products are
*surpluses*, which are summed once for a row of A and once for a column of B. Half of the terms are paired so, which
keeps both kinds of unit busy. Every second pair has the opposite sign, so that a mean in a row makes no surplus grow.

No row meets another, and B stays as it is. But the rounding error follows the norms of a row and a column, and not the
sizes of their terms. So a row is scaled to the size of B, and pairs are taken only where both are dense and even enough
for those two measures to be close. Any other row or weight, and any that is not finite, is multiplied plainly.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from astjit.targets.cpu.llvm import target
from astjit.targets.cpu.llvm.registers import Register, Variable
from astjit.targets.cpu.routines.code import Code

GROUP = 8  # steps of the depth
PAIRS = {0: 1.0, 4: -1.0}  # the steps of a group that are paired with the next, and their signs

# How much larger or smaller than the weight's usual element those of a row or a column may be. Errors grow by both
# factors, whose product may be twice this.
_UNEVENNESS = 16
_NEGLIGIBLE = 2.0**-12  # of the usual element
_FEW = 64  # a column may have one negligible element in so many
_SPREAD = 32  # a row of A must be spread over one in so many of its elements
_RANGE = 2.0**30  # within which, and its reciprocal, no sum overflows or underflows
_FRACTION_BITS = 11  # below the usual element. The small ones of a weight in bfloat16 have more.
_PASS_ELEMENTS = 1 << 16
_EXPONENT_BITS = 0x7F800000
_SAVED_BYTES, _INITIAL_CONTROL = 576, 0x37F  # of the x87 unit


def survey(
    weight: np.ndarray, as_stored: Callable[[np.ndarray], np.ndarray] = np.ascontiguousarray
) -> tuple[float, np.ndarray]:
    """The size of a weight's usual element, and each column's surplus. The size is 0 if pairs are not safe for it."""
    depth, columns = weight.shape
    height = max(_PASS_ELEMENTS // columns // GROUP, 4) * GROUP
    sums, masses, squares, surpluses, negligible = np.zeros((5, columns))
    rows = np.empty(depth)
    with np.errstate(all="ignore"):
        # An estimate serves, so that one pass over the memory does all.
        sample = weight[:: max(depth // GROUP, 1)]
        least = np.abs(sample).mean() * _NEGLIGIBLE
        for first in range(0, depth, height):
            sizes = np.abs(part := as_stored(weight[first : first + height]))
            rows[first : first + height] = np.einsum("kn->k", sizes) / columns
            sums += part.sum(0)
            masses += sizes.sum(0)
            squares += np.einsum("kn,kn->n", part, part)
            negligible += (sizes <= least).view(np.uint8).sum(0, np.uint16)
            for step, sign in PAIRS.items():
                surpluses += sign * np.einsum("kn,kn->n", part[step::GROUP], part[step + 1 :: GROUP])
        usual = rows.mean()
        by_rows = max(usual / rows.min(), rows.max() / usual)
        by_columns = max(usual * depth / masses.min(), math.sqrt(squares.max() / depth) / usual)
        is_even = max(by_rows, by_columns) < _UNEVENNESS and by_rows * by_columns < 2 * _UNEVENNESS
        is_dense = negligible.max() <= depth // _FEW + 2
        # Otherwise a result that must be positive could round to one that is not.
        has_both_signs = (np.abs(sums) < 0.99 * masses).all()
    if is_even and is_dense and has_both_signs and 1 / _RANGE < usual < _RANGE and not is_fixed_point(sample, usual):
        return usual, surpluses
    return 0.0, np.zeros(columns)


def is_fixed_point(sample: np.ndarray, usual: float) -> bool:
    """Whether these are integers or short binary fractions. Only a plain product of such is often exact."""
    unit = min(2.0 ** (math.floor(math.log2(usual)) - _FRACTION_BITS), 1.0)
    return bool((np.rint(units := sample / unit) == units).all())


def scales(masses: Register, squares: Register, depth: Register, usual: Register) -> tuple[Register, Register]:
    """Whether some rows may all be paired, and for each a power of two that brings it to the weight's usual size.

    The rows are given by the sums of their elements' sizes and of their squares. If they may not, the powers are 1.
    """
    count = depth.convert("sitofp", masses.dtype)
    suits = (squares > _RANGE**-2) & (squares < _RANGE**2) & (masses * masses * _SPREAD >= squares * count)
    is_paired = ~masses.code.any(~suits) & (usual > 0.0)
    ratios = (count * 3.0 / squares).intrinsic("sqrt") * usual  # a little more, since it is rounded down
    return is_paired, is_paired.select((ratios.reinterpret() & _EXPONENT_BITS).reinterpret(), 1.0)


def surplus(code: Code, group: Register, total: Register) -> Register:
    """Add to `total` a vector whose sum is the surplus of a group of a row's elements."""
    signs = code.vector([PAIRS.get(step, 0.0) for step in range(GROUP)], code.dtype)
    return (group * signs).intrinsic("fmuladd", group.shuffle([step ^ 1 for step in range(GROUP)]), total)


def add_pair(a: Sequence[Register], b: Sequence[Sequence[Register]], sign: float, totals: Sequence[Variable]) -> None:
    """Add two steps to the sums of a row, with their surpluses times the sign. `b` holds the vectors of each step."""
    for b0, b1, total in zip(b[0], b[1], totals):
        left, right = (a[0] + b1, a[1] + b0) if sign > 0 else (b1 - a[0], a[1] - b0)
        total.value = _added_in_place(left, right, total.value)


def _added_in_place(left: Register, right: Register, total: Register) -> Register:
    """A multiply-add whose result takes the register of `total`. LLVM would take a factor's, and end up spilling."""
    if total.lanes * total.dtype.bytes != (64 if "avx512f" in target.current().features else 32):
        return left.intrinsic("fmuladd", right, total)  # tests' vectors, which span several registers
    instruction = '"vfmadd231ps $2, $1, $0", "=v,v,v,0"'
    return total.code.emit(total.dtype, total.lanes, f"call {total.type} asm {instruction}({left}, {right}, {total})")


def free_registers(code: Code) -> None:
    """Put this thread's x87 unit in its initial state, in which it holds none of the registers that pairs run short of.

    Its stack is empty during any call. Its control word has to be kept, so any but the initial one prevents this.
    """
    control, area = code.stack(8), code.stack(_SAVED_BYTES, 64)
    code.write(f'call void asm sideeffect "fnstcw ($0)", "r,~{{memory}}"({control})')
    with code.when((code.load(control, "int32") & 0xFFFF).compare("eq", _INITIAL_CONTROL)):
        code.clear(area, _SAVED_BYTES)
        code.write(f'call void asm sideeffect "xrstor ($0)", "r,{{eax}},{{edx}},~{{memory}}"({area}, i32 1, i32 0)')
