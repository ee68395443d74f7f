"""The builder of LLVM IR: it writes a module of functions as text, in SSA form.

A `for` over `Module.loop` runs its body once, to emit it, and so does a `with` on `Module.when`.

A loop body is unrolled without being written twice: a line that holds the mark `?` is repeated once for each copy, with
the copy's number in its place, and whatever is computed from a marked register is marked too.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from astjit.ir.dtypes import dtype_named
from astjit.targets.cpu.llvm import target
from astjit.targets.cpu.llvm.registers import Index, Operand, Register, Variable, literal, suffix_of, type_of


@dataclass(eq=False)
class _Function:
    """A function that is being written."""

    result: str
    lines: list[str] = field(default_factory=lambda: ["entry:"])
    block: str = "entry"  # the label of the open block; empty after a return
    captured: dict[str, Register] = field(default_factory=dict)


class Module:
    """A module under construction, which begins with these global variables. Instructions go to `current`."""

    # Whether loops are tested at the bottom. That keeps a register tile's bounds off the stack. But LLVM then hoists
    # every constant out of a loop, and a kernel's long polynomials would spill.
    rotates_loops = False

    def __init__(self, *variables: str) -> None:
        self.variables = list(variables)
        self.current = _Function("void")
        self.copies = 1
        self._declarations: dict[str, str] = {}
        self._definitions: dict[str, str] = {}
        self._names = 0

    @property
    def text(self) -> str:
        external = [line for name, line in self._declarations.items() if name not in self._definitions]
        return "\n".join([*external, *self.variables, *self._definitions.values()])

    @contextmanager
    def function(self, name: str, result: str, *dtypes: str, attributes: str = "") -> Iterator[list[Register]]:
        """Write a function, also in the midst of another. Gives its parameters. At its end it returns 0, or null.

        A body that calls `exit_if` must supply a block labelled `exit`.
        """
        outer, self.current = self.current, _Function(result)
        parameters = [self._register(dtype, 1) for dtype in dtypes]
        yield parameters
        if self.current.block:
            self.ret()
        heading = f"define {type_of(result)} @{name}({', '.join(map(str, parameters))}) nounwind {attributes} {{"
        self._definitions[name], self.current = "\n".join([heading, *self.current.lines, "}"]), outer

    def define(self, name: str, write: Callable[..., Index | None], result: str, *dtypes: str) -> None:
        """Write a function that returns `write(self, *parameters)`, or 0 or null if it exits."""
        with self.function(name, result, *dtypes) as parameters:
            self.ret(write(self, *parameters))
            self.label("exit")

    def load_captured(self, frame: Register) -> list[Register]:
        """Begin this function by loading what it has captured from the words of `frame`. Gives those, in order."""
        captured = sorted(self.current.captured.values(), key=lambda each: (len(each.name), each.name))  # oldest first
        for slot, register in enumerate(captured):
            self.at_entry(f"{register.name}.at = getelementptr i64, {frame}, i64 {slot}")
            self.at_entry(f"{register.name} = load {register.type}, ptr {register.name}.at")
        return captured

    # Instructions

    def new_name(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def _register(self, dtype: str, lanes: int, is_marked: bool = False) -> Register:
        return Register(self, self.new_name("%r") + ".?" * is_marked, dtype_named(dtype), lanes, self.current)

    def _repeated(self, line: str) -> str:
        return "\n".join([line.replace("?", str(copy)) for copy in range(self.copies)]) if "?" in line else line

    def write(self, line: str) -> None:
        self.current.lines.append(self._repeated(line))

    def at_entry(self, line: str) -> None:
        self.current.lines[0] += f"\n{line}"

    def emit(self, dtype: str, lanes: int, operation: str) -> Register:
        """Write an instruction, and give its result."""
        result = self._register(dtype, lanes, "?" in operation)
        self.write(f"{result.name} = {operation}")
        return result

    def constant(self, number: Any, dtype: str = "int64", lanes: int = 1) -> Register:
        """A number as a register. It may also be a register, which stays what it is, or the text of a constant."""
        if isinstance(number, Register):
            return number
        if isinstance(number, str):
            return Register(self, number, dtype_named(dtype), lanes)
        return Register(self, literal(number, dtype), dtype_named(dtype)).spread(lanes)

    def vector(self, numbers: Sequence[Any], dtype: str) -> Register:
        items = ", ".join(f"{type_of(dtype)} {literal(number, dtype)}" for number in numbers)
        return self.constant(f"<{items}>", dtype, len(numbers))

    @property
    def null(self) -> Register:
        return self.constant("null", "ptr")

    def alike(self, *operands: Operand, lanes: int = 1) -> list[Register]:
        """The operands as registers of one width. Numbers take the dtype of the first register."""
        registers = [operand for operand in operands if isinstance(operand, Register)]
        lanes = max([lanes, *(register.lanes for register in registers)])
        dtype = registers[0].dtype if registers else "int64"
        return [self.constant(operand, dtype).spread(lanes) for operand in operands]

    def min(self, left: Index, right: Index) -> Register:
        return self.constant(left).intrinsic("smin", right)

    def max(self, left: Index, right: Index) -> Register:
        return self.constant(left).intrinsic("smax", right)

    def any(self, flags: Register) -> Register:
        """Whether a flag is set in any lane of any copy."""
        if "?" in flags.name:
            flags = reduce(operator.or_, map(flags.copy, range(self.copies)))
        if flags.lanes == 1:
            return flags
        return self.call("bool", f"llvm.vector.reduce.or.{suffix_of('bool', flags.lanes)}", flags)

    def per_copy(self, registers: Sequence[Register]) -> Register:
        """One marked register that stands for each of these in its own copy."""
        merged = self._register(registers[0].dtype, registers[0].lanes, is_marked=True)
        for number, register in enumerate(registers):
            self.write(f"{merged.copy(number).name} = bitcast {register} to {register.type}")
        return merged

    def call(self, dtype: str, function: str | Register, *operands: Index, lanes: int = 1) -> Register:
        """Call a function by its address or its name. A name that the module does not define is declared."""
        arguments = [self.constant(operand) for operand in operands]
        result = type_of(dtype, lanes)
        if isinstance(function, str) and function not in self._declarations:
            self._declarations[function] = f"declare {result} @{function}({', '.join(a.type for a in arguments)})"
        callee = f"@{function}" if isinstance(function, str) else function.use()
        operation = f"call {result} {callee}({', '.join(map(str, arguments))})"
        if dtype != "void":
            return self.emit(dtype, lanes, operation)
        self.write(operation)
        return self.constant("poison", dtype)

    # Memory, in which a bool is a byte

    def stack(self, size: int, alignment: int = 8) -> Register:
        """The address of so many bytes in the function's frame."""
        address = self._register("ptr", 1)
        self.at_entry(f"{address.name} = alloca [{size} x i8], align {alignment}")
        return address

    def advance(self, pointer: Register, dtype: str, distance: Index) -> Register:
        """The address so many elements further on."""
        if distance == 0:
            return pointer
        element, step = "i8" if dtype == "bool" else type_of(dtype), self.constant(distance)
        return self.emit("ptr", step.lanes, f"getelementptr {element}, {pointer}, {step}")

    def load(self, pointer: Register, dtype: str, lanes: int = 1) -> Register:
        if dtype == "bool":
            return self.load(pointer, "int8", lanes).compare("ne", 0)
        return self.emit(dtype, lanes, f"load {type_of(dtype, lanes)}, {pointer}, align 1")

    def load_where(self, mask: Register, pointer: Register, dtype: str, otherwise: Operand | None = None) -> Register:
        """Load just the lanes of the mask, from one address or from one each. The others are `otherwise`, or idle."""
        if dtype == "bool":
            return self.load_where(mask, pointer, "int8").compare("ne", 0)
        fill = self.idle(dtype, mask.lanes) if otherwise is None else self.constant(otherwise, dtype, mask.lanes)
        name = _masked("load" if pointer.lanes == 1 else "gather", fill, pointer)
        return self.call(dtype, name, pointer, self.constant(1, "int32"), mask, fill, lanes=mask.lanes)

    def store(self, pointer: Register, value: Index, mask: Register | None = None) -> None:
        """With a mask, store just its lanes, to one address or to one each."""
        value = self.constant(value)
        value = value.convert("zext", "int8") if value.dtype == "bool" else value
        if mask is None:
            self.write(f"store {value}, {pointer}, align 1")
        else:
            name = _masked("store" if pointer.lanes == 1 else "scatter", value, pointer)
            self.call("void", name, value, pointer, self.constant(1, "int32"), mask)

    def copy(self, destination: Register, source: Register, size: Index) -> None:
        self.call("void", "llvm.memcpy.p0.p0.i64", destination, source, size, self.constant(False, "bool"))

    def clear(self, pointer: Register, size: Index, byte: int = 0) -> None:
        operands = pointer, self.constant(byte, "int8"), size, self.constant(False, "bool")
        self.call("void", "llvm.memset.p0.i64", *operands)

    def fresh(self, pointer: Register, size: Index) -> Register:
        """Mark memory that must be written before it is read. A target that poisons fills it with NaN, or -1."""
        if target.current().poisons:
            self.clear(pointer, size, -1)
        return pointer

    def idle(self, dtype: str, lanes: int) -> Register:
        """What lanes without an element hold. Zeros cost nothing, but no result may depend on them."""
        if target.current().poisons:
            return self.constant(math.nan if dtype_named(dtype).is_float else -1, dtype, lanes)
        return self.constant("zeroinitializer", dtype, lanes)

    # Control

    def label(self, name: str) -> None:
        self.current.lines.append(f"{name}:")
        self.current.block = name

    def jump(self, label: str) -> None:
        self.write(f"br label %{label}")

    def branch(self, condition: Register, if_true: str, if_false: str, is_rare: bool = False) -> None:
        """End the block. Saying that the condition is rarely true keeps spills off the common way."""
        odds = ', !prof !{!"branch_weights", i32 1, i32 10000}' * is_rare
        self.write(f"br {condition}, label %{if_true}, label %{if_false}{odds}")

    def ret(self, value: Index | None = None) -> None:
        result = self.current.result
        self.write(f"ret {result if result == 'void' else self.constant(value or 'zeroinitializer', result)}")
        self.current.block = ""

    def exit_if(self, flags: Register) -> None:
        """Go to the function's block `exit` if any flag is set."""
        onward = self.new_name("checked")
        self.branch(self.any(flags), "exit", onward, is_rare=True)
        self.label(onward)

    @contextmanager
    def when(self, condition: Register, *variables: Variable, is_rare: bool = False) -> Iterator[None]:
        """Run the body only if the condition holds. It may rebind these variables, or else return."""
        inside, after = self.new_name("then"), self.new_name("after")
        self.branch(condition, inside, after, is_rare)
        before, initial = self.current.block, [variable.value for variable in variables]
        self.label(inside)
        yield
        merges = self._merges(variables, initial, before)
        if self.current.block:
            self.jump(after)
        self.label(after)
        for variable, first, merge in zip(variables, initial, merges):
            variable.value = self.emit(first.dtype, first.lanes, merge)

    def loop(
        self, start: Index, stop: Index, step: Index | Variable = 1, carried: Sequence[Variable] = ()
    ) -> Iterator[Register]:
        """Count as `range` does, upwards. The body may rebind `carried`, and sets the step if that is a Variable."""
        body, after = self.new_name("body"), self.new_name("after")
        top = body if self.rotates_loops else self.new_name("loop")
        counter = Variable(self.constant(start))
        variables = [counter, *carried]
        before, initial = self.current.block, [variable.value for variable in variables]

        def go_to_top() -> None:
            if self.rotates_loops:
                self.branch(counter.value < stop, body, after)
            else:
                self.jump(top)

        go_to_top()
        self.label(top)
        top_line = len(self.current.lines) - 1
        for variable, value in zip(variables, initial):
            variable.value = self._register(value.dtype, value.lanes, self.copies > 1 and variable is not counter)
        phis = [variable.value for variable in variables]
        if not self.rotates_loops:
            self.branch(counter.value < stop, body, after)
            self.label(body)
        yield counter.value
        counter.value = counter.value.apply("add nsw", step.value if isinstance(step, Variable) else step)
        go_to_top()
        merges = self._merges(variables, initial, before)
        self.label(after)
        for variable, phi, merge in zip(variables, phis, merges):
            self.current.lines[top_line] += "\n" + self._repeated(f"{phi.name} = {merge}")
            is_merged_again = self.rotates_loops and variable is not counter  # the body may have been skipped
            variable.value = self.emit(phi.dtype, phi.lanes, merge) if is_merged_again else phi

    def _merges(self, variables: Sequence[Variable], initial: list[Register], before: str) -> list[str]:
        """For each variable, a phi of its initial value from the block `before` and its value from the open one."""
        return [
            f"phi {first.type} [{first.use()}, %{before}], [{variable.value.use()}, %{self.current.block}]"
            for variable, first in zip(variables, initial)
        ]


def _masked(access: str, value: Register, pointer: Register) -> str:
    addresses = "p0" if pointer.lanes == 1 else f"v{pointer.lanes}p0"
    return f"llvm.masked.{access}.{suffix_of(value.dtype, value.lanes)}.{addresses}"
