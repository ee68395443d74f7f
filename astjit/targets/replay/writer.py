"""Write a graph as one flat Python function, which makes each node's call."""

import itertools
import linecache
import math
import operator
import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import paddle

from astjit.bridge import paddle_internals
from astjit.bridge.callees import function_of
from astjit.ir.graph import Blank, Block, Graph, Join, Jump, Loop, Node, Return, ScalarType, Switch, Target, Value
from astjit.ir.liveness import Liveness
from astjit.ir.rewrite import end_operands, is_tensor
from astjit.ir.text import Names, format_arguments, format_items, format_tree
from astjit.ops import OPS, effects
from astjit.ops.registry import Kind
from astjit.passes.aliases import Aliases
from astjit.signals import raise_if_interruption
from astjit.targets.replay.undo import Exit, Journal
from astjit.watch import is_outdated

Checked = Callable[[Node], Callable[..., Any]]
Given = Mapping[Node, Callable[..., Any]]

NODES = "<nodes>"  # under this name a function's globals hold the node of each line, for a profile

_HELPERS = {
    "Exit": Exit,
    "Journal": Journal,
    "errstate": np.errstate,
    "is_outdated": is_outdated,
    "raise_if_interruption": raise_if_interruption,
    "set_grad_enabled": paddle_internals.set_has_grad,
}
_RESERVED = (*_HELPERS, "BaseException", "Exception", "error", "journal", "section", "slice", "type")
_INFIX = {
    id(getattr(operator, name)): symbol
    for name, symbol in zip(
        ["add", "sub", "mul", "truediv", "floordiv", "mod", "matmul", "eq", "ne", "lt", "le", "gt", "ge"],
        ["+", "-", "*", "/", "//", "%", "@", "==", "!=", "<", "<=", ">", ">="],
    )
}
_KIND_DEPENDS_ON_VALUES = frozenset({"scalar.pow", "scalar.min", "scalar.max", "scalar.call"})
_INDENT = "    "
_serial_numbers = itertools.count()


def compile_python(
    graph: Graph, grad_enabled: bool, checked: Checked | None = None, given: Given | None = None
) -> tuple[Callable[..., Any], str]:
    """The graph as a function, and its source, which tracebacks can find. `given` says what to call for some nodes."""
    writer = _Writer(graph, grad_enabled, checked or function_of, given or {})
    source = writer.write()
    filename = f"<astjit {writer.name} {next(_serial_numbers)}>"
    exec(compile(source, filename, "exec"), writer.namespace)
    function = writer.namespace.pop(writer.name)
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    weakref.finalize(function, linecache.cache.pop, filename, None)
    return function, source


class _Writer:
    """Writes the source. Python limits nesting, so what jumps go to lies side by side, in *sections*."""

    def __init__(self, graph: Graph, grad_enabled: bool, checked: Checked, given: Given) -> None:
        self.graph = graph
        self.grad_enabled = grad_enabled
        self.names = Names(_RESERVED)
        self.name = self.names.fresh(graph.name)
        self.parameters = format_items(graph.inputs, self.names)
        self.namespace: dict[str, Any] = dict(_HELPERS)
        self.bound: dict[int, str] = {}
        self.lines: list[str] = []
        self.nodes_at: dict[int, Node] = {}  # by position in `lines`
        self.liveness = Liveness(graph)
        self.aliases = Aliases(graph)
        self.inputs = set(graph.inputs)
        self.functions = {node: checked(node) for node in graph.nodes() if effects.is_recorded(node)}
        self.checked = {node for node, function in self.functions.items() if function is not function_of(node)}
        self.functions.update(given)
        self.outside_writes = {node: list(filter(self.aliases.is_outside, node.writes)) for node in graph.nodes()}
        self.switches_mode = False

        blocks = list(graph.blocks())
        self.sections = [target.entry for target in graph.targets()]
        if self.sections and not isinstance(graph.body.end, Loop):
            self.sections.insert(0, graph.body)
        self.weights: dict[Block, int] = {}
        for block in reversed(blocks):
            self.weights[block] = 1 + sum(self.weights[child] for child in block.children)
        self.writes_outside = any(self.outside_writes.values())
        self.undoable = self.nodes_before_an_exit(blocks) if self.writes_outside else set()

    def nodes_before_an_exit(self, blocks: list[Block]) -> set[Node]:
        found: set[Node] = set()
        may_exit: dict[Block, bool] = {}
        for block in reversed(blocks):
            later = _jumps_back(block) or any(may_exit[onward] for onward in block.successors)
            later |= isinstance(block.end, Switch) and not effects.is_exhaustive(block.end)
            for node in reversed(block.nodes):
                if later or any(map(effects.is_numpy, node.writes)):  # NumPy reports an overflow after writing
                    found.add(node)
                later = later or node in self.checked or effects.may_fail(node)
            may_exit[block] = later
        return found

    def write(self) -> str:
        indent = 2 * _INDENT
        if any(effects.is_numpy(value) for node in self.graph.nodes() for value in (*node.operands, *node.results)):
            self.emit(indent, 'with errstate(all="raise", under="ignore"):')
            indent += _INDENT
        self.body(indent)

        draws = any(map(effects.is_random, self.graph.nodes()))
        prologue, handler = [], ["except Exception as error:", f"{_INDENT}return raise_if_interruption(error)"]
        if draws or self.writes_outside:
            prologue = ["journal = Journal()", *["journal.save_random_state()"] * draws]
            handler = ["except BaseException as error:", f"{_INDENT}return journal.undo(error)"]
        logs = any(node.op == effects.NATIVE and written for node, written in self.outside_writes.items())
        last = ["journal.close()"] * logs + [f"set_grad_enabled({self.grad_enabled})"] * self.switches_mode
        handler += ["finally:"] * bool(last) + [_INDENT + line for line in last]
        head = [f"def {self.name}({self.parameters}):", *(_INDENT + line for line in (*prologue, "try:"))]
        self.namespace[NODES] = {len(head) + 1 + at: node for at, node in self.nodes_at.items()}
        return "\n".join([*head, *self.lines, *(_INDENT + line for line in handler)]) + "\n"

    def body(self, indent: str) -> None:
        if self.graph.body in self.sections:
            self.emit(indent, "section = 0")
        else:
            self.path(self.graph.body, indent, set(), self.grad_enabled)
        if self.sections:
            self.emit(indent, "while True:")
        for number, block in enumerate(self.sections):
            depth = 1
            if len(self.sections) > 1:
                self.emit(indent + _INDENT, f"if section == {number}:")
                depth = 2
            self.path(block, indent + depth * _INDENT, set(), self.grad_enabled)

    def path(self, block: Block, indent: str, held: set[Value], mode: bool) -> None:
        """Write a block and the arms below it. `held` is what has a variable on entry, and `mode` the grad mode."""
        while True:
            self.release(indent, held - self.liveness.entry[block])
            mode = self.nodes(block, indent, mode)
            end = block.end
            held = self.liveness.at_end(block)
            if isinstance(end, Join):
                block = end.body
                continue
            if not isinstance(end, Switch) or not end.arms:
                break
            # The largest arm is not indented.
            *others, (last_key, block) = sorted(end.arms.items(), key=lambda arm: self.weights[arm[1]])
            for key, arm in others:
                self.emit(indent, f"if {self.test(end.subject, key, True)}:")
                self.path(arm, indent + _INDENT, held, mode)
            if not effects.is_exhaustive(end):
                self.exit_if(indent, self.test(end.subject, last_key, False))

        if isinstance(end, Return):
            self.emit(indent, f"return {format_tree((end.index, *end.values), self.spell)}")
        elif block.target:
            self.set_mode(indent, mode, self.grad_enabled)
            self.jump(block, block.target, indent)
        else:
            self.emit(indent, "raise Exit")

    def jump(self, block: Block, target: Target, indent: str) -> None:
        if moves := [(param, value) for param, value in block.bindings if param is not value]:
            targets, sources = zip(*moves)
            self.emit(indent, f"{format_items(targets, self.names)} = {format_items(sources, self.names)}")
        self.release(indent, set(end_operands(block.end)).difference(self.liveness.after[block], target.params))
        if len(self.sections) > 1:
            self.emit(indent, f"section = {self.sections.index(target.entry)}")
        if _jumps_back(block):
            self.exit_if(indent, "is_outdated()")
        if block is not self.graph.body:
            self.emit(indent, "continue")

    def nodes(self, block: Block, indent: str, mode: bool) -> bool:
        needed = self.liveness.at_end(block)
        last_uses = []
        for node in reversed(block.nodes):
            last_uses.append({*node.operands, *node.results} - needed)
            needed |= last_uses[-1]
        for node, dead in zip(block.nodes, reversed(last_uses)):
            if effects.is_call(node) or (node.op == effects.NATIVE and node.grad_enabled):
                mode = self.set_mode(indent, mode, node.grad_enabled)
            self.node(node, indent)
            self.release(indent, dead)
        return mode

    def node(self, node: Node, indent: str) -> None:
        if node.op == "expect":
            self.exit_if(indent, self.test(node.args[0], node.args[1], False))
            return
        written = [] if node.op == effects.NATIVE else self.outside_writes[node]  # native code keeps a log itself
        for value in written if node in self.undoable else ():
            self.emit(indent, self.backup(node, self.names(value)))
        call = self.call(node)
        if node.results or node.op == effects.NATIVE:  # unpacking the None of an exit raises
            call = f"{format_tree(node.result, lambda value: self.names(value) if value else '_')} = {call}"
        if node.location:
            call += f"  # {repr(os.path.basename(node.location.path))[1:-1]}:{node.location.line}"
        self.nodes_at[len(self.lines)] = node
        self.emit(indent, call)
        if written and node not in self.undoable:
            self.emit(indent, "journal.commit()")
        self.check_results(node, indent)

    def backup(self, node: Node, written: str) -> str:
        part = OPS[node.op].written_part
        if part and node.args and (subscript := part(*node.args, **node.kwargs)) is not None:
            return f"journal.save_part({written}, {format_tree(subscript, self.spell)})"
        return f"journal.save_{'stop_gradient' if node.op == effects.SET_STOP_GRADIENT else 'contents'}({written})"

    def call(self, node: Node) -> str:
        target = self.functions.get(node) or function_of(node)
        if id(target) in _INFIX and len(node.args) == 2:
            left, right = (format_tree(arg, self.spell) for arg in node.args)
            return f"{left} {_INFIX[id(target)]} {right}"
        arguments = format_arguments(node, self.spell)
        if node.op == effects.NATIVE and node.writes:
            outside = format_items(self.outside_writes[node], self.names)
            arguments += f", journal.log({outside})" if outside else ", []"
        return f"{self.bind(target, OPS[node.op].attribute)}({arguments})"

    def check_results(self, node: Node, indent: str) -> None:
        """Exit unless the results have the ranks and kinds that later nodes were recorded for."""
        if node.op in _KIND_DEPENDS_ON_VALUES and isinstance(node.result, Value):
            kind = node.result.type.kind  # type: ignore[union-attr]
            self.exit_if(indent, f"type({self.names(node.result)}) is not {self.bind(kind, kind.__name__)}")
        elif effects.is_call(node) and effects.has_run_time_sizes(node) and not _keeps_rank(node):
            for value in filter(is_tensor, node.results):
                self.exit_if(indent, f"{self.names(value)}.ndim != {len(value.tensor.shape)}")

    def test(self, subject: Value, key: Any, equal: bool) -> str:
        name = self.names(subject)
        if subject.type == ScalarType(bool) and isinstance(key, bool):
            return name if key == equal else f"not {name}"
        if isinstance(key, float | np.floating):  # the sign of a zero matters, and NaN is not equal to itself
            return f"{'not ' * (not equal)}{self.bind(_is_same_float, 'is_same_float')}({name}, {self.spell(key)})"
        return f"{name} {'==' if equal else '!='} {self.spell(key)}"

    def set_mode(self, indent: str, current: bool, wanted: bool) -> bool:
        if current != wanted:
            self.switches_mode = True
            self.emit(indent, f"set_grad_enabled({wanted})")
        return wanted

    def release(self, indent: str, values: set[Value]) -> None:
        if names := sorted(self.names(value) for value in values if is_tensor(value) and value not in self.inputs):
            self.emit(indent, f"del {', '.join(names)}")

    def exit_if(self, indent: str, condition: str) -> None:
        self.emit(indent, f"if {condition}:")
        self.emit(indent + _INDENT, "raise Exit")

    def emit(self, indent: str, line: str) -> None:
        self.lines.append(indent + line)

    def spell(self, item: Any) -> str:
        if isinstance(item, Value):
            return self.names(item)
        if item is None or type(item) in (bool, int, str) or (type(item) is float and math.isfinite(item)):
            return repr(item)
        if item is Blank.TENSOR:
            return self.bind(paddle.Tensor(), "blank")
        return "..." if item is Ellipsis else self.bind(item, type(item).__name__.lower())

    def bind(self, item: Any, wish: str) -> str:
        if id(item) not in self.bound:
            self.bound[id(item)] = self.names.fresh(wish)
            self.namespace[self.bound[id(item)]] = item
        return self.bound[id(item)]


def _jumps_back(block: Block) -> bool:
    return isinstance(block.end, Jump) and isinstance(block.target, Loop)


def _keeps_rank(node: Node) -> bool:
    """Whether the ranks of its operands settle that of its result, as for an operator or a subscript."""
    return OPS[node.op].kind is Kind.OPERATOR


def _is_same_float(first: float, second: float) -> bool:
    if math.isnan(second):
        return math.isnan(first)
    return bool(first == second) and math.copysign(1, first) == math.copysign(1, second)
