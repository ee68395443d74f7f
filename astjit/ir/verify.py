"""The verifier: every value is defined once and in scope, and primitives are well typed."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

from astjit.ir import primitives
from astjit.ir.dtypes import ROW_MAJOR, DType
from astjit.ir.graph import Block, Graph, Join, Jump, Loop, Node, ScalarType, Size, Switch, Target, TensorType, Value
from astjit.ir.rewrite import count_elements, end_operands, is_scalar_node, size_values

Pass = TypeVar("Pass", bound=Callable[..., Any])

checks_passes = False  # the tests turn it on


class InvalidGraph(Exception):
    """A graph breaks a rule of the IR, which is a fault of the pass that made it."""


def verified(run_pass: Pass) -> Pass:
    """Mark a pass. While `checks_passes` is on, the graphs that it gives, or else those it edited, are verified."""

    @functools.wraps(run_pass)
    def checked_pass(*args: Any, **kwargs: Any) -> Any:
        result = run_pass(*args, **kwargs)
        for graph in _graphs_in(result) or _graphs_in(args) if checks_passes else ():
            try:
                verify(graph)
            except InvalidGraph as error:
                raise InvalidGraph(f"after {run_pass.__name__}: {error}") from None
        return result

    return cast(Pass, checked_pass)


def _graphs_in(thing: Any) -> list[Graph]:
    if isinstance(thing, tuple | list):
        return [graph for item in thing for graph in _graphs_in(item)]
    return [graph for graph in (thing, getattr(thing, "graph", None)) if isinstance(graph, Graph)]


def verify(graph: Graph) -> None:
    """Check a graph's scopes and types, and raise `InvalidGraph` at the first fault."""
    scope: set[Value | Target] = set()
    pending: list[tuple[Block, Sequence[Value | Target]] | list[Value | Target]] = [(graph.body, graph.inputs)]
    while pending:
        step = pending.pop()
        if isinstance(step, list):
            scope.difference_update(step)
            continue
        block, bound = step
        _check_block(block, bound, scope)
        pending.append([*bound, *(value for node in block.nodes for value in node.results)])
        if isinstance(end := block.end, Join):
            pending += [(end.body, [end]), (end.after, end.params)]
        else:
            pending += [(child, [end, *end.params] if isinstance(end, Loop) else []) for child in block.children]


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise InvalidGraph(fault)


def _check_block(block: Block, bound: Iterable[Value | Target], scope: set[Value | Target]) -> None:
    def define(values: Iterable[Value | Target]) -> None:
        for value in values:
            _require(value not in scope, "a value is defined twice")
            scope.add(value)

    define(bound)
    for node in block.nodes:
        _require(scope.issuperset([*node.operands, *node.writes]), f"{node.op} reads a value that is not in scope")
        if node.op in primitives.PRIMITIVES and not is_scalar_node(node):
            _require(scope.issuperset(size_values(node.result)), f"{node.op} has a size that is not in scope")
            _require(_is_well_typed(node), f"{node.op} is ill typed: {[v.type for v in (*node.operands, node.result)]}")
        define(node.results)

    end = block.end
    _require(end is not None, "a block has no terminator")
    _require(scope.issuperset(end_operands(end)), "a terminator reads a value that is not in scope")
    if isinstance(end, Switch):
        _require(isinstance(end.subject.type, ScalarType), "a switch is on a tensor")
    elif isinstance(end, Loop):
        _check_bindings(end.params, end.initial)
    elif isinstance(end, Jump):
        _require(end.target in scope, "a jump goes to a loop or a join that does not enclose it")
        _check_bindings(end.target.params, end.values)


def _check_bindings(params: Sequence[Value], values: Sequence[Value]) -> None:
    _require(len(params) == len(values), "a loop or a join is given the wrong number of values")
    for param, value in zip(params, values):
        if isinstance(param.type, TensorType) and isinstance(value.type, TensorType):
            fits = param.type.dtype == value.type.dtype and _agree(param.type.shape, value.type.shape)
        else:
            fits = getattr(param.type, "kind", None) is getattr(value.type, "kind", None)
        _require(fits, f"a parameter of {param.type} is given {value.type}")


def _agree(first: Sequence[Size], second: Sequence[Size], but: Iterable[int] = ()) -> bool:
    """Whether two shapes can be equal. Run-time sizes are taken on trust."""
    free = set(but)
    pairs = (pair for axis, pair in enumerate(zip(first, second)) if axis not in free)
    return len(first) == len(second) and all(a == b for a, b in pairs if isinstance(a, int) and isinstance(b, int))


def _is_well_typed(node: Node) -> bool:
    result = node.result.tensor
    types = [arg.type for arg in node.args if isinstance(arg, Value) and isinstance(arg.type, TensorType)]
    if result.dtype not in primitives.DTYPES:
        return False
    if node.op in primitives.CONTRACTIONS and len(types) == 3:  # a target has added the weight in a packed form
        types, node = types[:2], Node(node.op, node.args[:2], node.kwargs)
    if any(type.layout != ROW_MAJOR for type in (*types, result)):
        return False
    if node.op in primitives.SOURCES:
        return not types
    if node.op in primitives.LOOPS:
        verify(node.kwargs["step"])
        return len(node.args) == len(node.kwargs["step"].inputs) and _agree(types[0].shape, result.shape[1:])
    if len(types) != len(node.args):
        return False
    return _dtypes_fit(node.op, [type.dtype for type in types], result.dtype) and _shapes_fit(node, types, result)


def _dtypes_fit(op: str, dtypes: list[DType], result: DType) -> bool:
    if op in primitives.COMPARISONS:
        return result == "bool" and len(dtypes) == 2 and dtypes[0] == dtypes[1]
    if op == "select":
        return dtypes == ["bool", result, result]
    if op in ("argmax", "argmin", *primitives.ORDERINGS):
        return result == "int64"
    if op in primitives.BLENDS:
        return result.is_float and set(dtypes) == {result, "int32"}
    if op in ("gather", "scatter_add"):
        return dtypes[1].is_int and set(dtypes[::2]) == {result}
    if op == "update":
        return dtypes in ([result, result], [result, result, "int64"])
    arity = 1 if op in primitives.UNARY else 2 if op in primitives.BINARY else len(dtypes)
    return op == "cast" or dtypes == [result] * arity


def _shapes_fit(node: Node, types: list[TensorType], result: TensorType) -> bool:
    shape, attributes = types[0].shape, node.kwargs
    if node.op in primitives.ELEMENTWISE | primitives.SCANS:
        return all(_agree(type.shape, result.shape) for type in types)
    if node.op in primitives.REDUCTIONS:
        return _agree([1 if axis in attributes["axes"] else size for axis, size in enumerate(shape)], result.shape)
    match node.op:
        case "broadcast":
            return _agree(shape, result.shape, but=(axis for axis, size in enumerate(shape) if size == 1))
        case "reshape":
            is_static = types[0].is_static and result.is_static
            return not is_static or count_elements(node.args) == count_elements(node.results)
        case "transpose":
            return _agree([shape[axis] for axis in attributes["perm"]], result.shape)
        case "concat":
            return all(_agree(type.shape, result.shape, but=[attributes["axis"]]) for type in types)
        case "gather":
            return _agree(types[1].shape, result.shape)
        case "scatter_add":
            return _agree(shape, result.shape) and _agree(types[1].shape, types[2].shape)
        case "update":
            has_strides = len(attributes["strides"]) == len(types[1].shape)
            return has_strides and _agree(shape, result.shape) and _agree(types[1].shape, types[-1].shape)
        case "blend":
            return _agree(types[1].shape, types[2].shape) and _agree((*types[1].shape[1:3], shape[2]), result.shape)
        case "blend_weight_grad":
            return _agree(types[1].shape, result.shape)
        case "suppress":
            return _agree((*shape[:1], *types[1].shape[2:], 4), shape) and len(result.shape) == 2
        case "matmul":
            other = types[1].shape
            return _agree(shape[-1:], other[-2:-1]) and _agree((*shape[:-1], other[-1]), result.shape)
    return len(shape) == len(result.shape)
