"""How narrow numbers lie in memory, and which instruction multiplies them on each CPU.

All is counted in *words* of 32 bits. A weight is cut into *panels* of two vectors of columns. At each *step* along the
depth, a tile loads the next words of a panel and multiplies them by one word of each row. A convolution's rows
are pixels, and its panels run through the depth once for each *tap* of the window.

In int8 a word is four terms, and sixteen steps are a *block*. A row has a scale for each block, so an outlying channel
coarsens only its 63 neighbours. The scales hold the integers within the limits below, which are what AVX2 needs to add
up a whole block in 16 bits. Every CPU keeps them, so that all compute the same integers.
"""

from enum import Enum
from typing import Any, NamedTuple

from astjit.targets.cpu.llvm.target import Target
from astjit.targets.cpu.routines.code import ceil_div, round_up

BLOCK_STEPS = 16
BLOCK = 4 * BLOCK_STEPS  # byte `i` of a block's word `j` is its term `BLOCK_STEPS * i + j`
SCALE, START, BLOCK_WORDS = range(BLOCK_STEPS, BLOCK_STEPS + 3)  # in a row, two words follow each block's terms

# `pmaddubsw` saturates the sum of two products. With weights of up to 255, the two terms of a row may come to 128.
LARGEST = 127
# Each half of a block is summed in 16 bits. That sum is at most the product of its operands' Euclidean lengths, each of
# which rounding may lengthen by half the root of 32.
WEIGHT_LENGTH, ROW_LENGTH = 220, 144

_LEAST_SIDE = 32
_LEAST_ELEMENTS = 1 << 12
# What int8 costs, in multiply-adds of float32. The zeros that fill up a block count too.
_TERM_COST, _WIDENED_TERM_COST = 0.3, 0.45
_ROUNDING_COST, _ROW_COST = 16, 512  # for each element of a row, and for the row


class Kind(Enum):
    """What a word of a weight holds. The value is the number of terms."""

    BYTES = 4  # in int8
    PAIRS = 2  # in bfloat16
    HALVES = 1  # in bfloat16, for two columns. They are widened, and multiply rows in float32.


class Instruction(NamedTuple):
    """An intrinsic of LLVM that multiplies the terms in each lane and adds them up."""

    name: str
    operands: str  # their dtype, as the intrinsic is declared
    widening: str = ""  # if it gives sums of 16 bits and adds them to nothing: the intrinsic that joins two of those


# By precision and bytes of a vector: the feature that a CPU needs, and its instruction. The best comes first.
_INSTRUCTIONS = {
    ("int8", 64): {
        "avx512vnni": Instruction("x86.avx512.vpdpbusd.512", "int32"),
        "avx512bw": Instruction("x86.avx512.pmaddubs.w.512", "int8", "x86.avx512.pmaddw.d.512"),
    },
    ("int8", 32): {
        "avxvnni": Instruction("x86.avx512.vpdpbusd.256", "int32"),
        "avx2": Instruction("x86.avx2.pmadd.ub.sw", "int8", "x86.avx2.pmadd.wd"),
    },
    ("int8", 16): {
        "dotprod": Instruction("aarch64.neon.sdot.v4i32.v16i8", "int8"),
        "ssse3": Instruction("x86.ssse3.pmadd.ub.sw.128", "int8", "x86.sse2.pmadd.wd"),
    },
    ("bfloat16", 64): {"avx512bf16": Instruction("x86.avx512bf16.dpbf16ps.512", "bfloat16")},
    ("bfloat16", 16): {"bf16": Instruction("aarch64.neon.bfdot.v4f32.v8bf16", "bfloat16")},
}


class Format(NamedTuple):
    """A precision as one CPU computes it. Its methods take ints or registers, and give numbers of words.

    A weight in int8 begins with two vectors over the depth, its *factors* and its *mean*, and each panel ends with its
    columns' scales and shares of that mean; see `narrow.weights`. A row ends with its product with the mean.
    """

    kind: Kind
    panel: int
    instruction: Instruction | None = None
    bias: int = 0  # that is added to each weight, because x86 takes one operand as unsigned

    @property
    def precision(self) -> str:
        return "int8" if self.kind is Kind.BYTES else "bfloat16"

    @property
    def widening(self) -> str:
        return self.instruction.widening if self.instruction else ""

    @property
    def step_words(self) -> int:
        return self.panel // 2 if self.kind is Kind.HALVES else self.panel

    def suits(self, depth: int, columns: int, taps: int = 1) -> bool:
        """Whether a weight repays rounding the rows. A small one also has too few terms for its errors to cancel."""
        elements = taps * depth * columns
        if min(depth, columns) < _LEAST_SIDE or elements < _LEAST_ELEMENTS:
            return False
        if self.kind is not Kind.BYTES:
            return True
        term = _WIDENED_TERM_COST if self.widening else _TERM_COST
        cost = self.padded(depth) * (taps * columns * term + _ROUNDING_COST) + _ROW_COST
        return depth >= BLOCK * 3 // 4 and cost < elements

    def padded(self, depth: Any) -> Any:
        """The terms of a row, with the zeros that fill up its last block or word."""
        return round_up(depth, BLOCK if self.kind is Kind.BYTES else self.kind.value)

    def steps(self, depth: Any) -> Any:
        return ceil_div(self.padded(depth), self.kind.value)

    def header_words(self, depth: Any) -> Any:
        return 2 * self.padded(depth) if self.kind is Kind.BYTES else 0

    def panel_words(self, depth: Any, taps: Any = 1) -> Any:
        return taps * self.steps(depth) * self.step_words + 2 * self.panel * (self.kind is Kind.BYTES)

    def weight_words(self, depth: Any, columns: Any, taps: int = 1) -> Any:
        return ceil_div(columns, self.panel) * self.panel_words(depth, taps) + self.header_words(depth)

    def row_words(self, depth: Any) -> Any:
        if self.kind is Kind.BYTES:
            return ceil_div(depth, BLOCK) * BLOCK_WORDS + 1
        return round_up(self.steps(depth), self.panel // 4)  # they are stored half a vector at a time


def format_for(cpu: Target, precision: str) -> Format | None:
    """None for float32, and for int8 on a CPU that has no instruction to gain by it."""
    panel, known = cpu.vector_bytes // 2, _INSTRUCTIONS.get((precision, cpu.vector_bytes), {})
    instruction = next((known[feature] for feature in known if feature in cpu.features), None)
    if precision == "bfloat16":
        return Format(Kind.PAIRS if instruction else Kind.HALVES, panel, instruction)
    return instruction and Format(Kind.BYTES, panel, instruction, bias=128 * cpu.is_x86)
