"""The Python for arithmetic, creation, subscripts and tensor arrays, where no function fits as it stands."""

import ast
from typing import Any

import numpy as np

from astjit.bridge.paddle_programs import KERNELS
from astjit.loading.calls import Call, shortest
from astjit.loading.spelling import rule, templates
from astjit.loading.trees import expression

_OPERATORS = {
    **{"add": "+", "subtract": "-", "multiply": "*", "equal": "==", "not_equal": "!="},
    **{"less_than": "<", "less_equal": "<=", "greater_than": ">", "greater_equal": ">="},
}
_NO_END = 2**31 - 1

templates(
    {
        "elementwise_pow": "paddle.pow(x, y)",
        "increment": "paddle.scale(x, bias=value)",
        "mean_all": "paddle.mean(x)",
        "full": "paddle.full(shape, value, dtype)",
        "full_like": "paddle.full_like(x, value, dtype)",
        "split": "paddle.split(x, sections, axis)",
        "split_with_num": "paddle.split(x, num, axis)",
        "meshgrid": "paddle.meshgrid(inputs)",
        "nonzero": "paddle.nonzero(condition)",
        "topk": "out, indices = paddle.topk(x, k, axis=axis, largest=largest, sorted=sorted)",
        "argsort": "out, indices = paddle.sort(x, axis, descending), paddle.argsort(x, axis, descending, stable)",
        "index_add": "paddle.index_add(x, index, axis, add_value)",
        "take_along_axis": "paddle.take_along_axis(arr, indices, axis, broadcast=False)",
        "put_along_axis": "paddle.put_along_axis(arr, indices, values, axis, reduce, include_self, broadcast=False)",
        "sequence_mask": "F.sequence_mask(x, None if max_len < 0 else max_len, out_dtype)",
        "share_data": "x.detach()",
        **dict.fromkeys(("memcpy", "memcpy_d2h", "memcpy_h2d", "depend"), "x"),
        "create_array": "[]",
        "assign_array": "list(x)",
    }
)


@rule(*_OPERATORS)
def _operator(call: Call) -> ast.expr:
    x, y = call.inputs["x"], call.inputs["y"]
    known = call.scope.numbers(y) or []
    is_number = len(known) == 1 and x.dtype == y.dtype == "float32" and len(y.shape) <= len(x.shape)
    return call.spell(f"x {_OPERATORS[call.name]} y", **{"y": shortest(known[0], y.dtype)} if is_number else {})


@rule("divide")
def _divide(call: Call) -> ast.expr:
    if not call.result.dtype.startswith("int"):
        return call.spell("x / y")
    return call.spell("x // y + ((x % y != 0) & ((x < 0) != (y < 0))).astype(kind)", kind=call.result.dtype)  # toward 0


@rule("clip")
def _clip(call: Call) -> ast.expr:
    """A bound that is a float would make floats of integers."""
    if not call.result.dtype.startswith("int"):
        return call.spell("paddle.clip(x, min, max)")
    limits = np.iinfo(call.result.dtype)
    low, high = (call.integer(name) for name in ("min", "max"))
    low, high = (min(max(n, limits.min), limits.max) if type(n) is int else n for n in (low, high))
    return call.spell("paddle.clip(x, low, high)", low=low, high=high)


@rule("var", "std")
def _left_to_the_kernel(call: Call) -> None:
    """The functions refuse to be given both `unbiased` and `correction`."""


@rule("assign", "assign_out")
def _assign(call: Call) -> ast.expr:
    return call.spell("list(x)" if call.result.is_array else "paddle.assign(x)")


@rule("full_with_tensor")
def _full(call: Call) -> ast.expr:
    return call.spell("paddle.full(shape, value, dtype)", value=call.scope.scalar(call.inputs["value"]))


@rule("full_batch_size_like")
def _full_for_batch(call: Call) -> ast.expr:
    shape = list(call["shape"])
    shape[call["output_dim_idx"]] = call.spell("input.shape[input_dim_idx]")
    return call.spell("paddle.full(shape, value, dtype)", shape=shape)


@rule("assign_value")
def _constant(call: Call) -> ast.expr:
    return _literal(call, call["dtype"])


def _literal(call: Call, dtype: str) -> ast.expr:
    values = np.array(call.operation.attributes["values"], "float32" if dtype == "bfloat16" else dtype)
    return call.scope.constant(values.reshape(call["shape"]), dtype)


@rule("arange")
def _arange(call: Call) -> ast.expr:
    start, end, step = map(call.scope.scalar, call.inputs.values())
    return call.spell("paddle.arange(start, end, step, dtype)", start=start, end=end, step=step)


@rule("linspace")
def _linspace(call: Call) -> ast.expr:
    start, stop, number = map(call.scope.scalar, call.inputs.values())
    return call.spell("paddle.linspace(start, stop, number, dtype)", start=start, stop=stop, number=number)


@rule("shape", "shape64")
def _shape(call: Call) -> ast.expr:
    return call.spell("paddle.shape(input).astype(kind)", kind=call.result.dtype)


@rule("expand_as")
def _expand_as(call: Call) -> ast.expr:
    return call.spell("paddle.expand(x, y.shape)" if call.inputs["y"] else "paddle.expand(x, target_shape)")


@rule("einsum")
def _einsum(call: Call) -> ast.expr:
    return call.spell("paddle.einsum(equation, *x)")


@rule("argmax", "argmin")
def _position(call: Call) -> ast.expr:
    axis = None if call["flatten"] else call.integer("axis")
    return call.spell(f"paddle.{call.name}(x, axis, keepdim=keepdims, dtype=dtype)", axis=axis)


@rule("prod", "logsumexp")
def _reduction(call: Call) -> ast.expr:
    axis = None if call["reduce_all"] else call["axis"]
    return call.spell(f"paddle.{call.name}(x, axis, keepdim=keepdim)", axis=axis)


@rule("cumsum")
def _cumsum(call: Call) -> ast.expr | None:
    if call["exclusive"] or call["reverse"]:
        return None
    axis = None if call["flatten"] else call.integer("axis")
    return call.spell("paddle.cumsum(x, axis, kind)", axis=axis, kind=call.result.dtype)


@rule("p_norm")
def _norm(call: Call) -> ast.expr | None:
    return None if call["asvector"] else call.spell("paddle.linalg.vector_norm(x, porder, axis, keepdim)")


def _run(start: Any, end: Any, step: Any) -> slice:
    is_open = type(end) is int and end >= _NO_END
    return slice(None if start == 0 else start, None if is_open else end, None if step == 1 else step)


def _index(call: Call, variable: str, dropped: list[int], steps: str = "") -> tuple[Any, ...]:
    """The subscript for an operation's `axes`, `starts` and `ends`."""
    axes, rank = call["axes"], len(call.inputs[variable].shape)
    starts, ends = (call.scope.integers(call.inputs[name], len(axes)) for name in ("starts", "ends"))
    strides = call.scope.integers(call.inputs[steps], len(axes)) if steps else [1] * len(axes)
    items: dict[int, Any] = {}
    for axis, start, end, step in zip(axes, starts, ends, strides):
        items[axis if axis >= 0 else axis + rank] = start if axis in dropped else _run(start, end, step)
    return tuple(items.get(axis, slice(None)) for axis in range(max(items, default=-1) + 1))


def _subscript(index: tuple[Any, ...]) -> Any:
    return index[0] if len(index) == 1 else index or ast.Constant(...)


def _goes_forwards(call: Call, steps: str) -> bool:
    """Backwards, the kernels read an end of -1 otherwise than Python does."""
    known = call.scope.numbers(call.inputs[steps])
    return known is not None and all(type(step) is int and step > 0 for step in known)


@rule("slice")
def _slice(call: Call) -> ast.expr:
    return call.spell("input[index]", index=_subscript(_index(call, "input", call["decrease_axis"])))


@rule("strided_slice")
def _strided_slice(call: Call) -> ast.expr:
    if not _goes_forwards(call, "strides"):
        return call.spell("paddle.strided_slice(x, axes, starts, ends, strides)")
    return call.spell("x[index]", index=_subscript(_index(call, "x", [], "strides")))


@rule("set_value", "set_value_with_tensor")
def _set_value(call: Call) -> ast.expr:
    value: Any = call["values"]
    if call.name == "set_value":
        is_number = len(value) == 1 and call.result.dtype == "float32" and not call["none_axes"]
        value = value[0] if is_number and _goes_forwards(call, "steps") else _literal(call, call.result.dtype)
    if call["none_axes"] or not _goes_forwards(call, "steps"):
        template = f"{KERNELS}.set_value_with_tensor(x, value, starts, ends, steps, axes, decrease_axes, none_axes)"
        return call.spell(template, value=value)
    copy = call.scope.bind("t", call.spell("x.clone()"))
    index = _subscript(_index(call, "x", call["decrease_axes"], "steps"))
    call.do("copy[index] = value", copy=copy, index=index, value=value)
    return copy


@rule("array_read")
def _read(call: Call) -> ast.expr:
    return call.spell("array[i]", i=call.integer("i"))


@rule("array_write")
def _write(call: Call) -> ast.expr:
    last = call.scope.previous
    is_length = last and last.name == "array_length" and call.inputs["i"] in last.outputs.values()
    if last and is_length and last.inputs["x"] is call.inputs["array"]:
        call.do("array.append(x)")
    else:
        place = call.scope.bind("n", call.integer("i"))
        call.do("array.extend([None] * (i + 1 - len(array)))", i=place)
        call.do("array[i] = x", i=place)
    return call["array"]


@rule("array_pop")
def _pop(call: Call) -> ast.Assign:
    last = call.scope.bind("t", call.spell("input[index]"))
    call.do("input.pop(index)")
    outputs = expression(", ".join(call.operation.outputs))
    return ast.Assign([outputs], call.spell("input, last", last=last))


@rule("slice_array")
def _slice_array(call: Call) -> ast.expr:
    return call.spell("input[run]", run=_run(call.integer("starts"), call.integer("ends"), 1))


@rule("slice_array_dense")
def _pick_from_array(call: Call) -> ast.expr:
    return call.spell("input[start]", start=call.integer("starts"))


@rule("array_to_tensor")
def _join_array(call: Call) -> ast.expr:
    return call.spell("paddle.stack(x, axis)" if call["use_stack"] else "paddle.concat(x, axis)")


@rule("select_input")
def _select(call: Call) -> ast.expr:
    """The `.pdmodel` format runs the arms of an `if` apart, and then picks the result of one."""
    mask, *choices = call.inputs.values()
    return expression("choices[mask]", choices=call.scope.tensor(choices), mask=call.scope.integers(mask, 1)[0])
