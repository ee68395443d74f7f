"""An operation's arguments as Python, for the rules that spell it."""

import ast
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import paddle

from astjit.bridge.paddle_programs import Operand, Operation, Variable, kernel_parameters
from astjit.loading import trees
from astjit.loading.trees import expression

Number = Any  # a constant, or the expression for one that is known only at run time
Term = ast.expr | list[Number]  # what a variable of the file is in Python: a tensor, a list of them, or its few numbers

LONGEST_LITERAL = 16  # a longer constant is made once, outside the code

# The inputs that are numbers to the kernels which Paddle's stubs do not describe.
_SETTINGS = {
    **dict.fromkeys(("axis", "repeat_times", "shifts", "starts", "ends", "steps"), "list[int]"),
    **dict.fromkeys(("rtol", "atol"), "float"),
}


class Scope:
    """The function that is being written: its statements so far, and the term for each variable of the file."""

    def __init__(self) -> None:
        self.body: list[ast.stmt] = []
        self.terms: dict[Variable, Term] = {}
        self.variables: set[ast.Name] = set()
        self.constants: dict[str, paddle.Tensor] = {}  # the function's globals
        self.previous: Operation | None = None

    def variable(self, prefix: str) -> ast.Name:
        self.variables.add(name := ast.Name(prefix, ast.Load()))
        return name

    def assign(self, target: Any, value: Any) -> None:
        self.body.append(trees.statement("target = value", target=target, value=value))

    def bind(self, prefix: str, value: Any) -> ast.Name:
        self.assign(name := self.variable(prefix), value)
        return name

    def tensor(self, operand: Operand) -> Any:
        """An operand as a tensor, even if its numbers are known."""
        if not isinstance(operand, Variable):
            return operand and [self.tensor(each) for each in operand]
        term = self.terms[operand]
        if not isinstance(term, list):
            return term
        term = shortest(term, operand.dtype)
        if len(term) == 1 and not (type(term[0]) is int and abs(term[0]) > 2**53):  # `full` goes through a double
            shape = [1] * len(operand.shape)
            return expression("paddle.full(shape, value, dtype)", shape=shape, value=term[0], dtype=operand.dtype)
        return expression("paddle.to_tensor(data, dtype)", data=term if operand.shape else term[0], dtype=operand.dtype)

    def numbers(self, operand: Operand) -> list[Number] | None:
        """The elements of an operand, if they are Python numbers already."""
        if not isinstance(operand, list):
            return term if operand and isinstance(term := self.terms[operand], list) else None
        parts = list(map(self.numbers, operand))
        return None if None in parts else [number for part in parts for number in part or ()]

    def integers(self, operand: Variable | list[Variable], count: int | None = None) -> Any:
        """The elements of an operand as integers, or else the tensor, if not even their count is known."""
        if isinstance(operand, list):
            return [number for part in operand for number in self.integers(part, 1)]
        if (known := self.numbers(operand)) is not None:
            return [int(number) if type(number) is float else number for number in known]
        tensor = self.tensor(operand)
        if count is None and min(operand.shape, default=0) < 0:
            return tensor
        count = math.prod(operand.shape) if count is None else count
        template = "x.item()" if count == 1 else "x[at].item()"
        template = template if operand.dtype.startswith("int") else f"int({template})"
        return [expression(template, x=tensor, at=at) for at in range(count)]

    def scalar(self, variable: Variable) -> Number:
        """The one element of an operand. A float that is known only at run time stays a tensor."""
        if known := self.numbers(variable):
            is_whole = type(known[0]) is float and known[0].is_integer() and abs(known[0]) < 2**24
            return int(known[0]) if is_whole and repr(known[0]) != "-0.0" else known[0]
        return self.integers(variable, 1)[0] if variable.dtype.startswith("int") else self.tensor(variable)

    def constant(self, array: np.ndarray, dtype: str) -> ast.expr:
        if array.size <= LONGEST_LITERAL and array.size:
            return expression("paddle.to_tensor(data, dtype)", data=shortest(array.tolist(), dtype), dtype=dtype)
        self.constants[name := f"_constant_{len(self.constants)}"] = paddle.to_tensor(array, dtype)
        return expression("x.clone()", x=ast.Name(name, ast.Load()))  # it may reach the caller, who may write to it


class Call(Mapping[str, Any]):
    """An operation's inputs and attributes by name. An input is a tensor, unless its kernel takes numbers there."""

    def __init__(self, operation: Operation, scope: Scope) -> None:
        self.operation, self.scope = operation, scope
        self.name = operation.name.removesuffix("_")  # the writer sees to what is written in place
        self.inputs: dict[str, Any] = operation.inputs
        self.result: Any = next(iter(operation.outputs.values()), None)

    def __iter__(self) -> Iterator[str]:
        return iter((*self.inputs, *self.operation.attributes))

    def __len__(self) -> int:
        return len(self.inputs) + len(self.operation.attributes)

    def __getitem__(self, name: str) -> Any:
        dtype = getattr(self.result, "dtype", "")
        if name not in self.inputs:
            return shortest(self.operation.attributes[name], dtype)
        if (operand := self.inputs[name]) is None:
            return None
        declared = kernel_parameters(self.name).get(name, "")
        match declared if declared in ("int", "float", "list[int]", "paddle.Tensor") else _SETTINGS.get(name):
            case "list[int]":
                return self.scope.integers(operand)
            case "int":
                return self.integer(name)
            case "float":
                return shortest(self.scope.scalar(operand), dtype)
        return self.scope.tensor(operand)

    def integer(self, name: str) -> Number:
        """The one element of an input."""
        return self.scope.integers(self.inputs[name], 1)[0]

    def spell(self, template: str, /, **holes: Any) -> ast.expr:
        """An expression in which the operation's own arguments, and the further ones, stand for their names."""
        return expression(template, **{**self, **holes})

    def do(self, template: str, /, **holes: Any) -> None:
        """As `spell`, for a statement, which is added to the function."""
        self.scope.body.append(trees.statement(template, **{**self, **holes}))


def shortest(data: Any, dtype: str) -> Any:
    """Data for work in a dtype, with 0.1 for the 0.10000000149011612 that it is in float32."""
    if isinstance(data, list):
        return [shortest(item, dtype) for item in data]
    is_single = dtype == "float32" and type(data) is float and abs(data) < 1e38 and float(np.float32(data)) == data
    return float(str(np.float32(data))) if is_single else data
