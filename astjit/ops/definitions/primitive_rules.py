"""The primitives' own definitions: when each may make a run exit, and its gradient.

A primitive has one rule for each operand: `rule(g, y, *operands, **attributes)`, where `y` is the primitive's result
and `g` the gradient of `y`. None stands for an operand with no slope.

Each rule is the formula of Paddle's kernel, in its order of operations, since that decides where zero meets infinity.
"""

import math
from collections.abc import Sequence
from typing import Any

from astjit.ir.graph import Node, ScalarType, Value
from astjit.ir.primitives import ARITHMETIC, COMPARISONS, PRIMITIVES, SCALAR_CALL, SCALARS
from astjit.ops.builder import check
from astjit.ops.definitions.shapes import swap_last
from astjit.ops.gradients import zeros_like
from astjit.ops.registry import define
from astjit.ops.scalars import same
from astjit.ops.tensors import Tensor, elementwise, emit, full, gated, iota, select


def _product(a: Tensor, b: Tensor, gradient: int) -> Tensor:
    hint = {"gradient": gradient} if a.ndim == 2 else {}
    return emit("matmul", [a, b], a.dtype, [*a.shape[:-1], b.shape[-1]], **hint)


def _share(g: Tensor, wins: Tensor, ties: Tensor) -> Tensor:
    return gated(g, wins) + gated(g * 0.5, ties)


def _extremum(g: Tensor, y: Tensor, x: Tensor, axes: Sequence[int]) -> Tensor:
    is_best = x.eq(y)
    ties = is_best.cast(x.dtype).sum(axes)  # none where the result is NaN
    is_alone = (x.size == y.size) * (x.size > 1)  # along axes of size 1 Paddle does not divide
    return gated(g / elementwise("maximum", ties, is_alone), is_best)


def _magnitude(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    plain = x.detach()
    unit = select(x > 0, full((), 1, x.dtype), -1) + (plain - plain)  # x / abs(x), which is NaN at an infinity
    return select(x.eq(0), 0, g * unit)


def _base(g: Tensor, y: Tensor, base: Tensor, exponent: Tensor) -> Tensor:
    return select(exponent.eq(0), 0, g * (exponent * elementwise("pow", base, exponent - 1)))


def _unbroadcast(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return g.sum(axis for axis, size in enumerate(x.shape) if not same(size, y.shape[axis]))


def _reverse_cumsum(g: Tensor, y: Tensor, x: Tensor, axis: int) -> Tensor:
    return emit("cumsum", [g.flip(axis)], g.dtype, g.shape, axis=axis).flip(axis)


def _scatter(g: Tensor, y: Tensor, x: Tensor, index: Tensor, axis: int) -> Tensor:
    if same(index.shape[axis], 1):  # a comparison fuses with its neighbours, which a scatter does not
        return select(iota([x.shape[axis]], dtype=index.dtype).along(axis, x.ndim).eq(index), g, 0)
    return emit("scatter_add", [zeros_like(x), index, g], x.dtype, x.shape, axis=axis)


def _like(op: str, like: Tensor, operands: Sequence[Tensor], attributes: dict[str, Any]) -> Tensor:
    return emit(op, operands, like.dtype, like.shape, **attributes)


def _adaptive_pool_grad(g: Tensor, y: Tensor, x: Tensor, kind: str) -> Tensor:
    source = x if kind == "max" else zeros_like(x)  # so that the source of an average need not be saved
    return _like("adaptive_pool_grad", x, [source, g], {"kind": kind})


def _average_again(g: Tensor, y: Tensor, x: Tensor, dy: Tensor, kind: str) -> Tensor:
    check(kind == "avg", "the gradient of maximum pooling has no gradient")
    return _like("adaptive_pool", dy, [g], {"kind": kind})


_GRADIENTS: dict[str, Any] = {
    "neg": (lambda g, y, x: -g,),
    "abs": (_magnitude,),
    **dict.fromkeys(("floor", "ceil", "round"), (lambda g, y, x: g * 0,)),
    "trunc": (lambda g, y, x: zeros_like(x),),
    "sqrt": (lambda g, y, x: g * 0.5 / y,),
    "exp": (lambda g, y, x: g * y,),
    "expm1": (lambda g, y, x: g * y + g,),
    "log": (lambda g, y, x: g * (1 / x),),
    "log1p": (lambda g, y, x: g * (1 / (x + 1)),),
    "tanh": (lambda g, y, x: g * (1 - y * y),),
    "erf": (lambda g, y, x: g * (2 / math.sqrt(math.pi)) * (-(x * x)).apply("exp"),),
    "sin": (lambda g, y, x: g * x.apply("cos"),),
    "cos": (lambda g, y, x: -g * x.apply("sin"),),
    "atan": (lambda g, y, x: g / (1 + x * x),),
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "sub": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b),
    "floordiv": (None, None),
    "mod": (lambda g, y, a, b: g, lambda g, y, a, b: -g * (a / b).apply("floor")),
    "pow": (_base, lambda g, y, a, b: g * (a.apply("log") * y)),
    "maximum": (lambda g, y, a, b: _share(g, a > b, a.eq(b)), lambda g, y, a, b: _share(g, b > a, a.eq(b))),
    "minimum": (lambda g, y, a, b: _share(g, a < b, a.eq(b)), lambda g, y, a, b: _share(g, b < a, a.eq(b))),
    "select": (None, lambda g, y, test, a, b: select(test, g, 0), lambda g, y, test, a, b: select(test, 0, g)),
    "cast": (lambda g, y, x: g.cast(x.dtype),),
    "broadcast": (_unbroadcast,),
    "reshape": (lambda g, y, x: g.reshape(x.shape),),
    "transpose": (lambda g, y, x, perm: g.transpose(map(perm.index, range(x.ndim))),),
    "gather": (_scatter, None),
    "scatter_add": (lambda g, y, *_, axis: g, None, lambda g, y, x, index, updates, axis: g.gather(index, axis)),
    "reduce_sum": (lambda g, y, x, axes: g.broadcast(x.shape),),
    "reduce_max": (_extremum,),
    "reduce_min": (_extremum,),
    "cumsum": (_reverse_cumsum,),
    "matmul": (
        lambda g, y, a, b, **hint: _product(g, swap_last(b), gradient=0),
        lambda g, y, a, b, **hint: _product(swap_last(a), g, gradient=1),
    ),
    "conv": (
        lambda g, y, x, w, **window: _like("conv_input_grad", x, [g, w], window),
        lambda g, y, x, w, **window: _like("conv_weight_grad", w, [x, g], window),
    ),
    "conv_input_grad": (
        lambda g, y, dy, w, **window: _like("conv", dy, [g, w], window),
        lambda g, y, dy, w, **window: _like("conv_weight_grad", w, [g, dy], window),
    ),
    "conv_weight_grad": (
        lambda g, y, x, dy, **window: _like("conv_input_grad", x, [dy, g], window),
        lambda g, y, x, dy, **window: _like("conv", dy, [x, g], window),
    ),
    "blend": (
        lambda g, y, tables, index, weights: _like("blend_table_grad", tables, [g, index, weights], {}),
        None,
        lambda g, y, tables, index, weights: _like("blend_weight_grad", weights, [tables, index, g], {}),
    ),
    "pool": (lambda g, y, x, **window: _like("pool_grad", x, [x, g], window),),
    "adaptive_pool": (_adaptive_pool_grad,),
    "adaptive_pool_grad": (_average_again, _average_again),
}


def _divides_integers(node: Node) -> bool:
    return not node.result.tensor.dtype.is_float


def _mixes_kinds(node: Node) -> bool:
    """Whether its operands are of several classes, in which case an int may be too large for a float."""
    return len({arg.type if isinstance(arg, Value) else ScalarType(type(arg)) for arg in node.args}) > 1


for _name in sorted(PRIMITIVES - SCALARS):
    _fails_when = _divides_integers if _name in ("floordiv", "mod") else None
    define(_name, gradient=_GRADIENTS.get(_name), fallible=_name in ("gather", "scatter_add"), fails_when=_fails_when)
for _name, _function in ARITHMETIC.items():
    if _name in ("add", "sub", "mul", "neg", "abs"):
        define(f"scalar.{_name}", python=_function, fails_when=_mixes_kinds)
    else:
        define(f"scalar.{_name}", python=_function, fallible=_name not in (*COMPARISONS, "min", "max", "bool"))
define("scalar.constant", python=lambda number: number)
define(SCALAR_CALL, fallible=True)
define("size", python=lambda tensor, axis: tensor.shape[axis])
define("item", fails_when=lambda node: not node.operands[0].tensor.is_static)
define("expect", fallible=True)
