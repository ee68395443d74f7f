"""Moving vectors to and from memory without touching an element that is not theirs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from astjit.targets.cpu.llvm.assembly import ITEM_BYTES, Function, Index, Register, suffix_of

MOST_SHUFFLED_STRIDE = 4


@dataclass(frozen=True)
class Lanes:
    """Of `width` lanes the first `used` hold elements. The others are idle, and touch no memory."""

    code: Function
    width: int
    used: Index
    mask: Register | None = None

    @staticmethod
    def first(code: Function, width: int, used: Index) -> Lanes:
        if isinstance(used, Register):
            return Lanes(code, width, used, code.vector(range(width), "int32") < used.convert("trunc", "int32"))
        if used >= width:
            return Lanes(code, width, width)
        return Lanes(code, width, used, code.vector([lane < used for lane in range(width)], "bool"))

    def load(self, pointer: Register, dtype: str, stride: Index, distances: Register | None = None) -> Register:
        """Lane k is at `pointer + k * stride + distances[k]`."""
        code, is_dense = self.code, stride == 1 and distances is None
        if isinstance(self.used, Register):
            stored = "byte" if dtype == "bool" else dtype
            where = pointer if is_dense else self._pointers(pointer, dtype, stride, distances)
            name = self._intrinsic("load" if is_dense else "gather", stored, where)
            result = code.call(
                stored, name, where, *self._guard(dtype), code.idle(stored, self.width), lanes=self.width
            )
            return result.compare("ne", 0) if dtype == "bool" else result
        if is_dense and self.used > 1:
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
            value = value.convert("zext", "byte") if dtype == "bool" else value
            where = pointer if stride == 1 else self._pointers(pointer, dtype, stride, None)
            name = self._intrinsic("store" if stride == 1 else "scatter", value.dtype, where)
            code.call("void", name, value, where, *self._guard(dtype))
        elif stride == 1:
            code.store(pointer, value.shuffle(range(self.used)) if self.mask else value)
        else:
            for lane in range(self.used):
                code.store(code.advance(pointer, dtype, lane and lane * stride), value.lane(lane))

    def load_transposed(self, pointer: Register, dtype: str, stride: Index) -> Register:
        """A square tile, in which copy c gets `pointer[c + k * stride]` in lane k."""
        code, width = self.code, self.width
        stored = "byte" if dtype == "bool" else dtype
        rows = [code.load(code.advance(pointer, dtype, k and k * stride), stored, width) for k in range(width)]
        # Each round swaps one bit of the row's number with the same bit of the lane's.
        for bit in (1 << shift for shift in range(width.bit_length() - 1)):
            low = [lane - bit + width if lane & bit else lane for lane in range(width)]
            high = [lane + bit for lane in low]
            rows = [rows[k & ~bit].shuffle(high if k & bit else low, rows[k | bit]) for k in range(width)]
        result = code.per_copy(rows)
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

    def _pointers(self, pointer: Register, dtype: str, stride: Index, distances: Register | None) -> Register:
        return self.code.advance(
            pointer, dtype, self.code.vector(range(self.width), "int64") * stride + (distances or 0)
        )

    def _guard(self, dtype: str) -> tuple[Register, Register]:
        assert self.mask is not None
        return self.code.constant(ITEM_BYTES[dtype], "int32"), self.mask

    def _intrinsic(self, name: str, dtype: str, where: Register) -> str:
        return f"llvm.masked.{name}.{suffix_of(dtype, self.width)}.{'p0' if where.lanes == 1 else f'v{self.width}p0'}"
