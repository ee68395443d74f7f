"""Sorting and top-k that leave equal elements just where Paddle's kernels do.

Those call GNU's C++ library, whose order among equals follows from its algorithms: a quicksort about the median of
three, with a heap where that goes badly. The same moves are made here, on integer keys and with few branches.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from astjit.targets.cpu.llvm.elementwise import least
from astjit.targets.cpu.llvm.registers import Index, Register, Variable
from astjit.targets.cpu.routines.code import Code, Pointer, as_int32, as_int64, compiled

SHORT = 16  # so many items are not partitioned. Each array of a `Sorter` needs as many to spare.
_FEWEST_SELECTED = 3  # likewise, while one item is looked for
_HEAP_SHARE = 64  # less than one part in so many is selected by a heap
_ITEM_COST = 64  # in multiply-adds of a matrix product


class Rows(NamedTuple):
    """The routine's sizes."""

    number: Any
    length: Any
    taken: Any
    is_descending: Any


class Item(NamedTuple):
    key: Register
    place: Register


def key_of(value: Register, is_descending: Index) -> Register:
    """An integer that is the smaller the earlier a value comes. The zeros are equal, and so is every NaN."""
    if value.is_float:
        bits = (value + 0.0).reinterpret()
        greatest = ~least(bits.dtype)
        value = value.compare("uno", value).select(greatest, (bits < 0).select(bits ^ greatest, bits))
    return value.code.constant(is_descending).compare("ne", 0).select(~value, value)


class Sorter:
    """Rearranges a range of items, which lie in an array of keys and one of int32 places.

    Two more arrays are scratch. If it `is_stable`, the places decide between equal keys. Each step is a function of
    the module, which is written when it is first called.
    """

    def __init__(self, code: Code, arrays: list[Pointer], is_stable: bool, written: set[str] | None = None) -> None:
        self.code, self.is_stable = code, is_stable
        self.keys = arrays[0].to(f"int{8 * code.itemsize}")
        self.places, self._lefts, self._rights = (array.to("int32") for array in arrays[1:])
        self._written = set() if written is None else written

    def __getitem__(self, at: Index) -> Item:
        return Item(self.keys[at], self.places[at])

    def __setitem__(self, at: Index, item: Item) -> None:
        (self.keys + at).store(item.key)
        (self.places + at).store(item.place)

    def sort(self, first: Index, last: Index) -> None:
        self._call(Sorter._quicksort, first, last, self._depth(last - first))

    def take(self, first: Index, middle: Index, last: Index, is_sorted: bool = True) -> None:
        """Bring the earliest items of a range before `middle`, which is past `first`."""
        code = self.code
        is_few = code.constant((middle - first) * _HEAP_SHARE) < last - first
        with code.when(is_few):
            self._call(Sorter._heap_select, first, middle, last)
            self._call(Sorter._unheap, first, middle)
        with code.when(~is_few):
            self._call(Sorter._quickselect, first, middle - 1, last)
            if is_sorted:
                self.sort(first, middle - 1)

    def _call(self, step: Callable[..., Register | None], *numbers: Index) -> Register:
        code, name = self.code, step.__name__
        if name not in self._written:
            self._written.add(name)
            with code.function(name, "int64", *["ptr"] * 4, *["int64"] * len(numbers)) as parameters:
                arrays = [Pointer(address, code.dtype) for address in parameters[:4]]
                code.ret(step(Sorter(code, arrays, self.is_stable, self._written), *parameters[4:]))
        arrays = [self.keys, self.places, self._lefts, self._rights]
        return code.call("int64", name, *(array.address for array in arrays), *numbers)

    def _is_before(self, a: Item, b: Item) -> Register:
        is_less = a.key < b.key
        return is_less | (a.key.compare("eq", b.key) & (a.place < b.place)) if self.is_stable else is_less

    def _swap(self, a: Index, b: Index) -> None:
        self[a], self[b] = self[b], self[a]

    def _depth(self, count: Index) -> Register:
        """How many times a range may be partitioned before a heap takes over."""
        code = self.code
        return (63 - code.call("int64", "llvm.ctlz.i64", code.max(count, 1), code.constant(False, "bool"))) * 2

    def _quicksort(self, first: Register, end: Register, allowed: Register) -> None:
        code, last, depth = self.code, Variable(end), Variable(allowed)
        for _ in code.while_(lambda: last.value - first > SHORT, last, depth):
            with code.when(depth.value.compare("eq", 0), is_rare=True):
                self._call(Sorter._heap_select, first, last.value, last.value)
                self._call(Sorter._unheap, first, last.value)
                code.ret()
            cut, depth.value = self._call(Sorter._partition, first, last.value), depth.value - 1
            self._call(Sorter._quicksort, cut, last.value, depth.value)
            last.value = cut
        self._call(Sorter._rank, first, last.value)

    def _quickselect(self, start: Register, wanted: Register, end: Register) -> None:
        code, first, last, depth = self.code, Variable(start), Variable(end), Variable(self._depth(end - start))
        for _ in code.while_(lambda: last.value - first.value > _FEWEST_SELECTED, first, last, depth):
            with code.when(depth.value.compare("eq", 0), is_rare=True):
                self._call(Sorter._heap_select, first.value, wanted + 1, last.value)
                self._swap(first.value, wanted)
                code.ret()
            cut, depth.value = self._call(Sorter._partition, first.value, last.value), depth.value - 1
            is_beyond = cut <= wanted
            first.value, last.value = is_beyond.select(cut, first.value), is_beyond.select(last.value, cut)
        self._call(Sorter._rank, first.value, last.value)

    def _partition(self, first: Register, last: Register) -> Register:
        """Hoare's partition. Gives where the later items begin.

        Scanning from both ends, it would swap the nth item that is not before the pivot with the nth from the end that
        is not after it, until they cross. Listing both kinds first makes those swaps with no branch on the data.
        """
        code, lefts, rights = self.code, self._lefts, self._rights
        self._swap(first, self._median(first + 1, first + (last - first).apply("lshr", 1), last - 1))
        pivot, left_count, right_count = self[first], Variable(code.constant(0)), Variable(code.constant(1))
        rights.store(as_int32(first))
        for at in code.loop(first + 1, last, carried=[left_count, right_count]):
            item = self[at]
            for listed, count, pair in ((lefts, left_count, (item, pivot)), (rights, right_count, (pivot, item))):
                (listed + count.value).store(as_int32(at))
                count.value = count.value + (~self._is_before(*pair)).convert("zext", "int64")
        (lefts + left_count.value).store(as_int32(last))
        (rights := rights + right_count.value).store(as_int32(last))
        done = Variable(code.constant(0))
        for _ in code.while_(lambda: lefts[done.value] < rights[~done.value], done):
            self._swap(as_int64(lefts[done.value]), as_int64(rights[~done.value]))
            done.value = done.value + 1
        return code.min(as_int64(lefts[done.value]), as_int64(rights[-done.value]))

    def _median(self, a: Register, b: Register, c: Register) -> Register:
        ab, bc, ac = (self._is_before(self[x], self[y]) for x, y in ((a, b), (b, c), (a, c)))
        return ab.select(bc.select(b, ac.select(c, a)), ac.select(a, bc.select(c, b)))

    def _rank(self, first: Register, last: Register) -> None:
        """Sort a short range, and keep equals in order: each item goes past as many as come before it."""
        code, lanes = self.code, self.code.vector(range(SHORT), "int32")
        keys, places = ((array + first).load(SHORT) for array in (self.keys, self.places))
        old_keys, old_places = (Pointer(code.stack(8 * SHORT), array.dtype) for array in (self.keys, self.places))
        old_keys.store(keys)
        old_places.store(places)
        is_item = lanes < as_int32(last - first)
        for at in code.loop(0, last - first):
            item = Item(old_keys[at], old_places[at])
            is_earlier = places < item.place if self.is_stable else lanes < as_int32(at)
            flags = ((keys < item.key) | (keys.compare("eq", item.key) & is_earlier)) & is_item
            bits = code.emit(f"i{SHORT}", 1, f"bitcast {flags} to i{SHORT}").convert("zext", "int64")
            self[first + bits.intrinsic("ctpop")] = item

    def _heap_select(self, first: Register, middle: Register, last: Register) -> None:
        """Make a heap of the earliest items before `middle`, with the latest of them on top."""
        code, size = self.code, middle - first
        parents = size.apply("lshr", 1)
        for done in code.loop(0, parents):
            self._call(Sorter._sink, first, size, parents - 1 - done)
        for start, count in code.parts(middle, last, SHORT):
            with code.when(code.any((self.keys + start).load(SHORT) <= self.keys[first])):
                for at in code.loop(start, start + count):
                    with code.when(self._is_before(self[at], self[first])):
                        self._swap(at, first)
                        self._call(Sorter._sink, first, size, 0)

    def _unheap(self, first: Register, last: Register) -> None:
        for done in self.code.loop(1, last - first):
            self._swap(first, last - done)
            self._call(Sorter._sink, first, last - done - first, 0)

    def _sink(self, first: Register, size: Register, top: Register) -> None:
        """Move an item of a heap down, past its equals too. Of equal children the second rises."""
        code, item, hole = self.code, self[first + top], Variable(top)
        for _ in code.while_(lambda: hole.value * 2 + 1 < size, hole):
            left = hole.value * 2 + 1
            right = code.min(left + 1, size - 1)
            child = self._is_before(self[first + right], self[first + left]).select(left, right)
            with code.when(self._is_before(rising := self[first + child], item)):
                self[first + hole.value] = item
                code.ret()
            self[first + hole.value], hole.value = rising, child
        self[first + hole.value] = item


@compiled
def routine(code: Code, context: Pointer, buffers: Pointer, sizes: Pointer, method: str) -> None:
    rows, values, result = sizes.read(Rows), buffers.follow(0, code.dtype), buffers.follow(1, "int64")
    code.return_if(rows.taken.compare("eq", 0))
    workers = code.thread_count(rows.number * rows.length * _ITEM_COST)
    for (row,), arrays in code.tasks([rows.number], workers, *[rows.length + SHORT] * 4):
        items, source = Sorter(code, arrays, is_stable=method == "stable_sort"), values + row * rows.length
        whole = rows.length & -code.lanes
        for start, stop, lanes in ((0, whole, code.lanes), (whole, rows.length, 1)):
            for at in code.loop(start, stop, lanes):
                places = as_int32(at) + (code.vector(range(lanes), "int32") if lanes > 1 else 0)
                items[at] = Item(key_of((source + at).load(lanes), rows.is_descending), places)
        if method.endswith("sort"):
            items.sort(0, rows.length)
        else:
            items.take(0, rows.taken, rows.length, is_sorted=method == "top")
        for at in code.loop(0, rows.taken):
            (result + row * rows.taken + at).store(as_int64(items.places[at]))
