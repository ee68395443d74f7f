"""Writing the function that Python calls: it unboxes the inputs, takes every step, and boxes what is returned."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from astjit.ir.dtypes import ROW_MAJOR, dtype_named
from astjit.ir.graph import Block, Join, Jump, Loop, Node, Return, Switch, TensorType, Value
from astjit.ir.sizes import Extent, Polynomial, evaluate, product
from astjit.ops import OPS
from astjit.ops.effects import LENGTH, MEMBER, MEMBER_SIZE, PILED, PUSH
from astjit.targets.cpu.arena import MemoryPlan
from astjit.targets.cpu.growth import LENGTHENED
from astjit.targets.cpu.kernels.kernel import LARGE_WORK, Address, Argument, Launch
from astjit.targets.cpu.kernels.stages import Buffer
from astjit.targets.cpu.llvm.assembly import Module
from astjit.targets.cpu.llvm.elementwise import cast
from astjit.targets.cpu.llvm.python_numbers import checked, compare, compute_scalar, dtype_of
from astjit.targets.cpu.llvm.registers import Index, Register, required, word
from astjit.targets.cpu.schedule import Schedule, described, passed_on, tensors
from astjit.targets.cpu.support import KINDS, LEAST_MAPPED_BYTES, RUN_WORDS, WORK_BETWEEN_POLLS, WORK_DONE, call
from astjit.targets.steps import Step

_MOST_STACK_BYTES = 32 << 10
_MOST_COPIED_BYTES = 1024  # up to this, Paddle copies a tensor faster than it makes an empty one
_MOST_WORK = 1 << 50  # no memory holds such tensors, so eager would raise
_MOST_HOT_LINES = 1500
_REPORT_LINES = 7  # of each report, which seldom run and so do not count
_ITERATION_WORK = 256
_ROUTINE_WORK = 32  # for each element of a routine's buffers


class _Path(NamedTuple):
    """What holds at the start of a block."""

    block: Block
    label: str
    extents: dict[Extent, Register]
    work: int  # of the small kernels on the way here, which do not announce theirs
    params: tuple[Value, ...]  # of the join that it follows


def write_entry(schedule: Schedule, reports: bool = True) -> tuple[str, list[Any], bool, int]:
    """Write the entry function. Gives the `text`, `links`, `is_hot` and `arena_bytes` of a `Program`."""
    code = Module()
    with code.function("entry", "ptr", "ptr", "ptr", "int64") as (_, arguments, count):
        writer = _Writer(code, schedule, arguments, reports)
        writer.write(count)
    code.variables.append(f"@links = global [{len(writer.links) + 1} x ptr] zeroinitializer")
    text = code.text
    lines = text.count("\n") - _REPORT_LINES * text.count("@astjit_report")
    return text, writer.links, bool(writer.heads) and lines < _MOST_HOT_LINES, writer.plan.static_bytes


def _work_of(step: Launch | Node, schedule: Schedule) -> Extent:
    if isinstance(step, Launch):
        return product(step.loops) * max(1, step.kernel.weight)
    values = (*tensors(step.args), *step.results) if step.op == "routine" else ()
    return sum(schedule.buffers[value].count for value in values) * _ROUTINE_WORK


def _light_rounds(schedule: Schedule) -> set[Block]:
    """The blocks that repeat in a loop whose steps are all so short that reporting each would dwarf it."""
    rounds: dict[Block, set[Loop]] = {}  # the loops that may go round again after each block
    heavy: set[Loop] = set()
    for block in reversed(schedule.steps):
        later = {loop for onward in block.successors for loop in rounds[onward] if loop is not block.end}
        rounds[block] = {block.target} if isinstance(block.target, Loop) and not block.successors else later
        works = (_work_of(step, schedule) for step in schedule.steps[block])
        if rounds[block] and not all(isinstance(work, int) and work < LARGE_WORK for work in works):
            heavy |= rounds[block]
    return {block for block, loops in rounds.items() if loops - heavy}


class _Writer:
    def __init__(self, code: Module, schedule: Schedule, arguments: Register, reports: bool) -> None:
        self._code = code
        self._schedule = schedule
        self._arguments = arguments
        self._buffers = schedule.buffers
        self.plan = MemoryPlan(schedule)
        self.links: list[Any] = []
        self._inputs = {value: number for number, value in enumerate(schedule.graph.inputs)}
        self._input_buffers = {self._buffers[value]: at for value, at in self._inputs.items() if value in self._buffers}
        self._words = code.stack(8 * len(self._inputs))  # each input's number, or its memory
        self._owned_count = len(self._inputs) + max(len(passed_on(block)) for block in schedule.steps)
        self._run, self._owned = code.stack(8 * RUN_WORDS), code.stack(8 * self._owned_count)
        self._frame = code.constant("%frame", "ptr")  # scratch words for the arguments of any one call
        self._frame_words = 1
        self._scalars: dict[Value, Register] = {}
        self._addresses: dict[Buffer, Register] = {}
        self._begun: set[Buffer] = set()  # those of static size that a step has mentioned
        self._cells: dict[Value, Register] = {}  # a parameter's value; for a tensor, its address and any spare's
        self._spares: dict[Value, Register] = {}
        self.heads: dict[Loop, str] = {}
        self._ends: dict[Join, str] = {}
        self._pending: list[_Path] = []
        self._extents: dict[Extent, Register] = {}
        self._outputs: dict[Value, tuple[Register, Register]] = {}  # where a returned tensor is held, and its memory
        self._shorter: dict[Value, Value] = {}  # for a returned tensor, the input that it lengthens
        self._kept: dict[Buffer, Register] = {}  # for such a tensor, the bytes that need no copying
        self._work = 0
        self._is_observed = call(code, "is_observed") if reports else None
        self._unreported = _light_rounds(schedule)

    def write(self, count: Register) -> None:
        code = self._code
        self._enter(count)
        code.jump(self._queue(self._schedule.graph.body))
        while self._pending:
            block, label, self._extents, self._work, params = self._pending.pop()
            code.label(label)
            self._load(params)
            self._block(block)
        code.label("exit")
        self._report(None, may_exit=False)
        self._leave(code.null)
        code.at_entry(f"%frame = alloca [{self._frame_words} x i64]")

    def _enter(self, count: Register) -> None:
        code, plan = self._code, self.plan
        code.clear(self._run, 8 * RUN_WORDS)
        code.clear(self._owned, 8 * self._owned_count)
        code.exit_if(count.compare("ne", len(self._inputs)))
        self._report(Step("entry", "entry", None))
        written = {value for node in self._schedule.graph.nodes() for value in node.writes}
        kinds = ["written" if value in written else self._kind_of_input(value) for value in self._inputs]
        code.exit_if(~call(code, "unbox", self._arguments, self._kinds(kinds), len(kinds), self._words, self._owned))
        for (value, number), kind in zip(self._inputs.items(), kinds):
            if kind not in ("tensor", "written", "unused") and value not in self._buffers:
                self._scalars[value] = code.load(word(self._words, number), kind)
        for size, (tensor, axis) in self._schedule.extents.measured.items():
            code.exit_if(~call(code, "measure", self._input_object(tensor), axis, self._frame))
            self._scalars[size] = code.load(self._frame, "int64")
        is_small = plan.static_bytes <= _MOST_STACK_BYTES
        if (slots := [*plan.slots.values(), *plan.piles.values()]) or not is_small:
            code.exit_if(~call(code, "take_arena", self._run, 1 + max(slots, default=0)))
        self._static = (
            code.stack(plan.static_bytes, 64) if is_small else self._reserve(0, min(plan.static_bytes, 2**62))
        )

    def _kind_of_input(self, value: Value) -> str:
        if isinstance(value.type, TensorType):
            kind = "tensor" if value.tensor.layout == ROW_MAJOR else "int64"  # a packed weight comes as its address
            return kind if value in self._buffers else "unused"
        return "unused" if value.type.kind is list else dtype_of(value)  # a list is passed on as it is

    def _leave(self, result: Register) -> None:
        self._code.ret(call(self._code, "finish", self._run, self._owned, self._owned_count, result))

    def _report(self, step: Step | None, may_exit: bool = True) -> None:
        """Tell any observers of a step, or of the end. With none, that is one branch which is never taken."""
        if self._is_observed is None:
            return
        code = self._code
        report, onward = code.new_name("report"), code.new_name("onward")
        code.branch(self._is_observed, report, onward, is_rare=True)
        code.label(report)
        code.branch(call(code, "report", self._run, self._link(step)), onward, "exit" if may_exit else onward)
        code.label(onward)

    def _queue(self, block: Block, params: tuple[Value, ...] = ()) -> str:
        self._pending.append(_Path(block, self._code.new_name("block"), dict(self._extents), self._work, params))
        return self._pending[-1].label

    def _block(self, block: Block) -> None:
        self._outputs = {}
        returned = dict.fromkeys(passed_on(block) if isinstance(block.end, Return) else ())
        waiting, may_allocate = [value for value in returned if value not in self._inputs], True
        for step in self._schedule.steps[block]:
            if isinstance(step, Node) and step.op == LENGTHENED and self._buffers[step.result] in self.plan.outputs:
                self._shorter[self.plan.outputs[self._buffers[step.result]]] = step.kwargs["owner"]
        for step in self._schedule.steps[block]:
            if isinstance(step, Node) and step.op not in ("routine", PILED, LENGTHENED):
                self._scalar_step(step)
                may_allocate = True
                continue
            if may_allocate:  # early and together, so that the GIL need not be taken back between kernels
                waiting, may_allocate = [value for value in waiting if not self._allocate(value)], False
            if isinstance(step, Node) and step.op != "routine":
                (self._take_pile if step.op == PILED else self._lengthen)(step)
                continue
            if block not in self._unreported:
                self._report(described(step))
            if isinstance(step, Launch):
                self._launch(step)
            else:
                self._routine(step)
        match block.end:
            case Return() as end:
                for value in waiting:
                    self._allocate(value)
                self._return(end)
            case Switch() as end:
                self._switch(end)
            case Loop() as end:
                if end.body in self._unreported and block not in self._unreported:
                    self._report(Step("loop", "loop", end.location))
                self._loop(end)
            case Join() as end:
                self._cells.update({param: self._code.stack(8) for param in end.params})
                self._ends[end] = self._queue(end.after, end.params)
                self._code.jump(self._queue(end.body))
            case Jump(Join() as join):
                self._meet(join, block.bindings)
            case Jump(Loop() as loop):
                self._repeat(loop, block.bindings)

    def _scalar_step(self, node: Node) -> None:
        code = self._code
        if node.op == "constant":
            if buffer := self._buffers.get(node.result):
                self._addresses[buffer] = self._link(np.asarray(node.args[0], buffer.dtype, order="C"))
        elif node.op == "expect":
            code.exit_if(~compare("eq", *map(self._scalar, node.args)))
        elif node.op == "backup":
            self._back_up(node)
        elif node.op == PUSH:
            self._push(node)
        elif node.op in (LENGTH, MEMBER, MEMBER_SIZE):
            self._read_list(node)
        elif node.op == "item":
            buffer = self._buffers[node.args[0]]
            self._scalars[node.result] = cast(code.load(self._address(buffer), buffer.dtype), dtype_of(node.result))
        elif node.op != "size":
            name = OPS[node.op].attribute
            self._scalars[node.result] = compute_scalar(name, dtype_of(node.result), *map(self._scalar, node.args))
        elif node.result not in self._scalars:
            self._scalars[node.result] = code.constant(self._extent(self._schedule.extents.of(node.result)))

    def _back_up(self, node: Node) -> None:
        buffers = [self._buffers[value] for value in node.args]
        old, *distances = [(self._address(buffer), self._size(buffer.bytes)) for buffer in buffers]
        place = [self._extent(self._schedule.extents.of(number)) for number in node.kwargs["place"]]
        self._fill_frame([*old, *(distances[0] if distances else (0, 0)), word(self._frame, 6), 8 * len(place), *place])
        log, tensor = map(self._input_object, (node.kwargs["log"], *node.writes))
        self._code.exit_if(~call(self._code, "log", self._run, log, tensor, self._frame))

    def _push(self, node: Node) -> None:
        code, buffer, slot = self._code, self._buffers[node.args[1]], self.plan.piles[node.kwargs["pile"]]
        used = self._size(self._schedule.extents.of(node.args[0]) * dtype_named(buffer.dtype).bytes)
        pile = required(call(code, "extend", self._run, slot, used, self._size(buffer.bytes)))
        self._copy(code.advance(pile, "int8", used), buffer)

    def _read_list(self, node: Node) -> None:
        code, items = self._code, self._input_object(node.args[0])
        if node.op == LENGTH:
            self._scalars[node.result] = code.call("int64", "PyTuple_Size", items)
            return
        member = required(call(code, "member", self._run, items, self._scalar(node.args[1])))
        if node.op == MEMBER:
            code.exit_if(~call(code, "is_dense", member))
            self._addresses[self._buffers[node.result]] = required(call(code, "data", member))
        else:
            code.exit_if(~call(code, "measure", member, node.args[2], self._frame))
            self._scalars[node.result] = code.load(self._frame, "int64")

    def _take_pile(self, node: Node) -> None:
        buffer = self._buffers[node.result]
        size = self._size(buffer.bytes)
        self._code.copy(self._address(buffer), self._reserve(self.plan.piles[node.kwargs["pile"]], size), size)

    def _lengthen(self, node: Node) -> None:
        old, new = self._buffers[node.args[0]], self._buffers[node.result]
        size, kept = self._size(old.bytes), self._kept.get(new, 0)
        call(self._code, "complete", self._address(new), self._address(old), kept, size)

    def _launch(self, launch: Launch) -> None:
        code, kernel = self._code, launch.kernel
        sizes = [self._size(extent) for extent in launch.loops]
        work = self._extent(_work_of(launch, self._schedule))
        self._fill_frame([0, *map(self._argument, launch.arguments)])
        count = code.constant(sizes[0] + (kernel.grain - 1)).apply("udiv", kernel.grain) if kernel.splits else 1
        if isinstance(work, int) and work < LARGE_WORK:
            code.call("void", self._link(kernel), self._frame, 0, count)
            self._work += work
        else:
            code.exit_if(code.constant(work).compare("ugt", _MOST_WORK))
            call(code, "launch", self._run, self._link(kernel), self._frame, count, work)
        if kernel.may_exit:
            code.exit_if(code.load(self._frame, "int64").compare("ne", 0))

    def _argument(self, argument: Argument) -> Index:
        if isinstance(argument, int | Polynomial):
            return self._extent(argument)
        if isinstance(argument, Address):
            buffer, offset = argument
            return self._code.advance(self._address(buffer), buffer.dtype, self._extent(offset))
        scalar, dtype = argument
        return cast(self._scalar(scalar), dtype)

    def _routine(self, node: Node) -> None:
        code, routine = self._code, node.kwargs["routine"]
        buffers = [self._buffers[value] for value in (*tensors(node.args), *node.results)]
        sizes = [self._extent(self._schedule.extents.of(size)) for size in node.kwargs.get("sizes", ())]
        call(code, "spend", self._run, self._extent(_work_of(node, self._schedule)))
        addresses = list(map(self._address, buffers))
        if all(isinstance(size, int) for size in sizes):  # a table costs nothing to compile
            self._fill_frame(addresses)
            table = self._link(np.array(sizes, "int64"))
        else:
            self._fill_frame([*addresses, *sizes])
            table = word(self._frame, len(buffers))
        arguments = self._link(routine.context), self._frame, table
        code.exit_if(code.call("int32", self._link(routine.entry), *arguments).compare("ne", 0))

    def _switch(self, switch: Switch) -> None:
        code = self._code
        for constant, arm in switch.arms.items():
            otherwise = code.new_name("otherwise")
            matches = compare("eq", self._scalars[switch.subject], self._scalar(constant))
            code.branch(matches, self._queue(arm), otherwise)
            code.label(otherwise)
        code.jump("exit")

    def _loop(self, loop: Loop) -> None:
        code = self._code
        for param, initial in zip(loop.params, loop.initial):
            self._cells[param] = cell = code.stack(16)
            if pair := self.plan.pairs.get(param):
                for number, buffer in enumerate(pair):
                    code.store(word(cell, number), self._address(buffer))
                self._copy(self._address(pair[0]), self._buffers[initial])
            elif not isinstance(param.type, TensorType):
                code.store(cell, cast(self._scalars[initial], dtype_of(param)))
        self.heads[loop] = code.new_name("head")
        code.jump(self.heads[loop])
        code.label(self.heads[loop])
        self._load(loop.params)
        self._work = 0
        code.jump(self._queue(loop.body))

    def _load(self, params: tuple[Value, ...]) -> None:
        for param in params:
            if param in self._buffers:
                self._addresses[self._buffers[param]] = self._code.load(self._cells[param], "ptr")
            elif not isinstance(param.type, TensorType):
                self._scalars[param] = self._code.load(self._cells[param], dtype_of(param))
            if param in self.plan.pairs:
                self._spares[param] = self._code.load(word(self._cells[param], 1), "ptr")

    def _meet(self, join: Join, bindings: list[tuple[Value, Value]]) -> None:
        for param, value in bindings:
            if param in self._buffers:
                self._code.store(self._cells[param], self._address(self._buffers[value]))
            elif not isinstance(param.type, TensorType):
                self._code.store(self._cells[param], cast(self._scalars[value], dtype_of(param)))
        self._code.jump(self._ends[join])

    def _repeat(self, loop: Loop, bindings: list[tuple[Value, Value]]) -> None:
        """Rebind a loop's parameters and go round. Nothing that the old ones hold is written, so all change at once."""
        code, shape = self._code, self._schedule.extents.shape
        for param, value in bindings:
            if not isinstance(param.type, TensorType):
                code.store(self._cells[param], cast(self._scalars[value], dtype_of(param)))
                continue
            for old, new in zip(shape(param), shape(value)):
                if old != new:
                    code.exit_if(code.constant(self._extent(old)).compare("ne", self._extent(new)))
            if param in self.plan.pairs and value is not param:
                if self.plan.next_values.get(self._buffers[value].root) is not param:
                    self._copy(self._spares[param], self._buffers[value])
                code.store(self._cells[param], self._spares[param])
                code.store(word(self._cells[param], 1), self._addresses[self._buffers[param]])
        work = code.load(word(self._run, WORK_DONE), "int64") + (self._work + _ITERATION_WORK)
        code.store(word(self._run, WORK_DONE), work)
        with code.when(work.compare("ugt", WORK_BETWEEN_POLLS)):
            code.exit_if(~call(code, "poll", self._run))
        code.jump(self.heads[loop])

    def _allocate(self, value: Value) -> bool:
        """Make the tensor in which a value is returned. False if one of its sizes is not known yet."""
        code, shape = self._code, self._schedule.extents.shape(value)
        if any(scalar not in self._scalars for scalar in self._schedule.extents.scalars(value)):
            return False
        owner = word(self._owned, len(self._inputs) + len(self._outputs))
        dtype, size = value.tensor.dtype, self._size(self._buffers[value].bytes)
        kept: Index = 0
        if old := self._shorter.get(value):
            self._fill_frame([self._input_object(old), self._size(self._buffers[old].bytes), *map(self._size, shape)])
            data = required(call(code, "allocate_longer", self._run, self._frame, len(shape), self._link(dtype), owner))
            kept = self._kept[self._buffers[value]] = code.load(self._frame, "int64")
        elif isinstance(size, int) and 0 < size <= _MOST_COPIED_BYTES:
            data = required(call(code, "allocate_like", self._run, self._link(TensorType(dtype, shape)), owner))
        else:
            self._fill_frame([self._size(extent) for extent in shape])
            data = required(call(code, "allocate", self._run, self._frame, len(shape), self._link(dtype), owner))
        if not isinstance(size, int) or size >= LEAST_MAPPED_BYTES:
            call(code, "prefer_huge_pages", data, size)
        code.fresh(code.advance(data, "int8", kept), size - kept if old else size)
        self._outputs[value] = owner, data
        return True

    def _return(self, end: Return) -> None:
        code = self._code
        for value, (_, data) in self._outputs.items():
            if self.plan.outputs.get(self._buffers[value].root) is not value:
                self._copy(data, self._buffers[value])
        self._report(None)
        items: list[tuple[str, Index]] = [("int64", end.index)]
        for item in end.values:
            if item is None:
                items.append(("unused", 0))
            elif item in self._inputs:
                items.append(("object", self._input_object(item)))
            elif item in self._outputs:
                items.append(("object", code.load(self._outputs[item][0], "ptr")))
            else:
                items.append((dtype_of(item), self._scalars[item]))
        self._fill_frame([content for _, content in items])
        self._leave(call(code, "pack", self._run, self._frame, self._kinds([kind for kind, _ in items]), len(items)))

    def _address(self, buffer: Buffer) -> Register:
        code, plan = self._code, self.plan
        if buffer.base:
            return code.advance(self._address(buffer.base), buffer.dtype, self._extent(buffer.offset))
        if buffer in self._input_buffers:
            return code.load(word(self._words, self._input_buffers[buffer]), "ptr")
        if buffer in plan.offsets:
            address = code.advance(self._static, "int8", plan.offsets[buffer])
            if buffer not in self._begun:
                self._begun.add(buffer)
                code.fresh(address, self._extent(buffer.bytes))
            return address
        if buffer in plan.outputs:
            return self._outputs[plan.outputs[buffer]][1]
        if buffer in plan.next_values:
            return self._spares[plan.next_values[buffer]]
        if buffer not in self._addresses:
            size = self._extent(buffer.bytes)
            self._addresses[buffer] = code.fresh(self._reserve(plan.slots[buffer], size), size)
        return self._addresses[buffer]

    def _reserve(self, slot: int, size: Index) -> Register:
        return required(call(self._code, "reserve", self._run, slot, size))

    def _copy(self, destination: Register, source: Buffer) -> None:
        self._code.copy(destination, self._address(source), self._size(source.bytes))

    def _scalar(self, operand: Any) -> Register:
        return self._scalars[operand] if isinstance(operand, Value) else self._code.constant(operand, dtype_of(operand))

    def _extent(self, extent: Extent) -> Index:
        if isinstance(extent, int):
            return extent
        if extent not in self._extents:
            atoms, add, mul = self._schedule.extents.atoms, partial(checked, "add"), partial(checked, "mul")
            self._extents[extent] = evaluate(extent, lambda at: cast(self._scalars[atoms[at]], "int64"), add, mul)
        return self._extents[extent]

    def _size(self, extent: Extent) -> Index:
        size = self._extent(extent)
        if isinstance(size, Register):
            self._code.exit_if(size < 0)
        return size

    def _fill_frame(self, contents: Sequence[Index]) -> None:
        self._frame_words = max(self._frame_words, len(contents))
        for number, content in enumerate(contents):
            self._code.store(word(self._frame, number), content)

    def _input_object(self, value: Value) -> Register:
        return self._code.load(word(self._arguments, self._inputs[value]), "ptr")

    def _kinds(self, kinds: list[str]) -> Register:
        return self._link(np.array([KINDS[kind] for kind in kinds], "int8"))

    def _link(self, linked: Any) -> Register:
        self.links.append(linked)
        return self._code.load(word(self._code.constant("@links", "ptr"), len(self.links) - 1), "ptr")
