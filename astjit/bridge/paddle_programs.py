"""Reading a saved static program into plain data, through Paddle's private interfaces."""

from __future__ import annotations

import ast
import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import paddle
from paddle.base import core
from paddle.base.libpaddle import pir
from paddle.base.proto import framework_pb2

from astjit.bridge import paddle_static
from astjit.bridge.paddle_api import PADDLE_FOLDER
from astjit.bridge.paddle_internals import DataType, Parameter, Place
from astjit.signals import raise_if_interruption

KERNELS, OLD_KERNELS = "paddle._C_ops", "paddle._legacy_C_ops"  # as Python names them

_KINDS = core.VarDesc.VarType
_NOT_SAVED = (_KINDS.FEED_MINIBATCH, _KINDS.FETCH_LIST, _KINDS.RAW, _KINDS.READER)
_NOTES = frozenset({"op_callstack", "struct_name", "stop_gradient", "persistable"})


class Unsupported(Exception):
    """A program is whole, but cannot be written as Python."""


@dataclass(eq=False)
class Variable:
    """A tensor or a tensor array as the file declares it. Its sizes are -1 if open, and need not hold at run time."""

    dtype: str
    shape: tuple[int, ...]
    is_array: bool = False
    needs_grad: bool = False


Operand = Variable | list[Variable] | None


@dataclass(eq=False)
class Operation:
    name: str  # without "pd_op."
    inputs: dict[str, Operand]  # by position, as in "0", if Paddle has no names for them
    attributes: dict[str, Any]  # a dtype is its name or None, and a place is None
    outputs: dict[str, Operand]  # less those that only a backward pass reads
    blocks: list[Block] = field(default_factory=list)
    overwrites: Operand = None  # the input in which the first output is made


@dataclass(eq=False)
class Block:
    parameters: list[Variable] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    results: list[Variable] = field(default_factory=list)

    def blocks(self) -> Iterator[Block]:
        """This block and all within it."""
        yield self
        for operation in self.operations:
            for inner in operation.blocks:
                yield from inner.blocks()


@dataclass
class Program:
    inputs: dict[str, Variable] = field(default_factory=dict)
    outputs: list[str] = field(default_factory=list)  # the names of the body's results
    weights: dict[str, Variable] = field(default_factory=dict)
    stored: list[str] = field(default_factory=list)  # what the file of weights holds, in order, whether used or not
    body: Block = field(default_factory=Block)


def read_json(content: bytes) -> Program:
    """The program in a `.json` file. Raises whatever Paddle does."""
    program = paddle.static.Program()
    with tempfile.TemporaryDirectory(prefix="astjit-load-") as folder, paddle_static.exclusive_use():
        Path(path := os.path.join(folder, "model.json")).write_bytes(content)
        core.deserialize_pir_program(path, program)
    return describe(program)


def read_protobuf(content: bytes) -> Program:
    """The program in a `.pdmodel` file. Raises Unsupported, and for a damaged file whatever Paddle does."""
    old = core.ProgramDesc(content)
    blocks = [old.block(index) for index in range(old.num_blocks())]
    if not blocks or not any(blocks[0].op(index).type() == "fetch" for index in range(blocks[0].op_size())):
        raise ValueError("it has no outputs")
    try:
        for block in blocks:
            _spell_out(block)
        with paddle_static.exclusive_use():
            program = describe(pir.translate_to_pir(old))
    except Exception as error:
        raise_if_interruption(error)
        raise Unsupported(f"Paddle cannot translate it from the old format: {error}") from error
    saved = (each for block in blocks for each in block.all_vars() if each.persistable())
    program.stored = sorted({each.name() for each in saved if each.type() not in _NOT_SAVED})
    return program


def _spell_out(block: Any) -> None:
    """Restate the attributes of old operations that Paddle's translator drops without a word."""
    for index in reversed(range(block.op_size())):
        op = block.op(index)
        if op.type().startswith("reduce_") and op.has_attr("reduce_all") and op.attr("reduce_all"):
            op._set_attr("dim", [])
        elif op.type() == "elementwise_pow" and op.has_attr("axis") and op.attr("axis") != -1:
            raise ValueError("`elementwise_pow` is given an axis")
        elif op.type() == "strided_slice" and op.has_attr("decrease_axis") and (dropped := op.attr("decrease_axis")):
            (output,), (source,) = op.output("Out"), op.input("Input")
            declared, whole = block.find_var_recursive(source.encode()), block.var(f"{output}@{index}".encode())
            whole.set_type(_KINDS.DENSE_TENSOR)
            whole.set_dtype(declared.dtype())
            whole.set_shape([1 if axis in dropped else -1 for axis in range(len(declared.shape()))])
            op.set_output("Out", [whole.name()])
            squeeze = block._insert_op(index + 1)
            squeeze.set_type("squeeze2")
            squeeze.set_input("X", [whole.name()])
            squeeze.set_output("Out", [output])
            squeeze._set_attr("axes", dropped)


def describe(program: Any, results: Sequence[Any] = ()) -> Program:
    """One of Paddle's own programs as plain data. `results` are its outputs, if it has no operations that say so."""
    reader = _Reader()
    body = reader.block(program.global_block())
    reader.outputs += [(at, str(at), reader.operand(value)) for at, value in enumerate(results)]
    outputs = sorted(reader.outputs, key=lambda port: port[0])
    body.results = [variable for *_, variable in outputs]
    inputs = {name: variable for _, name, variable in sorted(reader.inputs, key=lambda port: port[0])}
    return Program(inputs, [name for _, name, _ in outputs], reader.weights, sorted(reader.weights), body)


class _Reader:
    def __init__(self) -> None:
        self.inputs: list[tuple[int, str, Variable]] = []  # each with its position
        self.outputs: list[tuple[int, str, Variable]] = []
        self.weights: dict[str, Variable] = {}
        self._known: dict[int, Any] = {}

    def operand(self, value: Any) -> Any:
        return self._known.get(value.hash()) if value.initialized() else None

    def block(self, source: Any) -> Block:
        block = Block([self._define(each) for each in source.args()])
        for op in source.ops:
            name = op.name().removeprefix("pd_op.")
            operands = list(map(self.operand, op.operands_source()))
            if name == "cf.yield":
                block.results = operands
            elif not self._is_wiring(name, op, operands):
                block.operations.append(self._operation(name, op, operands))
        return block

    def _is_wiring(self, name: str, op: Any, operands: list[Any]) -> bool:
        """Take in an operation that computes nothing: an input, an output, a weight, or the making of a list."""
        match name:
            case "builtin.parameter" if op.result(0).persistable:
                own = self.weights.setdefault(op.attrs()["parameter_name"], self._define(op.result(0)))
                self._known[op.result(0).hash()] = own
            case "builtin.parameter":  # as the state of a recurrent layer's dropout, it is never saved
                self._known[op.result(0).hash()] = None
            case "data" | "feed":
                self.inputs.append((op.attrs().get("col", 0), op.attrs()["name"], self._define(op.result(0))))
            case "fetch":
                self.outputs.append((op.attrs()["col"], op.attrs()["name"], operands[0]))
            case "builtin.shadow_output":
                pass
            case "builtin.combine":
                self._known[op.result(0).hash()] = operands
            case "builtin.split":
                self._known.update({result.hash(): part for result, part in zip(op.results(), operands[0])})
            case "builtin.slice":
                self._known[op.result(0).hash()] = operands[0][op.attrs()["index"]]
            case _:
                return False
        return True

    def _operation(self, name: str, op: Any, operands: list[Any]) -> Operation:
        results, attributes = [self._define(each) for each in op.results()], op.attrs()
        try:
            inputs = dict(zip(op.get_input_names(), operands))
            listed = zip(op.get_output_names(), results, op.get_output_intermediate_status())
            outputs = {output: result for output, result, is_intermediate in listed if not is_intermediate}
            names = [each for each in op.get_attr_names() if each in attributes]
            written = pir.get_op_inplace_info(op).get(0) if name.endswith("_") else None
        except ValueError:  # control flow has no such description
            inputs, outputs = ({str(at): each for at, each in enumerate(side)} for side in (operands, results))
            names, written = sorted(attributes.keys() - _NOTES), None
        return Operation(
            name,
            inputs,
            {each: _plain(attributes[each]) for each in names},
            outputs,
            [self.block(each) for each in op.blocks()],
            None if written is None else operands[written],
        )

    def _define(self, value: Any) -> Any:
        defined: Operand
        if not value.initialized():
            defined = None
        elif value.is_combine():
            defined = [Variable(_plain(each.dtype), tuple(each.shape)) for each in value.type().as_vec_type().as_list()]
        elif value.is_dense_tensor_array_type():
            defined = Variable("", (), is_array=True)
        else:
            defined = Variable(_plain(value.dtype), tuple(value.shape), needs_grad=not value.stop_gradient)
        self._known[value.hash()] = defined
        return defined


def _plain(attribute: Any) -> Any:
    if isinstance(attribute, DataType):
        return None if attribute == DataType.UNDEFINED else attribute.name.lower()
    return None if isinstance(attribute, Place) else attribute


def has_kernel(name: str) -> bool:
    """Whether the operation can be called in dynamic mode."""
    return hasattr(core.eager.ops, name)


def kernel_parameters(name: str) -> dict[str, str]:
    """A kernel's parameters in order, each with its annotation. For the few that Paddle's stubs leave out, none."""
    return _stubs().get(name, {})


@functools.cache
def _stubs() -> dict[str, dict[str, str]]:
    """Only the stubs say in which order a kernel takes its inputs and attributes, and which inputs are numbers."""
    found: dict[str, dict[str, str]] = {}
    with contextlib.suppress(FileNotFoundError):
        for node in ast.parse(Path(PADDLE_FOLDER, "_typing/libs/libpaddle/pir/ops.pyi").read_bytes()).body:
            if isinstance(node, ast.FunctionDef) and node.args.args:
                found[node.name] = {each.arg: ast.unparse(each.annotation or each) for each in node.args.args}
    return found


def tensor_header(content: bytes) -> tuple[str, tuple[int, ...]]:
    """The dtype and shape that stand before a tensor in a file of weights. Raises whatever protobuf does."""
    header = framework_pb2.VarType.TensorDesc.FromString(content)
    return _plain(paddle.pir.core.vartype_to_datatype[_KINDS(header.data_type)]), tuple(header.dims)


def frozen_parameter(tensor: paddle.Tensor) -> paddle.Tensor:
    """A parameter with the tensor's memory. `create_parameter` would draw random numbers for it first."""
    return Parameter.from_tensor(tensor, trainable=False)
