"""Non-maximum suppression of each class's boxes, of which only the best few in an image are wanted.

Whether a box is kept depends only on better ones. So the candidates of all classes are taken best first, a batch at a
time, until enough are kept. Most are never sorted, nor compared with any box.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from astjit.targets.cpu.llvm.registers import Register, Variable
from astjit.targets.cpu.routines.code import Code, Pointer, as_int32, as_int64, compiled
from astjit.targets.cpu.routines.lookups.sorting import SHORT, Item, Sorter, key_of

_GROWTH = 4  # the first batch is so many times the boxes wanted, and each other so many times the one before
_SCORE_COST = 8  # in multiply-adds of a matrix product


class Sizes(NamedTuple):
    images: Any
    classes: Any
    boxes: Any
    candidates: Any  # the most that a class has
    wanted: Any
    background: Any  # the class to leave out


class Limits(NamedTuple):
    """The routine's context."""

    least_score: Any
    most_overlap: Any
    margin: Any  # added to each side of a box: 1 if its corners are whole pixels


class _Box(NamedTuple):
    left: Register
    top: Register
    right: Register
    bottom: Register
    area: Register


def _box_at(corners: Pointer, margin: Register) -> _Box:
    left, top, right, bottom = (corners[at] for at in range(4))
    area = (right - left + margin) * (bottom - top + margin)
    return _Box(left, top, right, bottom, ((right < left) | (bottom < top)).select(0.0, area))


def _overlap(a: _Box, b: _Box, margin: Register) -> Register:
    """Intersection over union, in Paddle's order of operations, which decides at the threshold and at NaN."""
    left, top = ((own < other).select(other, own) for own, other in zip(a[:2], b[:2]))
    right, bottom = ((other < own).select(other, own) for own, other in zip(a[2:4], b[2:4]))
    shared = (right - left + margin) * (bottom - top + margin)
    are_apart = (b.left > a.right) | (b.right < a.left) | (b.top > a.bottom) | (b.bottom < a.top)
    return are_apart.select(0.0, shared / (a.area + b.area - shared))


class _Classes:
    """What each class has seen and kept so far. It has `room` for so many boxes, in an array for each field."""

    def __init__(self, code: Code, arrays: Sequence[Pointer], count: Register, room: Register) -> None:
        self.code, self.count, self.room = code, count, room
        self.seen, self.kept, self.places = (array.to("int32") for array in arrays[:3])
        self.fields = arrays[3:]
        for counts in (self.seen, self.kept):
            code.clear(counts.address, count * 4)

    def is_clear(self, label: Register, box: _Box, limits: Limits) -> Register:
        """Whether no box that the class has kept suppresses this one."""
        code, kept = self.code, _count(self.kept + label)
        done, is_clear = Variable(code.constant(0)), Variable(code.constant(True, "bool"))
        for _ in code.while_(lambda: is_clear.value & (done.value < kept), done, is_clear):
            others = _Box._make((field + label * self.room + done.value).load(code.lanes) for field in self.fields)
            suppresses = ~(_overlap(box, others, limits.margin) <= limits.most_overlap)
            is_clear.value = ~code.any(suppresses & code.within(done.value, kept))
            done.value = done.value + code.lanes
        return is_clear.value

    def keep(self, label: Register, box: _Box, place: Register) -> None:
        at = label * self.room + _count(self.kept + label, more=1)
        for array, value in zip((self.places, *self.fields), (place, *box)):
            (array + at).store(value)

    def list_into(self, result: Pointer) -> None:
        done = Variable(self.code.constant(0))
        for label in self.code.loop(0, self.count, carried=[done]):
            kept = _count(self.kept + label)
            for at in self.code.loop(0, kept):
                (result + done.value + at).store(_count(self.places + label * self.room + at))
            done.value = done.value + kept


def _count(counter: Pointer, more: int = 0) -> Register:
    """An int32 in memory, before so much is added to it."""
    count = counter.load()
    if more:
        counter.store(count + more)
    return as_int64(count)


def _list_candidates(code: Code, items: Sorter, scores: Pointer, sizes: Sizes, least_score: Register) -> Register:
    """Make an item of each score that is high enough. Gives their number."""
    count = Variable(code.constant(0))
    for label in code.loop(0, sizes.classes, carried=[count]):
        length, row = label.compare("eq", sizes.background).select(0, sizes.boxes), label * sizes.boxes
        for start in code.loop(0, length, code.lanes, [count]):
            high = (scores + row + start).load_where(code.within(start, length), float("-inf")) > least_score
            with code.when(code.any(high), count):
                for at in code.loop(row + start, row + code.min(start + code.lanes, length), carried=[count]):
                    items[count.value] = Item(key_of(score := scores[at], 1), as_int32(at))
                    count.value = count.value + (score > least_score).convert("zext", "int64")
    return count.value


@compiled
def routine(code: Code, context: Pointer, buffers: Pointer, numbers: Pointer) -> None:
    sizes, limits = numbers.read(Sizes), context.follow(0, code.dtype).read(Limits)
    boxes, scores, result = buffers.follow(0, code.dtype), buffers.follow(1, code.dtype), buffers.follow(2, "int64")
    each, room = sizes.classes * sizes.boxes, code.min(code.min(sizes.boxes, sizes.candidates), sizes.wanted)
    scratch = [each + SHORT] * 4 + [sizes.classes] * 2 + [sizes.classes * room] * (1 + len(_Box._fields))
    for (image,), arrays in code.tasks([sizes.images], code.thread_count(sizes.images * each * _SCORE_COST), *scratch):
        items, classes = Sorter(code, arrays[:4], is_stable=True), _Classes(code, arrays[4:], sizes.classes, room)
        count = _list_candidates(code, items, scores + image * each, sizes, limits.least_score)
        _keep_best(code, items, count, classes, boxes + image * sizes.boxes * 4, sizes, limits)
        code.clear((row := result + image * sizes.wanted).address, sizes.wanted * 8, -1)
        classes.list_into(row)


def _keep_best(
    code: Code, items: Sorter, count: Register, classes: _Classes, boxes: Pointer, sizes: Sizes, limits: Limits
) -> None:
    at, ready, kept = (Variable(code.constant(0)) for _ in range(3))
    for _ in code.while_(lambda: (at.value < count) & (kept.value < sizes.wanted), at, ready, kept):
        with code.when(at.value.compare("eq", ready.value), ready):
            ready.value = code.min(code.max(at.value, sizes.wanted) * _GROWTH, count)
            items.take(at.value, ready.value, count)
        place = _count(items.places + at.value)
        label = place // sizes.boxes
        with code.when(_count(classes.seen + label, more=1) < sizes.candidates, kept):
            box = _box_at(boxes + (place - label * sizes.boxes) * 4, limits.margin)
            with code.when(classes.is_clear(label, box, limits), kept):
                classes.keep(label, box, items.places[at.value])
                kept.value = kept.value + 1
        at.value = at.value + 1
