"""Adds a matrix product to a graph, in the form that is fastest for its shape."""

from astjit.ir.graph import Size, Value
from astjit.targets.cpu.abi import Routine, Symbol
from astjit.targets.cpu.routines.editor import Editor
from astjit.targets.cpu.routines.products import matvec

_SHALLOW = 4
_FEW_COLUMNS = 8
_FEW_TERMS = 64
_SHORT_ROW = 64  # a single row of fewer columns does not fill the flattest tile
_NARROW = 32
_LARGE = 1 << 16
_UNCACHED = 1 << 18


def add_product(editor: Editor, a: Value, b: Value) -> Value:
    """Add `a @ b` as a "matmul" node, a call of `matvec`, or terms and their sum, and give its result."""
    *batch, rows, depth = a.tensor.shape
    columns = b.tensor.shape[-1]
    # The routine's vectors run along the columns, so a single column would leave most lanes idle.
    if (columns == 1 and rows != 1) or _is_better_transposed(editor, a, b):
        return editor.swapped(add_product(editor, editor.swapped(b), editor.swapped(a)))
    if rows == 1 and _is_large_by_columns(editor, b):
        view = editor.view(b)
        sizes = matvec.Matrix(view.shape[-1], view.shape[-2], view.offset, view.strides[-1])
        routine = Routine("matvec", Symbol("products.matvec", (a.tensor.dtype,)))
        return editor.call(routine, (*batch, rows, columns), [view.base, a], sizes)
    is_short = isinstance(columns, int) and columns < _SHORT_ROW
    if not (_is_thin(depth, columns) or (rows == 1 and (is_short or editor.view(b).strides[-2] == 1))):
        return editor.add("matmul", a, (*batch, rows, columns), a, b)
    # An outer product, dot products, or too few terms for a tile: a fused kernel does these better.
    shape = (*batch, rows, columns, depth)
    left = editor.reshaped(a, (*batch, rows, 1, depth))
    right = editor.reshaped(editor.swapped(b), (*batch, 1, columns, depth))
    terms = editor.add("mul", a, shape, *(editor.add("broadcast", a, shape, factor) for factor in (left, right)))
    return editor.reshaped(editor.add("reduce_sum", a, (*shape[:-1], 1), terms, axes=(len(shape) - 1,)), shape[:-1])


def _is_large_by_columns(editor: Editor, b: Value) -> bool:
    """Whether B is one matrix that outgrows the cache, and has several long, contiguous columns."""
    *batch, depth, columns = b.tensor.example_shape
    is_large = depth * columns >= _UNCACHED and depth >= _SHORT_ROW and columns >= _FEW_COLUMNS
    return is_large and all(size == 1 for size in b.tensor.shape[: len(batch)]) and editor.view(b).strides[-2] == 1


def _is_better_transposed(editor: Editor, a: Value, b: Value) -> bool:
    """Whether A is large and transposed, with too few columns to hide reading it a few elements to a line."""
    (rows, depth), columns = a.tensor.example_shape[-2:], b.tensor.example_shape[-1]
    is_narrow = 1 < columns <= min(_NARROW, rows // 8)
    return is_narrow and rows * depth >= _LARGE and editor.view(a).strides[-2] == 1


def _is_thin(depth: Size, columns: Size) -> bool:
    """Whether a tile would have too few steps to repay its start, or too few columns to fill its vectors."""
    if not isinstance(depth, int) or depth == 0:
        return False
    is_narrow = isinstance(columns, int) and 0 < columns <= _FEW_COLUMNS and depth * columns <= _FEW_TERMS
    return is_narrow or depth <= _SHALLOW
