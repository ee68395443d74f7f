"""Matrix products and their relatives."""

import math

from astjit.ir.graph import Node
from astjit.ir.rewrite import is_tensor
from astjit.ops.arguments import Floats, Numeric, axis_of, floating
from astjit.ops.builder import check
from astjit.ops.definitions.shapes import swap_last
from astjit.ops.effects import has_one_array
from astjit.ops.registry import LAYER, after, declare, operation
from astjit.ops.scalars import Number, broadcast_shapes, product, same
from astjit.ops.tensors import Tensor, emit

MULTIPLY_ADD = 0.02  # a routine's lead over Paddle in one, as a part of an element's simple pass
_LEAST_SIDE = 32  # a thinner product waits on memory, wherever it runs


def _multiplying(node: Node) -> float:
    depth = math.prod(next(filter(is_tensor, node.operands)).tensor.example_shape[-1:])
    shape = node.results[0].tensor.example_shape
    sides = math.prod(shape[:-1]), depth, math.prod(shape[-1:])
    return MULTIPLY_ADD * math.prod(sides) if min(sides) >= _LEAST_SIDE else 0


_PRODUCT = {"saves": "operands", "saves_result": False, "passes": 1, "extra_work": _multiplying}


@operation("paddle.matmul", "paddle.mm", "operator.matmul", takes_none=True, **_PRODUCT)
@operation("paddle.mv", **_PRODUCT)
def matmul(x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    check(floating(x).dtype == y.dtype, "its operands' dtypes differ")
    check(x.ndim > 0 and y.ndim > 0, "an operand has no axes")
    a = x.unsqueeze(0) if x.ndim == 1 else swap_last(x) if transpose_x else x
    b = y.unsqueeze(1) if y.ndim == 1 else swap_last(y) if transpose_y else y
    a = a.resized(a.ndim - 1, b.shape[-2])
    rows, depth, columns = a.shape[-2], a.shape[-1], b.shape[-1]
    check(depth > 0, "the axis that it sums over is empty")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if all(same(size, 1) for size in b.shape[:-2]):
        # One tall product is faster than many short ones, and needs no copies of `b`.
        a, b = a.reshape([product(a.shape[:-1]), depth]), b.reshape([depth, columns])
    else:
        a, b = a.broadcast([*batch, rows, depth]), b.broadcast([*batch, depth, columns])
    result = emit("matmul", [a, b], a.dtype, [*a.shape[:-1], columns])
    return result.reshape([*batch, *[rows][: x.ndim - 1], *[columns][: y.ndim - 1]])


@operation("F.linear", takes_none=True, calls=LAYER, **_PRODUCT)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if bias is None or bias.ndim != 1 or weight.ndim != 2 or x.ndim <= 2:
        return matmul(x, weight) if bias is None else matmul(x, weight) + bias
    # The bias is added before the leading axes come back, so that it directly follows the product.
    flat = linear(x.reshape([product(x.shape[:-1]), x.shape[-1]]), weight, bias)
    return flat.reshape([*x.shape[:-1], flat.shape[-1]])


@operation("paddle.addmm", **_PRODUCT)
def addmm(input: Tensor, x: Tensor, y: Tensor, beta: Number = 1.0, alpha: Number = 1.0) -> Tensor:
    check(x.dtype == "float32", "its operands are not float32")
    # BLAS does not read what it scales by 0, nor does it scale the finished product.
    check(beta != 0 and alpha != 0 and abs(alpha) < 3e38, "`beta` is 0, or `alpha` is 0 or no finite float32")
    scaled = matmul(x, y) * alpha
    return input.broadcast(scaled.shape) * beta + scaled


@operation("paddle.bmm", **_PRODUCT)
def batched_product(x: Tensor, y: Tensor) -> Tensor:
    return matmul(x, y.resized(0, x.shape[0]))


@operation("paddle.dot", saves="operands", saves_result=False)
def dot(x: Numeric, y: Tensor) -> Tensor:
    last = axis_of(-1, x.ndim)
    return (x * y.shaped(x.shape)).sum([last]).drop(last)


@operation("paddle.outer", takes_none=True)
def outer(x: Numeric, y: Tensor) -> Tensor:
    check(x.size * y.size > 0, "an operand is empty, at which Paddle 3.2 raises")
    return x.along(0, 2) * y.along(1, 2)


@operation(
    "paddle.einsum", view=True, strides="permuted", takes_list=True, view_when=has_one_array, extra_work=_multiplying
)
def einsum(equation: str, *parts: Floats) -> Tensor:
    inputs, output = _parse_equation(equation, [part.ndim for part in parts])
    x, labels = parts[0], inputs[0]
    for index in range(1, len(parts)):
        x, labels = _contract(x, labels, parts[index], inputs[index], output + "".join(inputs[index + 1 :]))
    x, labels = _sum_others(x, labels, output)
    return x.transpose(map(labels.index, output))


def _parse_equation(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """The labels of each operand and of the result, with digits for the axes that an ellipsis stands for."""
    left, arrow, output = equation.replace(" ", "").partition("->")
    check(equation == equation.lower() or arrow, "its equation has capitals and no arrow")
    check(left.count(",") + 1 == len(ranks), "its equation does not have one term for each operand")
    inputs, widest = [], ""
    for labels, rank in zip(left.split(","), ranks):
        hidden = "9876543210"[10 - (rank - len(labels) + 3) :] if "..." in labels else ""
        widest = max(widest, hidden, key=len)
        inputs.append(labels.replace("...", hidden))
        check(len(set(inputs[-1])) == len(inputs[-1]) == rank, "an operand has a label twice")
    if not arrow:
        output = "..." + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    check("..." in output or not widest, "it sums over an ellipsis")
    return inputs, output.replace("...", widest)


def _sum_others(x: Tensor, labels: str, needed: str) -> tuple[Tensor, str]:
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    return x.sum(axes).drop(*axes), "".join(label for label in labels if label in needed)


def _contract(x: Tensor, left: str, y: Tensor, right: str, needed: str) -> tuple[Tensor, str]:
    x, left = _sum_others(x, left, right + needed)
    y, right = _sum_others(y, right, left + needed)
    batch = [label for label in left if label in right and label in needed]
    summed = [label for label in left if label in right and label not in needed]
    rows = [label for label in left if label not in right]
    columns = [label for label in right if label not in left]
    sizes = dict(zip(left, x.shape))
    for label, size in zip(right, y.shape):
        if label in summed and (x.needs_grad or y.needs_grad):
            check(sizes[label] == size, "Paddle's gradient is wrong where a summed axis is broadcast")
        (sizes[label],) = broadcast_shapes([sizes.get(label, 1)], [size])

    def matrices(operand: Tensor, labels: str, first: list[str], second: list[str]) -> Tensor:
        order = batch + first + second
        operand = operand.transpose(map(labels.index, order)).broadcast([sizes[label] for label in order])
        return operand.reshape([product(sizes[label] for label in group) for group in (batch, first, second)])

    a, b = matrices(x, left, rows, summed), matrices(y, right, summed, columns)
    labels = "".join(batch + rows + columns)
    return (matmul(a, b) if summed else a * b).reshape([sizes[label] for label in labels]), labels


declare("paddle", "baddbmm cross inner kron")
declare("paddle", "tensordot vecdot", sized_by=after(2))
declare("F", "bilinear")
declare("paddle", "cholesky eigvalsh inverse", fallible=True)
declare("paddle.linalg", "cholesky_inverse cholesky_solve lu_solve pinv solve triangular_solve", fallible=True)
declare("paddle.linalg", "eig eigh eigvals lu lu_unpack qr svd svdvals", fallible=True)
declare("paddle.linalg", "cond corrcoef cov det matrix_exp matrix_power matrix_rank multi_dot slogdet", fallible=True)
declare("paddle.linalg", "matrix_norm", sized_by=after(1))
declare("paddle.linalg", "lstsq", fallible=True, sized_by_values=True)
declare("paddle.linalg", "pca_lowrank svd_lowrank", random=True, fallible=True, sized_by=(1, "q"))
