"""From primitives to stages: each stored value takes in everything that it reads, down to other stored values.

Views become arithmetic on positions, and that arithmetic stays affine. Where a reshape would need a division, the loop
is cut in two; where no cut helps, the value under the reshape is stored.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import numpy as np

from astjit.ir.dtypes import dtype_named
from astjit.ir.graph import Node, Value
from astjit.ir.primitives import ELEMENTWISE
from astjit.ir.sizes import Extent, Extents, Shape, dense_strides, estimate, product, quotient
from astjit.targets.cpu.kernels.demand import may_exit
from astjit.targets.cpu.kernels.expansions import COMBINERS
from astjit.targets.cpu.kernels.stages import Affine, Body, Buffer, Instruction, Stage, packed
from astjit.targets.cpu.llvm.registers import literal

# An element of a value: its index on each axis, or its row-major position.
Element = tuple[Affine, ...] | Affine


class Inliner:
    """Makes stages. Give it readers before what they read: a value is computed only if it has a buffer by then."""

    def __init__(self, nodes: list[Node], stored: set[Value], extents: Extents) -> None:
        self.producers = {node.result: node for node in nodes if node.op != "routine"}
        self.stored = stored
        self.extents = extents
        self.buffers: dict[Value, Buffer] = {}

    def buffer(self, value: Value) -> Buffer:
        if value not in self.buffers:
            self.buffers[value] = Buffer(value.tensor.dtype, self.extents.count(value))
        return self.buffers[value]

    def stages(self, node: Node) -> list[Stage]:
        value, shape = node.result, self.extents.shape
        if not (value in self.buffers or may_exit(node)):
            return []
        if node.op == "concat":
            stages: list[Stage] = []
            start: Extent = 0
            for part, home in zip_longest(node.args, node.kwargs.get("homes", ())):
                stages += [] if home else self._build(shape(part), _Nest.write_part, node, part, start)
                start += shape(part)[node.kwargs["axis"]]
            return stages
        if node.op in ("update", "scatter_add"):
            write = _Nest.write_update if node.op == "update" else _Nest.write_scatter
            stages = self._build(shape(node.args[1]), write, node)
            return [replace(stage, overwrites=stage is stages[-1]) for stage in stages]
        if node.op in COMBINERS and 0 in shape(node.args[0]):
            return self._build(shape(value), _Nest.write_identity, node)
        if node.op in COMBINERS or node.op == "cumsum":
            return self._build(shape(node.args[0]), _Nest.write_accumulated, node)
        return self._build(shape(value), _Nest.write_computed, node)

    def _build(self, shape: Shape, write: Callable[..., None], *args: Any) -> list[Stage]:
        if 0 in shape:
            return []
        loops = [(axis, size) for axis, size in enumerate(shape) if size != 1]
        while True:
            nest = _Nest(self, len(shape), loops)
            try:
                write(nest, *args)
            except _Cut as cut:
                loop, outer, inner = cut.args
                loops[loop : loop + 1] = [(loops[loop][0], outer), (loops[loop][0], inner)]
            else:
                return packed(nest.stage().coalesced())


class _Cut(Exception):
    """Start again with loop `args[0]` cut into an outer and an inner one, of extents `args[1]` and `args[2]`."""


class _Nest:
    """A stage under construction. Each loop is (axis of the stage's shape, extent)."""

    def __init__(self, inliner: Inliner, rank: int, loops: list[tuple[int, Extent]]) -> None:
        self._inliner = inliner
        self._shape = inliner.extents.shape
        self._axes = [axis for axis, _ in loops]
        self._loops = tuple(extent for _, extent in loops)
        self._reduced_axes: Sequence[int] = ()
        self._body = Body()
        self._elements: dict[tuple[Value, Element], int] = {}
        # Positions have one stride more than there are loops: it stands for an index that is read from data.
        self._zero = Affine(0, (0,) * (len(loops) + 1))
        self._data_index = Affine(0, (0,) * len(loops) + (1,))
        self._here = tuple(self._counter(axis) for axis in range(rank))

    def stage(self) -> Stage:
        used = {len(self._body) - 1}
        for number in reversed(range(len(self._body))):
            if number in used:
                used.update(self._body[number].args)
        numbers = {old: new for new, old in enumerate(sorted(used))}
        body = [
            Instruction(op, dtype, tuple(map(numbers.__getitem__, args)), detail, at and Affine(at[0], at[1][:-1]))
            for op, dtype, args, detail, at in map(self._body.__getitem__, numbers)
        ]
        return Stage(self._loops, tuple(axis in self._reduced_axes for axis in self._axes), body)

    def write_computed(self, node: Node) -> None:
        computed = self._compute(node, self._here)
        assert computed is not None
        self._access("store", node.result, self._here, computed)

    def write_part(self, node: Node, part: Value, start: Extent) -> None:
        axis = node.kwargs["axis"]
        there = _with_axis(self._here, axis, self._here[axis]._replace(offset=start))
        self._access("store", node.result, there, self._element(part, self._here))

    def write_identity(self, node: Node) -> None:
        identity = self._number(int(node.op in ("reduce_prod", "reduce_min")), node.result.tensor.dtype)
        self._access("store", node.result, self._here, identity)

    def write_accumulated(self, node: Node) -> None:
        self._reduced_axes = axes = (node.kwargs["axis"],) if node.op == "cumsum" else node.kwargs["axes"]
        there, dtype = self._here, node.result.tensor.dtype
        result = self._element(node.args[0], there)
        if node.args[0].tensor.dtype != dtype:
            result = self._add("cast", dtype, result)
        if any(axis in axes for axis in self._axes):
            result = self._add(node.op, dtype, result)
        if node.op != "cumsum":
            there = tuple(self._zero if axis in axes else index for axis, index in enumerate(there))
        self._access("store", node.result, there, result)

    def write_scatter(self, node: Node) -> None:
        _, index, updates = node.args
        axis, shape = node.kwargs["axis"], self._shape(node.result)
        distance = self._distance(index, self._here, shape[axis], dense_strides(shape)[axis])
        there = _with_axis(self._here, axis, self._zero)
        self._access("scatter", node.result, there, self._element(updates, self._here), distance)

    def write_update(self, node: Node) -> None:
        operands = [self._element(operand, self._here) for operand in node.args[1:]]
        self._access("put" if operands[1:] else "store", node.result, self._place(node), *operands)

    def _place(self, update: Node) -> Affine:
        """Where an update puts the element that the loops are at."""
        extent = self._inliner.extents.of
        position = self._zero._replace(offset=extent(update.kwargs["offset"]))
        for index, stride in zip(self._here, update.kwargs["strides"]):
            position = position.plus(index, extent(stride))
        return position

    def _counter(self, axis: int) -> Affine:
        sizes = [extent if own == axis else 1 for own, extent in zip(self._axes, self._loops)]
        return Affine(0, (*(stride if own == axis else 0 for own, stride in zip(self._axes, dense_strides(sizes))), 0))

    def _add(self, op: str, dtype: str, *args: int, detail: Any = None, at: Affine | None = None) -> int:
        return self._body.add(Instruction(op, dtype_named(dtype), args, detail, at))

    def _access(self, op: str, value: Value, element: Element, *args: int) -> int:
        at = self._flat(element, self._shape(value))
        return self._add(op, value.tensor.dtype, *args, detail=self._inliner.buffer(value), at=at)

    def _number(self, number: Any, dtype: str) -> int:
        if isinstance(number, Value):
            return self._add("scalar", dtype, detail=number)
        return self._add("literal", dtype, detail=literal(number, dtype))

    def _extent(self, extent: Extent) -> int:
        return self._add("index", "int64", at=self._zero._replace(offset=extent))

    def _element(self, value: Value, element: Element) -> int:
        key = (value, element)
        if key not in self._elements:
            node = self._inliner.producers.get(value)
            if node and node.op == "constant" and np.size(node.args[0]) == 1:
                number: int | None = self._number(np.ravel(node.args[0])[0], value.tensor.dtype)
            elif node is None or value in self._inliner.stored:
                number = None
            else:
                number = self._compute(node, element)
            self._elements[key] = self._access("load", value, element) if number is None else number
        return self._elements[key]

    def _compute(self, node: Node, element: Element) -> int | None:
        """Add the instructions for one element of a node. None if they need its indices, and those are not affine."""
        dtype, shape = node.result.tensor.dtype, self._shape(node.result)
        if node.op in ELEMENTWISE:
            return self._add(node.op, dtype, *(self._element(operand, element) for operand in node.args))
        if node.op == "full":
            return self._number(node.args[0], dtype)
        if node.op == "checked":
            size = self._extent(self._inliner.extents.of(node.kwargs["size"]))
            return self._add("checked", dtype, self._element(node.args[0], element), size)
        if node.op == "overwritten":
            distances = (self._element(operand, element) for operand in node.args[1:])
            return self._access("load", node.args[0], self._place(node), *distances)
        if node.op in ("reshape", "copy"):
            return self._element(node.args[0], self._reshaped(element, shape, self._shape(node.args[0])))
        indices = self._indices(element, shape) if isinstance(element, Affine) else element
        if indices is None:
            return None
        if node.op == "iota":
            return self._add("cast", dtype, self._add("index", "int64", at=indices[node.kwargs["axis"]]))
        if node.op == "gather":
            return self._gather(node, indices)
        return self._element(node.args[0], self._viewed(node, indices))

    def _viewed(self, node: Node, indices: tuple[Affine, ...]) -> tuple[Affine, ...]:
        if node.op == "transpose":
            return tuple(index for _, index in sorted(zip(node.kwargs["perm"], indices)))
        if node.op == "broadcast":
            return tuple(self._zero if size == 1 else index for size, index in zip(self._shape(node.args[0]), indices))
        assert node.op == "slice", node.op
        extent = self._inliner.extents.of
        starts, steps = map(extent, node.kwargs["starts"]), map(extent, node.kwargs["steps"])
        return tuple(Affine(start, self._zero.strides).plus(i, step) for start, step, i in zip(starts, steps, indices))

    def _gather(self, node: Node, indices: tuple[Affine, ...]) -> int:
        (x, index), axis = node.args, node.kwargs["axis"]
        there = _with_axis(indices, axis, self._data_index)
        load = self._body[self._element(x, there)]
        if load.op != "load":
            load = self._body[self._access("load", x, there)]
        assert load.at is not None
        distance = self._distance(index, indices, self._shape(x)[axis], load.at.strides[-1])
        return self._body.add(load._replace(args=(distance,)))

    def _distance(self, index: Value, element: Element, size: Extent, stride: Extent) -> int:
        wide = self._add("cast", "int64", self._element(index, element))
        return self._add("mul", "int64", self._add("checked", "int64", wide, self._extent(size)), self._extent(stride))

    def _flat(self, element: Element, shape: Shape) -> Affine:
        if isinstance(element, Affine):
            return element
        position = self._zero
        for index, stride in zip(element, dense_strides(shape)):
            position = position.plus(index, stride)
        return position

    def _reshaped(self, element: Element, shape: Shape, source: Shape) -> Element:
        """Indices on each axis if every axis of `source` is a run of axes of `shape`, else the position."""
        if isinstance(element, Affine):
            return element
        pending = list(zip(element, shape))
        indices = []
        for size in reversed(source):
            index, covered = self._zero, product(())
            while covered != size and pending:
                part, extent = pending.pop()
                index, covered = index.plus(part, covered), covered * extent
            if covered != size:
                return self._flat(element, shape)
            indices.append(index)
        return tuple(reversed(indices))

    def _indices(self, position: Affine, shape: Shape) -> tuple[Affine, ...] | None:
        indices: list[Affine] = []
        for axis in reversed(range(len(shape))):
            if product(shape[:axis]) == 1:
                return (*[self._zero] * axis, position, *indices)
            if (parts := self._divided(position, shape[axis])) is None:
                return None
            position = parts[0]
            indices.insert(0, parts[1])
        return ()

    def _divided(self, position: Affine, size: Extent) -> tuple[Affine, Affine] | None:
        """`divmod(position, size)`, if the terms that `size` does not divide are sure to stay below it."""
        whole: Extent
        if isinstance(position.offset, int) and isinstance(size, int) and size:
            whole, rest = divmod(position.offset, size)
        elif (exact := quotient(position.offset, size)) is not None:
            whole, rest = exact, 0
        else:
            return None
        quotients = [quotient(stride, size) for stride in position.strides]
        rests = tuple(stride if exact is None else 0 for stride, exact in zip(position.strides, quotients))
        highest: Extent = rest
        for loop, (stride, extent) in enumerate(zip(rests, self._loops)):
            inner = quotient(size, stride)
            if inner is not None and estimate(inner) > 1 and (outer := quotient(extent, inner)) not in (None, 1):
                raise _Cut(loop, outer, inner)
            highest += stride * (extent - 1)
        room = size - highest
        if rests[-1] != 0 or any(estimate(stride) < 0 for stride in rests) or not isinstance(room, int) or room < 1:
            return None
        return Affine(whole, tuple(exact or 0 for exact in quotients)), Affine(rest, rests)


def _with_axis(indices: tuple[Affine, ...], axis: int, index: Affine) -> tuple[Affine, ...]:
    return (*indices[:axis], index, *indices[axis + 1 :])
