"""What a graph of primitives means, in plain NumPy: the oracle for kernels, lowerings and gradients.

`evaluate(graph, *inputs)` takes arrays and Python numbers, and gives `(index, *values)`, or None for an exit.
"""

import math
import operator

import numpy as np
from scipy import special

from astjit.ir.graph import Jump, Loop, Return, Switch, TensorType, Value, map_values


class Exit(Exception):
    pass


def evaluate(graph, *inputs):
    values = dict(zip(graph.inputs, inputs, strict=True))
    block = graph.body
    try:
        while True:
            for node in block.nodes:
                _run(node, values)
            match block.end:
                case Return(index, results):
                    return (index, *map_values(values.__getitem__, tuple(results)))
                case Switch(subject, arms):
                    _require(values[subject] in arms)
                    block = arms[values[subject]]
                case (Loop(_, carried) as loop) | Jump(loop, carried):
                    values.update(zip(loop.params, [values[value] for value in carried]))
                    block = loop.body
    except Exit:
        return None


def _run(node, values):
    args, kwargs = map_values(values.__getitem__, (tuple(node.args), node.kwargs))
    if node.result is None or not isinstance(node.result.type, TensorType):
        try:
            values[node.result] = SCALARS[node.op](*args, **kwargs)
        except (ArithmeticError, ValueError):
            raise Exit from None
        return
    kind = node.result.type
    shape = tuple(values[size] if isinstance(size, Value) else size for size in kind.shape)
    with np.errstate(all="ignore"):
        result = SHAPED[node.op](shape, *args, **kwargs) if node.op in SHAPED else PLAIN[node.op](*args, **kwargs)
        result = np.array(result).astype(kind.dtype, order="C")
    assert result.shape == shape, f"{node.op} gives {result.shape}, but its type says {shape}"
    values[node.result] = result


def _require(condition):
    if not condition:
        raise Exit


def _divide(function):
    def divide(a, b):
        if a.dtype.kind == "i":
            _require(not np.any((b == 0) | ((a == np.iinfo(a.dtype).min) & (b == -1))))
        return function(a, b)

    return divide


def _along(x, index, axis):
    _require(np.all((index >= 0) & (index < x.shape[axis])))
    grid = list(np.indices(index.shape))
    grid[axis] = index
    return tuple(grid)


def _scatter_add(x, index, updates, axis):
    result = x.copy()
    np.add.at(result, _along(x, index, axis), updates)
    return result


def _update(x, value, distances=0, *, offset, strides):
    positions = offset + sum(index * stride for index, stride in zip(np.indices(value.shape), strides)) + distances
    result = x.copy()
    result.reshape(-1)[positions] = value
    return result


def _reduce(function):
    return lambda x, axes: function(_wide(x), axis=tuple(axes), keepdims=True)


def _best(function):
    def best(x, axes):
        _require(not np.isnan(x).any())
        return function(x, axis=axes[0], keepdims=True)

    return best


def _wide(x):
    return x.astype("float64") if x.dtype.kind == "f" else x


def _slice(shape, x, starts, steps):
    return x[np.ix_(*(start + step * np.arange(size) for start, step, size in zip(starts, steps, shape)))]


def _windows(shape, window, strides, dilations=(1, 1)):
    """For each tap of the window: its place, and the pixels of the padded image under it."""
    for i, j in np.ndindex(*window):
        rows = i * dilations[0] + strides[0] * np.arange(shape[2])
        columns = j * dilations[1] + strides[1] * np.arange(shape[3])
        yield i, j, (..., rows[:, None], columns)


def _pad(x, padding, fill=0.0):
    top, left, bottom, right = padding
    return np.pad(_wide(x), [(0, 0), (0, 0), (top, bottom), (left, right)], constant_values=fill)


def _crop(padded, shape, padding):
    return padded[:, :, padding[0] : padding[0] + shape[2], padding[1] : padding[1] + shape[3]]


def _grouped(x, axis, groups):
    return x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])


def _conv(shape, x, weight, strides, padding, dilations, groups):
    padded, weight = _grouped(_pad(x, padding), 1, groups), _grouped(weight, 0, groups)
    taps = _windows(shape, weight.shape[3:], strides, dilations)
    return sum(np.einsum("ngihw,goi->ngohw", padded[at], weight[..., i, j]) for i, j, at in taps).reshape(shape)


def _conv_input_grad(shape, dy, weight, strides, padding, dilations, groups):
    padded = _pad(np.zeros(shape), padding)
    for i, j, at in _windows(dy.shape, weight.shape[2:], strides, dilations):
        part = np.einsum("ngohw,goi->ngihw", _grouped(_wide(dy), 1, groups), _grouped(weight[..., i, j], 0, groups))
        padded[at] += part.reshape(*shape[:2], *dy.shape[2:])
    return _crop(padded, shape, padding)


def _conv_weight_grad(shape, x, dy, strides, padding, dilations, groups):
    padded, result = _grouped(_pad(x, padding), 1, groups), np.zeros(shape)
    for i, j, at in _windows(dy.shape, shape[2:], strides, dilations):
        result[..., i, j] = np.einsum("ngihw,ngohw->goi", padded[at], _grouped(dy, 1, groups)).reshape(shape[:2])
    return result


def _pool_shares(shape, x, kind, window, strides, padding):
    """Where each tap reads, what it reads, and its share in the result."""
    places = [at for _, _, at in _windows(shape, window, strides)]
    padded = _pad(x, padding, -np.inf if kind == "max" else 0.0)
    taps = np.stack([padded[at] for at in places])
    if kind == "max":
        return places, taps, np.arange(len(places)).reshape(-1, 1, 1, 1, 1) == taps.argmax(0)
    counted = _pad(np.ones_like(x), padding, float(kind == "avg_padded"))
    return places, taps, np.broadcast_to(1 / sum(counted[at] for at in places), taps.shape)


def _pool(shape, x, kind, window, strides, padding):
    _, taps, shares = _pool_shares(shape, x, kind, window, strides, padding)
    return taps.max(0) if kind == "max" else (taps * shares).sum(0)


def _pool_grad(shape, x, dy, kind, window, strides, padding):
    places, _, shares = _pool_shares(dy.shape, x, kind, window, strides, padding)
    padded = _pad(np.zeros(shape), padding)
    for at, share in zip(places, shares):
        padded[at] += share * dy
    return _crop(padded, shape, padding)


def _adaptive_windows(plane, counts):
    """The subscripts of each window, and of its result."""
    for at in np.ndindex(*counts):
        runs = (slice(i * size // count, -(-(i + 1) * size // count)) for i, size, count in zip(at, plane, counts))
        yield (..., *runs), (..., *at)


def _adaptive_pool(shape, x, kind):
    result, lowest = np.empty(shape, x.dtype), np.finfo("float32").min
    for window, at in _adaptive_windows(x.shape[2:], shape[2:]):
        result[at] = np.fmax.reduce(x[window], (2, 3), initial=lowest) if kind == "max" else x[window].mean((2, 3))
    return result


def _adaptive_pool_grad(shape, x, dy, kind):
    result, best = np.zeros(shape), _adaptive_pool(dy.shape, x, "max")
    for window, at in _adaptive_windows(shape[2:], dy.shape[2:]):
        hits = (x[window] == best[at][..., None, None]).reshape(*shape[:2], -1)
        shares = hits & (hits.cumsum(2) == 1) if kind == "max" else np.full(hits.shape, 1 / hits.shape[2])
        result[window] += (shares * dy[at][..., None]).reshape(x[window].shape)
    return result


def _blend_matrix(rows, index, weights):
    """For each table, what each row counts for in each sum."""
    return np.einsum("gbmkr,gbmk->bmr", index[..., None] == np.arange(rows), _wide(weights))


def _picked(tables, index):
    is_inside = (index >= 0) & (index < tables.shape[1])
    padded = np.pad(_wide(tables), [(0, 0), (0, 1), (0, 0)])
    return padded[np.arange(len(tables))[:, None, None], np.where(is_inside, index, -1)]


def _outer_matrix(shape, which, down, shares, across, weights):
    """What each row of each table counts for in each sum."""
    down, across = down[:, :, None, :, None], across[:, None, :, None, :]
    hits = np.where((down < 0) | (across < 0), -1, down + across)[..., None] == np.arange(shape[1])
    matrix = np.einsum("nijgkr,nig,njk,nb->nijbr", hits, _wide(shares), weights, which[:, None] == np.arange(shape[0]))
    return matrix.reshape(len(which), down.shape[1] * across.shape[2], *shape[:2])


def _order(shape, x, descending, method):
    """Equal elements stay in order, which only "stable_sort" promises."""
    if descending:
        return (x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable"))[..., ::-1][..., : shape[-1]]
    return np.argsort(x, kind="stable")[..., : shape[-1]]


def _real_power(a, b):
    result = a**b
    _require(not isinstance(result, complex))
    return result


_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_SAME_NAME = ("abs", "floor", "ceil", "trunc", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "sin", "cos")

PLAIN = {
    **{name: getattr(np, name) for name in (*_SAME_NAME, "add", "maximum", "minimum")},
    "matmul": lambda a, b, **hint: a @ b,
    **_COMPARISONS,
    "neg": np.negative,
    "not": np.invert,
    "round": np.rint,
    "erf": special.erf,
    "atan": np.arctan,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "floordiv": _divide(np.floor_divide),
    "mod": _divide(lambda a, b: np.where(np.fmod(a, b) == 0, np.fmod(a, b), np.mod(a, b))),
    "pow": lambda a, b: np.power(a.ravel(), b.ravel()).reshape(a.shape),  # 0-d exponents take short cuts
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "select": np.where,
    "cast": lambda x: x,
    "constant": lambda array: array,
    "transpose": lambda x, perm: x.transpose(perm),
    "concat": lambda *xs, axis, homes=(): np.concatenate(xs, axis),
    "gather": lambda x, index, axis: x[_along(x, index, axis)],
    "scatter_add": _scatter_add,
    "update": _update,
    "reduce_sum": _reduce(np.sum),
    "reduce_prod": _reduce(np.prod),
    "reduce_max": _reduce(np.max),
    "reduce_min": _reduce(np.min),
    "argmax": _best(np.argmax),
    "argmin": _best(np.argmin),
    "blend": lambda tables, index, weights: (_picked(tables, index) * weights[..., None]).sum((0, 3)),
    "blend_weight_grad": lambda tables, index, dy: (_picked(tables, index) * dy[:, :, None]).sum(4),
    "outer_blend": lambda tables, *taps: np.einsum("npbr,brc->npc", _outer_matrix(tables.shape, *taps), tables),
    "cumsum": lambda x, axis: np.cumsum(_wide(x), axis),
}

SHAPED = {
    "full": np.full,
    "iota": lambda shape, axis: np.indices(shape)[axis],
    "broadcast": lambda shape, x: np.broadcast_to(x, shape),
    "reshape": lambda shape, x: x.reshape(shape),
    "slice": _slice,
    "blend_table_grad": lambda shape, dy, *taps: np.einsum("bmr,bmc->brc", _blend_matrix(shape[1], *taps), dy),
    "outer_blend_grad": lambda shape, dy, *taps: np.einsum("npbr,npc->brc", _outer_matrix(shape, *taps), dy),
    "order": _order,
    "conv": _conv,
    "conv_input_grad": _conv_input_grad,
    "conv_weight_grad": _conv_weight_grad,
    "pool": _pool,
    "pool_grad": _pool_grad,
    "adaptive_pool": _adaptive_pool,
    "adaptive_pool_grad": _adaptive_pool_grad,
}

SCALARS = {
    **{
        f"scalar.{name}": getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "neg")
    },
    **{f"scalar.{name}": function for name, function in _COMPARISONS.items()},
    **{f"scalar.{f.__name__}": f for f in (abs, min, max, int, float, bool, math.floor, math.ceil, math.sqrt)},
    "scalar.pow": _real_power,
    "scalar.constant": lambda number: number,
    "size": lambda x, axis: x.shape[axis],
    "item": lambda x: x.item(),
    "expect": lambda scalar, constant: _require(scalar == constant),
}
