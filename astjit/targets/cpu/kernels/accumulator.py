"""The running result of a reduction or a scan.

Elements go into a `partial` result, which is `flush`ed into the `total` after a short run. Float sums so stay as
accurate as pairwise ones: the runs are short, and the total of a long float32 sum is a float64.
"""

import math

from astjit.ir.dtypes import DType
from astjit.targets.cpu.kernels.expansions import COMBINERS
from astjit.targets.cpu.llvm.arithmetic import cast, compute, least
from astjit.targets.cpu.llvm.assembly import Module
from astjit.targets.cpu.llvm.registers import Register, Variable


class Accumulator:
    def __init__(self, code: Module, op: str, dtype: DType, lanes: int, is_long: bool) -> None:
        self._is_scan = op == "cumsum"
        self._combiner = "add" if self._is_scan else COMBINERS[op]
        self.is_float_sum = op == "reduce_sum" and dtype.is_float
        identity = _identity(self._combiner, dtype)
        self._identity = code.constant(identity, dtype, lanes)
        self.partial = Variable(self._identity)
        self.total = Variable(code.constant(identity, "float64" if is_long and self.is_float_sum else dtype, lanes))

    def begin(self) -> None:
        self.partial.value = self.total.value if self._is_scan else self._identity

    def add(self, element: Register, active: Register | None) -> Register:
        element = element.spread(self._identity.lanes)
        if active:
            element = active.select(element, self._identity)
        self.partial.value = self._combine(self.partial.value, element)
        return self.partial.value

    def flush(self, copies: int | None) -> None:
        """Add the partial result to the total: so many `copies` of it to one, or if None each to its own."""
        parts = [self.partial.value.copy(number) for number in range(copies)] if copies else [self.partial.value]
        while len(parts) > 1:
            parts = [*parts[2:], self._combine(parts[0], parts[1])]
        part = cast(parts[0], self.total.value.dtype)
        self.total.value = part if self._is_scan else self._combine(self.total.value, part)

    def result(self, across_lanes: bool) -> Register:
        total = self.total.value.fold(self._combine) if across_lanes else self.total.value
        return cast(total, self._identity.dtype)

    def _combine(self, a: Register, b: Register) -> Register:
        return b if a is self._identity else compute(self._combiner, a.dtype, a, b)


def _identity(combiner: str, dtype: DType) -> float:
    if combiner in ("add", "mul") or dtype == "bool":
        return int(combiner in ("mul", "minimum"))
    if dtype.is_float:
        return -math.inf if combiner == "maximum" else math.inf
    return least(dtype) if combiner == "maximum" else ~least(dtype)
