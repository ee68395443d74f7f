"""Writes a program as a Python function: a statement for each operation, with `if` and `while` for its control flow."""

import ast
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import paddle

from astjit.bridge.paddle_programs import Block, Operand, Operation, Program, Unsupported, Variable
from astjit.loading import layer_rules, sizes, tensor_rules  # noqa: F401  (the modules of rules register them)
from astjit.loading.calls import Call, Number, Scope, Term
from astjit.loading.spelling import spell
from astjit.loading.tidying import tidy
from astjit.loading.trees import expression, identifier, node, statement

_IMPORTS = "import paddle\nimport paddle.nn.functional as F"
_RESERVED = frozenset({"self", "paddle", "F", "int", "float", "len", "list", "max", "min", "isinstance", "ValueError"})
# These are in place by name only: they leave their operand as it was, or in Python it is the same list throughout.
_NO_WRITES = frozenset({"batch_norm_", "sync_batch_norm_", "rnn_", "share_data_", "array_write_"})


@dataclass
class Module:
    """Python for a program. Its one function is `forward(self, *inputs)`, which finds the weights in `self`."""

    tree: ast.Module
    parameters: list[str]  # for the program's inputs
    constants: dict[str, paddle.Tensor]  # the globals that it needs

    @property
    def function(self) -> Any:
        return self.tree.body[-1]


def write(program: Program, attributes: Mapping[str, str]) -> Module:
    """`attributes` says under which name `self` has each weight. Raises Unsupported."""
    writer = _Writer(program)
    parameters: list[str] = []
    for name, variable in program.inputs.items():
        parameters.append(identifier(name, {*_RESERVED, *parameters}))
        writer.take_input(variable, ast.Name(parameters[-1], ast.Load()))
    for name, variable in program.weights.items():
        writer.terms[variable] = ast.Attribute(expression("self"), attributes[name], ast.Load())
    results = writer.block(program.body)
    outside = {*program.inputs.values(), *program.weights.values()}
    results = [
        expression("x.clone()", x=result) if variable in outside else result
        for variable, result in zip(program.body.results, results)
    ]
    writer.body.append(statement("return results", results=results[0] if len(results) == 1 else results))

    function = statement("def forward(self): pass")
    function.args.args += map(ast.arg, parameters)
    shapes = (f"{name}: {_declared(variable)}" for name, variable in zip(parameters, program.inputs.values()))
    function.body = [ast.Expr(node("; ".join(shapes))), *tidy(writer.body, writer.variables, parameters)]
    return Module(ast.Module([*ast.parse(_IMPORTS).body, function], []), parameters, writer.constants)


def _declared(variable: Variable) -> str:
    return f"{variable.dtype}[{', '.join('?' if size < 0 else str(size) for size in variable.shape)}]"


def _variables_in(operand: Operand) -> list[Variable]:
    return [each for each in (operand if isinstance(operand, list) else [operand]) if each]


def _read_in(block: Block) -> Iterator[Variable]:
    for operation in block.operations:
        for operand in operation.inputs.values():
            yield from _variables_in(operand)
    yield from block.results


class _Writer(Scope):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self._uses = Counter(variable for block in program.body.blocks() for variable in _read_in(block))
        self._owners: dict[Variable, Variable] = {}  # for the result of a write in place, what was first in its memory
        self._changing: set[Variable] = set()  # the owners whose later readers must see such a write
        self._find_writes(program.body, set(program.inputs.values()))
        if written := [name for name, weight in program.weights.items() if weight in self._owners.values()]:
            raise Unsupported(f"it changes its weight {written[0]!r}, and so keeps state between calls")

    def _find_writes(self, block: Block, own: set[Variable]) -> None:
        own.update(block.parameters)
        for operation in block.operations:
            target = operation.overwrites
            results = [variable for output in operation.outputs.values() for variable in _variables_in(output)]
            if isinstance(target, Variable) and operation.name not in _NO_WRITES:
                self._owners[results[0]] = owner = self._owners.get(target, target)
                if self._uses[target] > 1 or target not in own:
                    self._changing.add(owner)
            own.update(results)
            for inner in operation.blocks:
                self._find_writes(inner, set())

    def take_input(self, variable: Variable, name: ast.Name) -> None:
        """Let an input be a NumPy array too, as `paddle.jit.load` does."""
        self.terms[variable] = name
        self.body.append(statement("x = x if isinstance(x, paddle.Tensor) else paddle.to_tensor(x)", x=name))

    def block(self, block: Block) -> list[ast.expr]:
        """Add a block's statements, and give its results."""
        for operation in block.operations:
            first = next(iter(operation.inputs.values()), None)
            match operation.name:
                case "if":
                    self._branch(operation, first)
                case "while":
                    self._loop(operation)
                case "pylayer":  # its second block is the backward pass
                    self._yield(self._declare(operation), operation.blocks[0])
                case "assert":
                    failure = "if not condition: raise ValueError('an assertion of the model failed')"
                    self.body.append(statement(failure, condition=self._condition(first)))
                case "print":
                    self._yield_values(self._declare(operation), [self.tensor(first)])
                case _:
                    self._call(Call(operation, self))
            self.previous = operation
        return [self.tensor(result) for result in block.results]

    def _call(self, call: Call) -> None:
        outputs = call.operation.outputs
        is_changing = isinstance(call.result, Variable) and self._owners.get(call.result, call.result) in self._changing
        if not is_changing and (numbers := sizes.evaluate(call)) is not None:
            self.terms[call.result] = list(map(self._atom, numbers))
            return
        needed = {name for name, output in outputs.items() if any(self._uses[each] for each in _variables_in(output))}
        names, value = spell(call, needed)
        targets = tuple(self._target(outputs.get(name)) for name in names)
        self.assign(targets[0] if len(targets) == 1 else targets, value)

    def _atom(self, number: Number) -> Number:
        """A constant or a variable for the number, so that it is computed once."""
        return self.bind("n", number) if isinstance(number, ast.expr) and number not in self.variables else number

    def _target(self, output: Operand) -> Any:
        """What a result is assigned to. A write in place gives a new value to the old variable."""
        if isinstance(output, list):
            return tuple(map(self._target, output))
        if output is None:
            return self.variable("t")
        owner = self._owners.get(output)
        name: Term = (
            self.terms[owner] if owner in self._changing else self.variable("items" if output.is_array else "t")
        )
        self.terms[output] = name
        return name

    def _declare(self, operation: Operation) -> list[Any]:
        return [self._target(output) for output in operation.outputs.values()]

    def _yield(self, targets: list[Any], block: Block) -> None:
        self._yield_values(targets, self.block(block))

    def _yield_values(self, targets: list[Any], values: list[Any]) -> None:
        for target, value in zip(targets, values):
            self.assign(target, value)

    def _condition(self, condition: Operand) -> Any:
        return (self.numbers(condition) or [self.tensor(condition)])[0]

    def _branch(self, operation: Operation, first: Operand) -> None:
        outer, targets = self.body, self._declare(operation)
        outer.append(branch := ast.If(node(self._condition(first)), [], []))
        for arm, block in zip((branch.body, branch.orelse), operation.blocks):
            self.body = arm
            self._yield(targets, block)
        self.body = outer

    def _loop(self, operation: Operation) -> None:
        (block,), (condition, *initial) = operation.blocks, operation.inputs.values()
        goes_on, carried = self.bind("go", self._condition(condition)), []
        for parameter, first, following in zip(block.parameters, initial, block.results[1:]):
            if (known := self.numbers(first)) and len(known) == 1 and self._counts(block, parameter, following):
                carried.append(self.bind("n", known[0]))
                self.terms[parameter] = carried[-1:]
            else:
                carried.append(self._target(parameter))
                self.assign(carried[-1], self.tensor(first))
        outer, self.body = self.body, []
        outer.append(ast.While(goes_on, self.body, []))
        results, is_number = self.block(block)[1:], [self.numbers(each) is not None for each in block.parameters]
        for at in itertools.compress(range(len(carried)), is_number):
            results[at] = self.integers(block.results[1 + at], 1)[0]
        self.assign((goes_on, *carried), (self._condition(block.results[0]), *results))
        self.body = outer
        for output, parameter in zip(operation.outputs.values(), block.parameters):
            if self.numbers(parameter) and output not in self._changing:
                self.terms[output] = self.terms[parameter]  # type: ignore[index]
            else:
                self.assign(self._target(output), self.tensor(parameter))

    def _counts(self, block: Block, parameter: Variable, following: Variable) -> bool:
        """Whether a loop's variable is a counter, which can then be a Python number."""
        steps = (each for each in block.operations if each.name in ("add", "increment", "scale"))
        is_stepped = any((step.inputs["x"], step.outputs["out"]) == (parameter, following) for step in steps)
        return is_stepped and parameter.dtype in ("int32", "int64") and parameter not in self._changing
