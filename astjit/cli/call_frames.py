"""The operation that a frame is in the middle of, and its operands, found again from the source and the locals."""

import ast
import builtins
import contextlib
import inspect
import itertools
import linecache
from collections import ChainMap
from collections.abc import Mapping
from types import FrameType, ModuleType
from typing import Any

_OPERATIONS = (ast.Call, ast.BinOp, ast.Compare, ast.Subscript, ast.AugAssign)
_LISTED_ITEMS = 6
_PURE_CALLS = (
    *("arange", "array", "asarray", "ascontiguousarray", "concatenate", "empty", "eye", "full", "ones", "stack"),
    *("astype", "cast", "copy", "cpu", "detach", "flatten", "numpy", "ravel", "reshape", "squeeze", "to_tensor"),
    *("tolist", "transpose", "unsqueeze", "zeros"),
)
_LOST = object()  # stands for a value that only running more of the user's code could give again


def describe_frame(frame: FrameType, recompute: bool) -> dict[str, Any]:
    """A frame's place, operation and operands. With `recompute`, those like `boxes.numpy()` are evaluated again."""
    code = frame.f_code
    place = {"path": code.co_filename, "line": frame.f_lineno, "function": getattr(code, "co_qualname", code.co_name)}
    node = _running(frame)
    if node is None:
        return place
    reader = _Reader(ChainMap(dict(frame.f_locals), frame.f_globals, vars(builtins)), recompute)
    operands = [(label, summary(reader.attempt(operand))) for label, operand in _operands(node)]
    span = {"column": node.col_offset, "end": node.end_col_offset if node.end_lineno == node.lineno else None}
    return place | span | {"line": node.lineno, "call": ast.unparse(node), "arguments": operands}


def _running(frame: FrameType) -> Any:
    """The operation that the frame is running. Python 3.10 knows only the line, so there it is the outermost."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except SyntaxError:
        return None
    nodes = (node for node in ast.walk(tree) if isinstance(node, _OPERATIONS))
    on_line = [node for node in nodes if node.lineno <= frame.f_lineno <= (node.end_lineno or 0)]
    if hasattr(frame.f_code, "co_positions"):
        _, end_line, start, end = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
        ending = [node for node in on_line if (node.end_lineno, node.end_col_offset) == (end_line, end)]
        on_line = [node for node in ending if node.col_offset == start] or ending[::-1] or on_line
    return on_line[0] if on_line else None


def _operands(node: ast.AST) -> list[tuple[str, ast.expr]]:
    if not isinstance(node, ast.Call):
        return [(ast.unparse(child), child) for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
    named = [(keyword.arg or ast.unparse(keyword), keyword.value) for keyword in node.keywords]
    return [*((ast.unparse(value), value) for value in node.args), *named]


class _Reader:
    """Evaluates operands, as far as that runs none of the user's code."""

    def __init__(self, names: Mapping[str, Any], recompute: bool) -> None:
        self._names = names
        self._recompute = recompute

    def attempt(self, node: ast.expr) -> Any:
        with contextlib.suppress(Exception):
            return self._value(node)
        return _LOST

    def _value(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Name):
            return self._names[node.id]
        if isinstance(node, ast.Starred):
            return self._value(node.value)
        if isinstance(node, ast.List | ast.Tuple):
            return (list if isinstance(node, ast.List) else tuple)(map(self.attempt, node.elts))
        if isinstance(node, ast.Slice):
            return slice(*(part and self._value(part) for part in (node.lower, node.upper, node.step)))
        if isinstance(node, ast.Attribute):
            return _attribute(self._value(node.value), node.attr)
        if isinstance(node, ast.Subscript):
            owner = self._value(node.value)
            if type(owner) in (list, tuple, dict) or (self._recompute and _is_numeric(owner)):
                return owner[self._value(node.slice)]
        if isinstance(node, ast.Call) and self._recompute and self._is_pure(node.func):
            keywords = {str(keyword.arg): self._value(keyword.value) for keyword in node.keywords}
            return self._value(node.func)(*map(self._value, node.args), **keywords)
        return ast.literal_eval(node)

    def _is_pure(self, callee: ast.expr) -> bool:
        if not isinstance(callee, ast.Attribute):
            return self._value(callee) is len
        return callee.attr in _PURE_CALLS and _is_numeric(self._value(callee.value))


def _is_numeric(value: object) -> bool:
    """Whether it is NumPy or Paddle, or one of their arrays, numbers and tensors."""
    homes = [value.__name__] if isinstance(value, ModuleType) else [base.__module__ for base in type(value).__mro__]
    return "numpy" in homes or "paddle" in homes


def _attribute(owner: object, name: str) -> Any:
    if _is_numeric(owner):
        return getattr(owner, name)
    for store in ("_parameters", "_buffers", "_sub_layers"):
        if name in inspect.getattr_static(owner, store, ()):
            return inspect.getattr_static(owner, store)[name]
    found = inspect.getattr_static(owner, name)
    if isinstance(found, property):
        raise LookupError(name)
    return getattr(owner, name) if inspect.isdatadescriptor(found) else found


def summary(value: Any, depth: int = 2) -> str:
    """A value's type and shape."""
    kind = type(value)
    if value is _LOST:
        return "computed in the call"
    if value is None or kind in (bool, int, float, complex, str):
        return f"{kind.__name__} {value!r:.40}" if value is not None else "None"
    if isinstance(value, list | tuple | dict | set | bytes):
        if not value:
            return f"empty {kind.__name__}"
        if not depth or isinstance(value, bytes):
            return f"{kind.__name__} of {len(value)}"
        first = itertools.islice(value.values() if isinstance(value, dict) else value, _LISTED_ITEMS)
        items = [summary(item, depth - 1) for item in first] + ["..."] * (len(value) > _LISTED_ITEMS)
        return f"{kind.__name__} of {len(value)} ({', '.join(items)})"
    if _is_numeric(value) and hasattr(kind, "shape"):
        return f"{kind.__name__} {str(value.dtype).removeprefix('paddle.')}{list(value.shape)}"
    return kind.__name__
