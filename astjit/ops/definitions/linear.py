"""Matrix products and their relatives."""

import math
from typing import Any

from astjit.ops.arguments import floating, shaped_like, tensors
from astjit.ops.builder import check
from astjit.ops.definitions.shapes import swap_last
from astjit.ops.effects import has_one_array
from astjit.ops.registry import LAYER, after, declare, operation
from astjit.ops.scalars import broadcast_shapes, product, same
from astjit.ops.tensors import Tensor, emit


@operation("paddle.matmul", "operator.matmul", saves="operands", saves_result=False, takes_none=True)
def matmul(x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    check(floating(x).dtype == floating(y).dtype and x.ndim > 0 and y.ndim > 0)
    a = x.unsqueeze(0) if x.ndim == 1 else swap_last(x) if transpose_x else x
    b = y.unsqueeze(1) if y.ndim == 1 else swap_last(y) if transpose_y else y
    a = a.resized(a.ndim - 1, b.shape[-2])
    rows, depth, columns = a.shape[-2], a.shape[-1], b.shape[-1]
    check(depth > 0)
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if all(same(size, 1) for size in b.shape[:-2]):
        # One tall product is faster than many short ones, and needs no copies of `b`.
        a, b = a.reshape([product(a.shape[:-1]), depth]), b.reshape([depth, columns])
    else:
        a, b = a.broadcast([*batch, rows, depth]), b.broadcast([*batch, depth, columns])
    result = emit("matmul", [a, b], a.dtype, [*a.shape[:-1], columns])
    return result.reshape([*batch, *[rows][: x.ndim - 1], *[columns][: y.ndim - 1]])


@operation("F.linear", saves="operands", saves_result=False, takes_none=True, calls=LAYER)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if bias is None or bias.ndim != 1 or weight.ndim != 2 or x.ndim <= 2:
        return matmul(x, weight) if bias is None else matmul(x, weight) + bias
    # The bias is added before the leading axes come back, so that it directly follows the product.
    flat = linear(x.reshape([product(x.shape[:-1]), x.shape[-1]]), weight, bias)
    return flat.reshape([*x.shape[:-1], flat.shape[-1]])


@operation("paddle.addmm", saves="operands")
def addmm(input: Tensor, x: Tensor, y: Tensor, beta: Any = 1.0, alpha: Any = 1.0) -> Tensor:
    check(beta != 0 and alpha != 0 and x.dtype == "float32")  # BLAS does not read what it scales by 0
    check(abs(alpha) < math.inf)  # nor does it scale the finished product
    scaled = matmul(x, y) * alpha
    return input.broadcast(scaled.shape) * beta + scaled


@operation("paddle.mm", saves="operands", takes_none=True)
@operation("paddle.mv", saves="operands")
def plain_product(x: Tensor, y: Tensor) -> Tensor:
    return matmul(x, y)


@operation("paddle.bmm", saves="operands")
def batched_product(x: Tensor, y: Tensor) -> Tensor:
    return matmul(x, y.resized(0, x.shape[0]))


@operation("paddle.dot", saves="operands")
def dot(x: Tensor, y: Tensor) -> Tensor:
    check(x.ndim > 0 and x.dtype != "bool")
    return (x * shaped_like(y, x)).sum([x.ndim - 1]).drop(x.ndim - 1)


@operation("paddle.outer", takes_none=True)
def outer(x: Tensor, y: Tensor) -> Tensor:
    check(x.dtype != "bool" and x.size * y.size > 0)  # Paddle 3.2 raises on an empty one
    return x.along(0, 2) * y.along(1, 2)


@operation("paddle.einsum", view=True, strides="permuted", takes_list=True, view_when=has_one_array)
def einsum(equation: str, *operands: Tensor) -> Tensor:
    parts = [floating(part) for part in tensors(operands)]
    inputs, output = _parse_equation(equation, [part.ndim for part in parts])
    x, labels = parts[0], inputs[0]
    for index in range(1, len(parts)):
        x, labels = _contract(x, labels, parts[index], inputs[index], output + "".join(inputs[index + 1 :]))
    x, labels = _sum_others(x, labels, output)
    return x.transpose(map(labels.index, output))


def _parse_equation(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """The labels of each operand and of the result, with digits for the axes that an ellipsis stands for."""
    left, arrow, output = equation.replace(" ", "").partition("->")
    check(equation == equation.lower() or arrow)
    inputs, widest = [], ""
    for labels, rank in zip(left.split(","), ranks, strict=True):
        hidden = "9876543210"[10 - (rank - len(labels) + 3) :] if "..." in labels else ""
        widest = max(widest, hidden, key=len)
        inputs.append(labels.replace("...", hidden))
        check(len(set(inputs[-1])) == len(inputs[-1]) == rank)
    if not arrow:
        output = "..." + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    check("..." in output or not widest)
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
declare(
    "paddle.linalg",
    """cholesky_inverse cholesky_solve cond corrcoef cov det eig eigh eigvals lu lu_solve lu_unpack matrix_exp
    matrix_power matrix_rank multi_dot pinv qr slogdet solve svd svdvals triangular_solve""",
    fallible=True,
)
declare("paddle.linalg", "matrix_norm", sized_by=after(1))
declare("paddle.linalg", "lstsq", fallible=True, sized_by_values=True)
declare("paddle.linalg", "pca_lowrank svd_lowrank", random=True, fallible=True, sized_by=(1, "q"))
