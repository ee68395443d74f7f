"""A tile for a source that is about half zeros, as after a ReLU: it multiplies only the elements that are not.

It holds one pixel by a wide panel. Each multiply-add then reads its own weights, which is just as fast while they are
in the first-level cache. So a `Pass` is one short run. If the weights are finite, skipping changes no bit of a sum.
"""

from collections.abc import Mapping
from functools import reduce
from operator import or_

from astjit.ir.graph import Node, Value
from astjit.ir.primitives import VIEWS
from astjit.ir.rewrite import count_elements
from astjit.targets.cpu.llvm import jit, target
from astjit.targets.cpu.llvm.registers import Register, Variable
from astjit.targets.cpu.routines.channels_last.panels import Pass, passing
from astjit.targets.cpu.routines.code import LINE_BYTES, Code, Pointer, ceil_div

BYTE, LONGEST_RUN = 8, 64  # a run has a mask of whole bytes, which fits a word

_RECTIFIED = 0.5  # the share of zeros after a ReLU
_AFTER_RESIDUAL = 0.72  # of those of a residual, which is never negative and so leaves fewer sums below zero
_LEAD = 3  # pixels, by which the source is fetched ahead


def shares_of_zeros(nodes: list[Node]) -> Mapping[Value, float]:
    """A guess at how much of each value is zero. It only chooses a routine."""
    shares: dict[Value, float] = {}
    definitions = {value: node for node in nodes for value in node.results}

    def is_made_by(value: Value, *ops: str) -> bool:
        return value in definitions and definitions[value].op in ops

    def is_zero(value: Value) -> bool:
        return is_made_by(value, "full") and definitions[value].args[0] == 0

    for node in nodes:
        if node.op in ("select", "maximum") and any(map(is_zero, node.args)):
            terms = (term for value in node.args if is_made_by(value, "add") for term in definitions[value].args)
            shares[node.result] = min((shares[x] * _AFTER_RESIDUAL for x in terms if x in shares), default=_RECTIFIED)
        elif node.op in (*VIEWS, "select", "minimum", "mul"):  # a ceiling or a gate keeps them
            others = [value for value in node.args[node.op == "select" :] if not is_made_by(value, "full", "broadcast")]
            if len(others) == 1 and others[0] in shares:
                shares[node.result] = shares[others[0]]
        elif node.op == "concat" and (total := count_elements(node.args)):
            shares[node.result] = sum(shares.get(value, 0) * count_elements([value]) for value in node.args) / total
    return shares


def multiply(cpu: target.Target, dtype: str, width: int, run: int) -> jit.MachineCode:
    """The code of a `Pass` over one segment of this length, for a panel of `width` vectors."""
    code = Code(dtype)
    line, columns = code.line, range(0, width * code.lanes, code.lanes)
    with passing(code) as work:
        a, share = work.a + work.segments[0], ceil_div(work.panel * (run * code.itemsize), work.pixels)

        def row(pixel: Register) -> Pointer:
            return a + work.starts[code.min(pixel, work.pixels - 1)]

        # A pixel's mask is found while the one before is computed, or the loop over its bits would wait for it.
        following = Variable(_mask(a + work.starts[0], run))
        for pixel in code.loop(0, work.pixels, carried=[following]):
            bits, following.value = Variable(following.value), _mask(row(pixel + 1), run)
            source, cells, later = a + work.starts[pixel], work.sums + pixel * work.pitch, row(pixel + _LEAD)
            for offset in range(0, run, line):
                (later + offset).prefetch()
            for byte in code.loop(pixel * share, (pixel + 1) * share, LINE_BYTES):
                (work.ahead + byte).prefetch()
            sums = code.sums(width)
            with code.when(work.accumulate > 0, *sums):
                for column, total in zip(columns, sums):
                    total.value = (cells + column).load(code.lanes)
            with code.when(work.accumulate <= 0):
                for start, step in (work.first_wanted, work.first_step), (work.second_wanted, work.second_step):
                    for offset in range(0, columns.stop, line):
                        (start + pixel * step + offset).prefetch()
            _add_terms(code, work, source, bits, sums)
            for column, total in zip(columns, sums):
                (cells + column).store(total.value)
    return code.compile()


def _mask(source: Pointer, run: int) -> Register:
    """A bit for each element of a run that is not zero."""
    code, masks = source.address.code, []
    for start in range(0, run, BYTE):  # LLVM would pack wider ones by shuffles
        flags = (source + start).load(BYTE).compare("ne", 0.0)
        masks.append(code.emit("int8", 1, f"bitcast {flags} to i8").convert("zext", "int64").apply("shl", start))
    return reduce(or_, masks)


def _add_terms(code: Code, work: Pass, source: Pointer, bits: Variable, sums: list[Variable]) -> None:
    for _ in code.loop(0, bits.value.intrinsic("ctpop"), carried=[bits, *sums]):
        k = code.call("int64", "llvm.cttz.i64", bits.value, code.constant(True, "bool"))
        factor, weights = source[k].spread(code.lanes), work.b + k * work.panel
        for index, total in enumerate(sums):
            total.value = factor.intrinsic("fmuladd", (weights + index * code.lanes).load(code.lanes), total.value)
        bits.value &= bits.value - 1
