"""Moving vectors to and from memory without touching an element that is not theirs."""

from dataclasses import dataclass
from typing import Any

from astjit.targets.cpu.llvm.assembly import Module
from astjit.targets.cpu.llvm.registers import Index, Register

MOST_SHUFFLED_STRIDE = 4


@dataclass(frozen=True)
class Lanes:
    """Of `width` lanes the first `used` hold elements. The others are idle, and touch no memory."""

    code: Module
    width: int
    used: Index
    mask: Register | None = None

    @staticmethod
    def first(code: Module, width: int, used: Index) -> "Lanes":
        """With the mask that selects the lanes in use, if they may not be all."""
        if isinstance(used, Register):
            return Lanes(code, width, used, code.vector(range(width), "int32") < used.convert("trunc", "int32"))
        if used >= width:
            return Lanes(code, width, width)
        return Lanes(code, width, used, code.vector([lane < used for lane in range(width)], "bool"))

    def load(self, pointer: Register, dtype: str, stride: Index, distances: Register | None = None) -> Register:
        """Lane k is at `pointer + k * stride + distances[k]`."""
        code = self.code
        if isinstance(self.used, Register):
            assert self.mask is not None
            return code.load_where(self.mask, self._pointers(pointer, dtype, stride, distances), dtype)
        if stride == 1 and distances is None and self.used > 1:
            result = code.load(pointer, dtype, self.used)
            order = [min(lane, self.used) for lane in range(self.width)]
            return result.shuffle(order, code.idle(dtype, self.used)) if self.mask else result
        is_close = isinstance(stride, int) and 0 < abs(stride) <= MOST_SHUFFLED_STRIDE
        if is_close and self.width > 1 and not (self.mask or distances):
            return self._load_shuffled(pointer, dtype, [lane * stride for lane in range(self.width)])
        result = code.idle(dtype, self.width)
        for lane in range(self.used):
            distance = (lane and lane * stride) + (distances.lane(lane) if distances else 0)
            result = result.with_lane(lane, code.load(code.advance(pointer, dtype, distance), dtype))
        return result

    def store(self, pointer: Register, value: Register, stride: Index) -> None:
        code, dtype = self.code, value.dtype
        value = value.spread(self.width)
        if isinstance(self.used, Register):
            code.store(self._pointers(pointer, dtype, stride), value, self.mask)
        elif stride == 1:
            code.store(pointer, value.shuffle(range(self.used)) if self.mask else value)
        else:
            for lane in range(self.used):
                code.store(code.advance(pointer, dtype, lane and lane * stride), value.lane(lane))

    def load_transposed(self, pointer: Register, dtype: str, stride: Index) -> Register:
        """A square tile, in which copy c gets `pointer[c + k * stride]` in lane k."""
        code, width = self.code, self.width
        stored = "int8" if dtype == "bool" else dtype
        rows = [code.load(code.advance(pointer, dtype, k and k * stride), stored, width) for k in range(width)]
        result = code.per_copy(transposed(rows))
        return result.compare("ne", 0) if dtype == "bool" else result

    def _load_shuffled(self, pointer: Register, dtype: str, places: list[Any]) -> Register:
        """Picks the lanes out of whole vectors. The last of those overlaps the one before, to end at the last lane."""
        code, width = self.code, self.width
        last = max(places) + 1 - width
        result = code.constant("zeroinitializer", dtype, width)
        for start in (*range(min(places), last, width), last):
            order = [width + place - start if 0 <= place - start < width else k for k, place in enumerate(places)]
            result = result.shuffle(order, code.load(code.advance(pointer, dtype, start), dtype, width))
        return result

    def _pointers(self, pointer: Register, dtype: str, stride: Index, distances: Register | None = None) -> Register:
        """The address of each lane, or just of the first if they lie side by side."""
        if stride == 1 and distances is None:
            return pointer
        steps = self.code.vector(range(self.width), "int64") * stride
        return self.code.advance(pointer, dtype, steps + (distances or 0))


def transposed(rows: list[Register]) -> list[Register]:
    """A square of vectors, transposed. Each round swaps one bit of the row's number with the same bit of the lane's."""
    side = len(rows)
    for bit in (1 << shift for shift in range(side.bit_length() - 1)):
        low = [lane - bit + side if lane & bit else lane for lane in range(side)]
        high = [lane + bit for lane in low]
        rows = [rows[k & ~bit].shuffle(high if k & bit else low, rows[k | bit]) for k in range(side)]
    return rows
