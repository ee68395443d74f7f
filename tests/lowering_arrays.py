"""NumPy calls that must be lowered, their arguments, and how to lower one."""

import warnings

import lowering_cases as cases
import numpy as np
from lowering_expressions import calls

from astjit.ir.graph import Block, Graph, Node, Return, TensorType, Value
from astjit.ops import effects
from astjit.passes.numpy_calls import stand_in_tensors

# `a` and `b` are matrices and `v` a row, each of any dtype; `i` and `j` are integers, `at` indices, `k` a number.
EXPRESSIONS = """
a + b, a - v, a * b, a / b, a // b, a % b, a ** 2, a ** 0.5, a ** 1.5, 2.0 ** a, -a, +a, abs(a), a @ b.T, a @ v
a + 1, 2.5 * a, a / 3, 1 - a, a * np.float32(0.1), a + np.int64(3), a * k, k / a, a > k, a + 2**31, a * 1e30
a < b, a <= 0.5, a > v, a >= 1, a == b, a != 0, i & j, i | 1, i ^ j, ~i, (a > 0) & (b > 0), ~(a > 0)
np.add(a, b), np.subtract(a, 1), np.multiply(2, a), np.divide(a, b), np.floor_divide(a, b), np.mod(a, b), np.power(a, 2)
np.maximum(a, b), np.minimum(a, 0.5), np.fmax(a, b), np.fmin(a, v)
np.negative(a), np.positive(a), np.abs(a), np.fabs(a)
np.equal(a, b), np.not_equal(a, b), np.less(a, b), np.less_equal(a, b), np.greater(a, b), np.greater_equal(a, b)
np.logical_and(a, b), np.logical_or(a, b), np.logical_xor(a, b), np.logical_not(a), np.invert(i)
np.bitwise_and(i, j), np.bitwise_or(i, j), np.bitwise_xor(i, j), np.isnan(a), np.isinf(a), np.isfinite(a), np.sign(a)
np.sqrt(a), np.square(a), np.reciprocal(a), np.exp(a), np.expm1(a), np.log(a), np.log1p(a), np.sin(a), np.cos(a)
np.tanh(a), np.floor(a), np.ceil(a), np.trunc(a), np.rint(a), np.round(a), np.around(a)
np.tan(a), np.exp2(a), np.log2(a.astype("float32")), np.log10(a.astype("float32")), np.diff(a), np.diff(a, axis=0)
np.arctan(a), np.arctan2(a, v), np.arcsin(a / 4), np.arccos(a / 4), np.sinh(a), np.cosh(a), np.arcsinh(a)
np.arccosh(a), np.arctanh(a / 4)
np.deg2rad(a), np.radians(a), np.rad2deg(a), np.degrees(a), np.where(a > 1, a, b), np.where(a, 1, 0.5)
np.clip(a, 0, None), a.clip(b, 2.5), np.clip(a, a_min=1, a_max=k)
a.astype(np.float32), a.astype("int32"), a.astype(bool)
a.sum(), np.sum(a, 1), a.sum(axis=(0, 1), keepdims=True), a.prod(0)
a.mean(), np.mean(a, axis=-1), a.cumsum(), a.cumsum(1)
a.max(), np.min(a, 0), np.amax(a, axis=1, keepdims=True), np.amin(a), a.any(), a.all(1), a.argmax(), a.argmin(1)
a.var(), a.std(0), np.var(a, 1, ddof=1), np.count_nonzero(a, 1), np.linalg.norm(a), np.linalg.norm(a, 1, axis=0)
np.matmul(a.T, b), a.dot(v), np.outer(v, v), a - a.mean(), a / (a.max() + 1), (a * b + v).sum(0) / 2
np.maximum(a * b, 0), 1 / (a * b), np.exp(-(a * b)), (a * b)[0], a * b > 0, np.sqrt(a.var() + 0.1)
a.reshape(-1), np.reshape(a, (1, -1, 1)), a.ravel(), a.flatten()
a.T, a.mT, a.transpose(1, 0), np.transpose(a), a.copy()
a.swapaxes(0, 1), np.moveaxis(a, 0, -1)
a[None].squeeze(0), np.expand_dims(a, (0, -1)), np.broadcast_to(v, (2, v.shape[0]))
np.concatenate([a, b], 1), np.stack((a, b), axis=-1), np.hstack([a, b]), np.vstack([a, v]), np.column_stack([v, v])
np.split(a, [1], axis=1), np.tile(a, (2, 1)), a.repeat(2, 0), np.flip(a), np.flip(a, 1), np.roll(a, 1, 1), np.tril(a)
np.triu(a, 1), np.meshgrid(v, v[1:])
np.pad(a, 1), np.pad(a, ((1, 0), (0, 2)), "edge"), np.pad(a, (1, 0), constant_values=3)
a[0], a[-1, 1], a[:, None, 1:], a[::-1, ::2], a[at], a[:, at], a[at, at], a.take(at), np.take_along_axis(a, at[None], 1)
np.zeros_like(a), np.ones_like(a, dtype=float), np.full_like(a, 2), np.array(a), np.asarray(a, "float64")
np.ascontiguousarray(a.T), a + np.zeros(v.shape[0])
a * np.ones((1, 1), "int32"), a + np.full((1,), k), a[0, 0] * np.eye(2)
a + np.arange(v.shape[0]), a[0, 0] * np.arange(0.5, 2, 0.3), a[0, 0] + np.linspace(0, 1, 4), v[:2] * np.array([1, 2.5])
"""
CALLS = list(dict(calls(EXPRESSIONS)))
DTYPES = ["float32", "float64", "int32", "int64", "bool"]
EDGES = {
    "f": [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, 1e-30, 1e30, -3e38, 1e200, 100.0, -750.0, np.inf, -np.inf, np.nan],
    "i": [0, 1, -1, 2**31 - 1, -(2**31)],
    "b": [0, 1],
}


def arguments(seed, dtypes, rows, columns, edges):
    """Ordinary positive values, of which `edges` in each array are replaced by those at which things go wrong."""
    rng = np.random.default_rng(seed)

    def array(dtype, *shape):
        values = rng.uniform(1, 4, shape).astype(dtype)
        with np.errstate(all="ignore"):
            values.flat[rng.integers(values.size, size=edges)] = rng.choice(EDGES[values.dtype.kind], edges)
        return values

    return {
        "a": array(dtypes[0], rows, columns),
        "b": array(dtypes[1], rows, columns),
        "v": array(dtypes[1], columns),
        "i": array("int32", rows, columns),
        "j": array("int64", rows, columns),
        "at": rng.integers(-2 - edges, 2 + edges, 3),
        "k": float(rng.choice(EDGES["f"])) if edges else rng.uniform(1, 4),
    }


def primitives_of(expression, inputs):
    """The lowered graph without its borders, so that it takes and gives arrays; and the lowerings that it used."""
    graph = cases.Recording(expression, {name: cases.track(real, True) for name, real in inputs.items()}).graph
    graph.body.end.values = tuple(copied(value, graph.body) for value in graph.body.end.values)
    stand_in_tensors(graph, lambda node: True)
    inner = {node.args[0]: node.result for node in graph.nodes() if node.op == effects.FROM_NUMPY}
    inner |= {node.result: node.args[0] for node in graph.nodes() if node.op == effects.TO_NUMPY}
    nodes = [node for node in graph.nodes() if node.op not in (effects.FROM_NUMPY, effects.TO_NUMPY)]
    for node in nodes:
        if node.op == "size":
            node.args = (inner.get(node.args[0], node.args[0]), node.args[1])
    if any(effects.is_numpy(value) for node in nodes if node.op != "size" for value in node.results):
        return graph, set()
    body = Block(nodes, Return(0, tuple(inner.get(value, value) for value in graph.body.end.values)))
    return cases.lowered(Graph([inner.get(value, value) for value in graph.inputs], body)), {node.op for node in nodes}


def copied(value, block):
    """A view that escapes is left to NumPy, so it is a copy of each array that is returned."""
    if not isinstance(value.type, TensorType):
        return value
    block.nodes.append(Node("numpy.copy", (value,), result=Value(value.type)))
    return block.nodes[-1].result


def in_numpy(expression, inputs):
    """None if it warns or raises."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        try:
            result = eval(expression, dict(cases.NAMESPACE), inputs)
        except (ArithmeticError, LookupError, TypeError, ValueError, Warning):
            return None
    return result if isinstance(result, tuple | list) else [result]
