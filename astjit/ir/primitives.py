"""The few dozen primitives that operations decompose into, and from which kernels and gradients follow.

A primitive node has one result, whose type says what to compute. Tensor operands are in `args` and attributes in
`kwargs`. Nothing is implicit: elementwise operands have the result's shape and one dtype, and axes are not negative.
A size is an int or a scalar Value of kind int. Primitives are pure: views are values, and alias nothing.

An `update` whose node has `writes` gives the next *version* of that input, and a run leaves the last version on its
path in the input's memory. Earlier versions stay values that may be read.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

DTYPES = frozenset({"float32", "float64", "int32", "int64", "bool"})

TRANSCENDENTAL = frozenset({"exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "atan"})

# `round` ties to even. `not` is logical on bool and bitwise on integers.
UNARY = TRANSCENDENTAL | {"neg", "abs", "not", "floor", "ceil", "round", "trunc", "sqrt"}

# `div` and `pow` take floats. `floordiv` and `mod` round towards minus infinity, and exit on an integer divisor of 0
# or on overflow; a remainder of zero has the dividend's sign. `maximum` and `minimum` propagate NaN, and of two zeros
# give the second. Integers wrap.
BINARY = frozenset({"add", "sub", "mul", "div", "floordiv", "mod", "pow", "maximum", "minimum", "and", "or", "xor"})

COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})

# `select` takes (condition, if_true, if_false). `cast` converts as C++ does on the host, and to bool is `x != 0`.
ELEMENTWISE = UNARY | BINARY | COMPARISONS | {"select", "cast"}
# Those that are the same operator of Python's on Paddle's tensors and on a target's registers.
OPERATORS: dict[str, Any] = {name: getattr(operator, name) for name in ("add", "sub", "mul", "xor")}
OPERATORS |= {"div": operator.truediv, "not": operator.invert, "and": operator.and_, "or": operator.or_}

SOURCES = {
    "full",  # (number or scalar Value)
    "iota",  # (axis=): each element is its index along the axis
    "constant",  # (ndarray)
}

MOVEMENTS = {
    "broadcast",  # (x): same rank; axes whose size is the constant 1 grow
    "reshape",  # (x): row-major
    "transpose",  # (x, perm=)
    "slice",  # (x, starts=, steps=): result[i] = x[start + i * step] on each axis; known to be in range
    "concat",  # (*xs, axis=)
    "gather",  # (x, index, axis=): np.take_along_axis at the index's shape; exits unless 0 <= index < size
    "scatter_add",  # (x, index, updates, axis=): x plus the transpose of `gather`, with the same check
    # (x, value, *distances, offset=, strides=): x with value[i] at the row-major position offset + i . strides,
    # plus distances[i] if that is given; known to be in range, and the last of several at one position wins
    "update",
}

VIEWS = frozenset({"broadcast", "reshape", "transpose", "slice"})  # each element is at an affine place in the operand

# (x, axes=): reduced axes stay, with size 1. `reduce_max` and `reduce_min` propagate NaN, and are `any` and `all` on
# bool. `argmax` and `argmin` take one axis, give the first best int64, and exit on NaN. Only sums may be empty.
REDUCTIONS = frozenset({"reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "argmax", "argmin"})

SCANS = frozenset({"cumsum"})  # (x, axis=)

# (initial, count, *captured, step=): the states before and after `count` steps, at least one, stacked. The graph `step`
# takes (index, state, *captured) to the next state. It becomes a loop before kernels are scheduled.
LOOPS = frozenset({"scan"})

POOLINGS = {
    "pool",  # (x, kind="max" | "avg" | "avg_padded", window=, strides=, padding=): "avg" does not count padding
    "pool_grad",  # (x, dy, same attributes)
    # (x, kind="max" | "avg"): of n windows on an axis of m, window i is from floor(i * m / n) to ceil((i + 1) * m / n).
    # This "max" passes over NaN.
    "adaptive_pool",
    "adaptive_pool_grad",  # (x, dy, kind=)
}

# These become `routine` nodes before kernels are scheduled. Images are NCHW; padding is (top, left, bottom, right).
CONTRACTIONS = {
    # (a, b): [..., M, K] by [..., K, N], with equal leading axes. Of two matrices, `gradient=` may hint that the one at
    # this position is a gradient, of which many rows may be zero.
    "matmul",
    "conv",  # (x, weight, strides=, padding=, dilations=, groups=): weight is [O, I / groups, H, W]
    "conv_input_grad",  # (dy, weight, same attributes): also a transposed convolution
    "conv_weight_grad",  # (x, dy, same attributes)
    *POOLINGS,
}

# Weighted sums of the rows of B tables, [B, R, C]. An index is an int32, and one out of range picks a row of zeros.
BLENDS = {
    "blend",  # (tables, index, weights): the last two are [G, B, M, K], and the result [B, M, C] sums over G and K
    "blend_table_grad",  # (dy, index, weights)
    "blend_weight_grad",  # (tables, index, dy)
    # (tables, which[N], down, its weights, across, its weights): `down` is [N, I, G] and `across` [N, J, K]. The result
    # [N, I * J, C] sums over G and K the row `down + across` of the table `which`. A negative term picks zeros too.
    "outer_blend",
    "outer_blend_grad",  # (dy, the same five)
}

ORDERINGS = {
    # (x, descending=, method=): the int64 positions of the first elements in each row, when it is sorted with NaN as
    # the greatest. Equal elements are as Paddle's "sort", "stable_sort", "top" or "unsorted_top" leaves them.
    "order",
    # (boxes[B, M, 4], scores[B, C, M], least_score=, most_overlap=, candidates=, background=, normalized=): for each
    # image, the int64 positions among its scores of the best that non-maximum suppression keeps, by class; then -1
    "suppress",
}

LOOKUPS = BLENDS | ORDERINGS  # their data decides what they read, so they too become `routine` nodes

# Scalar nodes have Python's meaning, so either target runs them. Native code keeps int, float and bool in 64 bits, and
# exits where Python would raise or an int would overflow.
ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg")},
    **{name: getattr(operator, name) for name in sorted(COMPARISONS)},
    **{function.__name__: function for function in (abs, min, max, int, float, bool, math.floor, math.ceil, math.sqrt)},
}
SCALARS = {
    *(f"scalar.{name}" for name in ARITHMETIC),
    "scalar.constant",  # (number)
    "size",  # (x, axis)
    "item",  # (x): the one element of x, as the Python number of its dtype
    "expect",  # (scalar, constant): no result; exits unless they are equal
}
SCALAR_CALL = "scalar.call"  # (*numbers): the node's callee, which only Python can run

PRIMITIVES = ELEMENTWISE | SOURCES | MOVEMENTS | REDUCTIONS | SCANS | LOOPS | CONTRACTIONS | LOOKUPS | SCALARS
