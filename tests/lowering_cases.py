"""Records a Python expression as a graph, lowers it, and holds the primitives to what eager Paddle gives.

A name such as `x` or `image` stands for the input of that name in `INPUTS`. Its sizes are constants, or letters that
have one value when the expression is recorded and others when the graph is run.
"""

import ast
import operator
import zlib
from dataclasses import dataclass, replace

import numpy as np
import paddle
import paddle.nn.functional as F
from primitive_reference import evaluate

from astjit.bridge.callees import name_of
from astjit.bridge.paddle_api import operation_of
from astjit.ir.graph import Block, Graph, Node, Return, ScalarType, TensorType, Value, Varying, values_in
from astjit.ir.primitives import ARITHMETIC, PRIMITIVES
from astjit.ops import CALLS
from astjit.ops.effects import is_numpy
from astjit.passes.lower import lower
from astjit.passes.purify import in_pure_form
from astjit.runtime.operands import checked

RECORDED_SIZES = {"n": 4, "m": 6, "h": 8, "w": 10}
OTHER_SIZES = {"n": 5, "m": 12, "h": 12, "w": 14}
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -2.5, 6.0, -3.0, 3.0, 100.0, -100.0, 0.5, 1e-30, -1.0, 1.5]


def normal(*shape):
    return shape, lambda rng, sizes: rng.standard_normal(sizes)


def uniform(low, high, *shape):
    return shape, lambda rng, sizes: rng.uniform(low, high, sizes)


def whole(low, high, *shape, dtype="int64"):
    return shape, lambda rng, sizes: rng.integers(low, high, sizes).astype(dtype)


def listed(values):
    return np.shape(values), lambda rng, sizes: np.array(values)


INPUTS = {
    "x": normal("n", "m"),
    "y": normal("n", "m"),
    "row": normal("m"),
    "column": normal("n", 1),
    "cube": normal(2, "n", "m"),
    "other": normal(2, "m", 3),
    "matrix": normal("m", 3),
    "point": normal(),
    "p": uniform(0.1, 0.9, "n", "m"),
    "q": uniform(0.1, 0.9, "n", "m"),
    "special": listed(SPECIAL),
    "logits": listed([[0.0, -100.0, 1.0], [-1e9, 2.0, 2.0], [500.0, 499.0, 0.0]]),
    "masked": listed([[0.0, -np.inf, 1.0], [-np.inf] * 3, [np.inf, 1.0, 0.0], [np.nan, 1.0, 0.0]]),
    "i": whole(-9, 9, "n", "m"),
    "j": whole(1, 5, "n", "m"),
    "narrow": whole(-(2**31), 2**31, "n", "m", dtype="int32"),
    "large": listed([2**53 + 1, -(2**60) - 1, 2**24 + 1, 2**63 - 1]),
    "count": whole(1, 4),
    "mask": whole(0, 2, "n", "m", dtype="bool"),
    "flags": whole(0, 2, "m", dtype="bool"),
    "index": whole(0, 3, "n"),
    "signed": whole(-3, 3, "n"),
    "grid": whole(0, 3, "n", "m"),
    "image": normal(2, 4, "h", "w"),
    "places": normal(2, "n", 3, 2),
    "signal": normal(2, 4, "w"),
    "filters": normal(6, 4, 3, 3),
    "square": normal(4, 1, 3, 3),
    "taps": normal(4, 4, 3),
    "scale": uniform(0.5, 1.5, 4),
    "shift": normal(4),
    "mean": normal(4),
    "spread": uniform(0.5, 1.5, 4),
    "heads": normal(2, "n", 4, 8),
    "keys": normal(2, "m", 2, 8),
}
NUMBERS = {"k": (2, 3), "rate": (0.3, 1.7), "single": (np.float32(2.5), np.float32(0.7))}

_OPERATORS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.MatMult: "matmul", ast.BitAnd: "and_", ast.BitOr: "or_", ast.BitXor: "xor", ast.USub: "neg",
    ast.UAdd: "pos", ast.Invert: "invert", ast.LShift: "lshift", ast.RShift: "rshift", ast.Eq: "eq", ast.NotEq: "ne",
    ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
}  # fmt: skip
NAMESPACE = {
    "paddle": paddle,
    "F": F,
    "np": np,
    "operator": operator,
    "abs": operator.abs,
    "inf": np.inf,
    "bool": bool,
    "float": float,
    "range": range,
}


@dataclass
class Tracked:
    real: object
    value: Value


def _each(function, tree):
    if isinstance(tree, Tracked):
        return function(tree)
    if isinstance(tree, slice):
        return slice(*_each(function, (tree.start, tree.stop, tree.step)))
    if isinstance(tree, dict):
        return {key: _each(function, item) for key, item in tree.items()}
    return type(tree)(_each(function, item) for item in tree) if type(tree) in (tuple, list) else tree


def track(real, varies):
    """`varies` says of each axis, or of all, whether its size is left to run time."""
    if isinstance(real, tuple | list):
        return [track(item, varies) for item in real]
    if not isinstance(real, paddle.Tensor | np.ndarray):
        return Tracked(real, Value(ScalarType(type(real)), real))
    flags = [varies] * real.ndim if isinstance(varies, bool) else varies
    shape = tuple(Varying(size) if flag else size for size, flag in zip(real.shape, flags))
    if isinstance(real, np.ndarray):
        return Tracked(real, Value(TensorType(real.dtype.name, shape, device="numpy")))
    return Tracked(real, Value(TensorType(str(real.dtype).removeprefix("paddle."), shape, not real.stop_gradient)))


class Recording:
    def __init__(self, expression, inputs, is_checked=False):
        self.inputs, self.is_checked = inputs, is_checked
        self.nodes = []
        results = []
        _each(results.append, self.visit(ast.parse(expression, mode="eval").body))
        self.reals = [tracked.real for tracked in results]
        body = Block(self.nodes, Return(0, tuple(tracked.value for tracked in results)))
        self.graph = Graph([tracked.value for tracked in inputs.values() if isinstance(tracked, Tracked)], body)

    def visit(self, tree):
        match tree:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.inputs[name] if name in self.inputs else NAMESPACE[name]
            case ast.Tuple(items) | ast.List(items):
                return (tuple if isinstance(tree, ast.Tuple) else list)(map(self.visit, items))
            case ast.Slice(lower, upper, step):
                return slice(*(part and self.visit(part) for part in (lower, upper, step)))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return self.operate(_OPERATORS[type(op)], self.visit(left), self.visit(right))
            case ast.UnaryOp(op, operand):
                return self.operate(_OPERATORS[type(op)], self.visit(operand))
            case ast.Subscript(ast.Attribute(owner, "shape"), ast.Constant(axis)):
                return self.call("size", lambda x, axis: x.shape[axis], (self.visit(owner), axis), {})
            case ast.Subscript(owner, subscript):
                return self.operate("getitem", self.visit(owner), self.visit(subscript))
            case ast.Attribute(owner, name):
                owner = self.visit(owner)
                if not isinstance(owner, Tracked):
                    return getattr(owner, name)
                return self.call(f"{type(owner.real).__name__}.{name}", operator.attrgetter(name), (owner,), {})
            case ast.Call(function, args, keywords):
                args = tuple(map(self.visit, args))
                owner = self.visit(function.value) if isinstance(function, ast.Attribute) else None
                if isinstance(owner, Tracked):
                    function, args = getattr(type(owner.real), function.attr), (owner, *args)
                else:
                    function = self.visit(function) if owner is None else getattr(owner, function.attr)
                kwargs = {keyword.arg: self.visit(keyword.value) for keyword in keywords}
                if getattr(function, "__module__", "") == "_operator":
                    return self.operate(function.__name__, *args)
                op = operation_of(function)
                return self.call(op.name, function, args, kwargs) if op else function(*args, **kwargs)
        raise NotImplementedError(ast.dump(tree))

    def operate(self, name, *operands):
        values = values_in(_each(lambda tracked: tracked.value, operands))
        if not values or (name == "mul" and isinstance(operands[0], tuple | list)):
            return getattr(operator, name)(*operands)
        namespace = "scalar" if all(isinstance(value.type, ScalarType) for value in values) else "operator"
        is_call = namespace == "scalar" and (any(map(is_numpy, values)) or name not in ARITHMETIC)
        return self.call(f"{namespace}.{'call' if is_call else name}", getattr(operator, name), operands, {})

    def call(self, op, target, args, kwargs):
        node = Node(
            op, *_each(lambda tracked: tracked.value, (args, kwargs)), callee=name_of(target, op), grad_enabled=True
        )
        varies = any(not (isinstance(x.type, TensorType) and x.type.is_static) for x in node.operands)
        written = CALLS[op].writes(args, kwargs) if op in CALLS and CALLS[op].writes else []
        real_args, real_kwargs = _each(lambda tracked: tracked.real, (args, kwargs))
        real = (checked(target) if self.is_checked else target)(*real_args, **real_kwargs)
        is_void = written and (real is None or real is written[0].real)
        result = None if is_void else track(real, varies)
        node.result = _each(lambda tracked: tracked.value, result)
        if written:
            node = in_pure_form(replace(node, writes=tuple(tracked.value for tracked in written)))
            result = list(map(Tracked, [*([] if is_void else [real]), *(x.real for x in written)], node.result))
        self.nodes.append(node)
        return result


def names_in(expression):
    found = {tree.id for tree in ast.walk(ast.parse(expression)) if isinstance(tree, ast.Name)}
    return sorted(found & {*INPUTS, *NUMBERS})


def draw(expression, sizes, dtype, run):
    arguments = {}
    for name in names_in(expression):
        if name in NUMBERS:
            arguments[name] = NUMBERS[name][sizes is not RECORDED_SIZES]
            continue
        shape, make = INPUTS[name]
        rng = np.random.default_rng([zlib.crc32(name.encode()), run])
        array = np.asarray(make(rng, [sizes.get(size, size) for size in shape]))
        arguments[name] = array.astype(dtype) if array.dtype.kind == "f" else array
    return arguments


def as_tensors(arguments, trained=()):
    return {
        name: paddle.to_tensor(given, stop_gradient=name not in trained) if name in INPUTS else given
        for name, given in arguments.items()
    }


def record(expression, dtype="float32", varying=False, trained=()):
    inputs = as_tensors(draw(expression, RECORDED_SIZES, dtype, 0), trained)
    for name, real in inputs.items():
        if name in INPUTS:
            inputs[name] = track(real, [varying and isinstance(size, str) for size in INPUTS[name][0]])
        elif varying:
            inputs[name] = track(real, False)
    return Recording(expression, inputs).graph


def lowered(graph, **options):
    result, refusals = lower(graph, **options)
    for refusal in refusals.values():
        if refusal.fault:
            raise refusal.fault
    return result


def calls_left(graph):
    return [node.op for node in graph.nodes() if node.op not in PRIMITIVES]


def eager(expression, tensors):
    """The results in order, as the recording sees them: an in-place call gives what it wrote."""
    recording = Recording(
        expression, {name: track(real, False) if name in INPUTS else real for name, real in tensors.items()}
    )
    return recording.reals


def assert_same(got, wanted, tolerance):
    got, wanted = np.asarray(got), wanted.numpy() if isinstance(wanted, paddle.Tensor) else np.asarray(wanted)
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    if got.dtype.kind == "f":
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)
    else:
        np.testing.assert_array_equal(got, wanted)


def compare(expression, dtype="float32", varying=False, may_exit=False):
    """Gives the last run's results, ours and eager's."""
    graph = lowered(record(expression, dtype, varying))
    assert calls_left(graph) == []
    for run, sizes in enumerate([RECORDED_SIZES, OTHER_SIZES] if varying else [RECORDED_SIZES], 1):
        arguments = draw(expression, sizes, dtype, run)
        outcome = evaluate(graph, *(given for name, given in arguments.items() if varying or name in INPUTS))
        if outcome is None and may_exit and sizes is OTHER_SIZES:
            return None
        assert outcome is not None, "the run exits"
        wanted = eager(expression, as_tensors(arguments))
        for got, expected in zip(outcome[1:], wanted, strict=True):
            assert_same(got, expected, 2e-5 if np.asarray(got).dtype == "float32" else 1e-10)
    return outcome[1:], wanted
