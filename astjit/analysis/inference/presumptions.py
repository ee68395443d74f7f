"""What the static tools take for granted where nothing is proved. The run time never does."""

from collections.abc import Mapping

import gast

from astjit.analysis.inference.lattice import NONE, TENSOR, UNKNOWN, Array, Made, Type, only, single
from astjit.analysis.inference.names import Names
from astjit.analysis.inference.program import Function


def presumed(node: gast.AST, types: Mapping[gast.AST, Type]) -> Type:
    """The type of an expression that is otherwise unknown."""
    if isinstance(node, gast.BinOp):
        return TENSOR if types[node.right] == TENSOR and not isinstance(node.op, gast.Mod) else UNKNOWN
    if not isinstance(node, gast.Call):
        return UNKNOWN
    if getattr(node.func, "attr", "") == "numpy" and not node.args and types[node.func] == UNKNOWN:
        return only(Array(presumed=True))
    callee = single(types[node.func] - NONE)
    return TENSOR if isinstance(callee, Made) and callee.path.startswith("paddle.nn.") else UNKNOWN


def presume_tensors(function: Function, names: Names, types: dict[str, Type]) -> dict[str, Type]:
    """Take unannotated parameters for tensors, unless a default value or the way they are used says otherwise."""
    signature, defaults = function.node.args, dict(function.defaults)
    result = dict(types)
    for parameter in (*signature.posonlyargs, *signature.args, *signature.kwonlyargs):
        name = parameter.id
        is_open = types[name] == UNKNOWN and parameter.annotation is None and name not in ("self", "cls")
        if is_open and name not in names.doubtful and defaults.get(name, NONE) == NONE:
            result[name] = TENSOR | NONE if name in defaults else TENSOR
    return result
