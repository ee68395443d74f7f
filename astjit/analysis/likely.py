"""The host work that only `astjit check` reports. The run time leaves it to the recorder, which sees real values."""

from collections.abc import Iterator

import gast

from astjit.analysis.hostwork import HostWork, spelling, split_at, spread
from astjit.analysis.inference.lattice import (
    A_TENSOR,
    NONE,
    TENSOR,
    Arguments,
    Array,
    Container,
    Member,
    Named,
    Type,
    single,
)
from astjit.analysis.inference.presumptions import MATRIX, is_matrix
from astjit.analysis.inference.whole_program import Facts
from astjit.analysis.replacements import help_for
from astjit.ops import CALLS

# What the recorder takes although the table has no row of that name: other names of rows, and questions about dtypes.
_RECORDED = frozenset(
    """acos acosh asin asinh atan atan2 atanh bitwise_invert bitwise_left_shift bitwise_right_shift concat permute_dims
    pow dtype finfo iinfo isscalar issubdtype result_type bool bool_ complex64 complex128 double float16 float32 float64
    half int_ int8 int16 int32 int64 intc intp long single uint8 uint16 uint32 uint64""".split()
)
_HOST_MODULES = tuple(
    f"{name}." for name in "PIL datetime json matplotlib os pandas pathlib re sklearn torch tqdm uuid".split()
)
_PADDLE_STATE = ("paddle.create_parameter", "paddle.seed", "paddle.set_default_dtype", "paddle.set_device")


def likely_work(facts: Facts) -> Iterator[HostWork]:
    """The likely host work in a function's own body. Some of it `host_work` finds too."""
    types = facts.types
    for node in types:
        if isinstance(node, gast.Call):
            callees, arguments = facts.applications[node]
            if isinstance(callee := single(callees), Named) and (work := _call(node, callee.path, arguments)):
                yield work
        elif isinstance(node, gast.Attribute | gast.BinOp) and _uses_a_matrix(node, facts):
            help = "use a plain array, with `@` for products and `np.linalg.inv` for `.I`"
            yield split_at(node, "AJ201", "work on a `numpy.matrix` runs on the host", help)


def lists_constants(node: gast.AST, facts: Facts) -> bool:
    """Whether it is `tolist` of what NumPy computes from Python's own values, which the recorder folds."""
    made = node.func.value if isinstance(node, gast.Call) and getattr(node.func, "attr", "") == "tolist" else None
    if made not in facts.applications:
        return False
    callee, arguments = facts.applications[made]
    path, atoms = getattr(single(callee), "path", ""), (atom for one in _operands(arguments) for atom in one)
    has_data = any(atom == A_TENSOR or isinstance(atom, Array) for atom in atoms)
    return path.startswith("numpy.") and path in CALLS and not has_data


def _call(node: gast.Call, path: str, arguments: Arguments) -> HostWork | None:
    name = spelling(node.func)
    if path.startswith(_HOST_MODULES):
        return split_at(node, "AJ203", f"`{name}` runs as Python on every call")
    if path in _PADDLE_STATE:
        help = "move the call out of the compiled function"
        return split_at(node, "AJ208", f"`{name}` changes Paddle's own state", help)
    if not path.startswith(("numpy.", "scipy.")):
        return None
    if path not in CALLS and path.removeprefix("numpy.") not in _RECORDED:
        return split_at(node, "AJ201", f"`{name}` runs on the host", help_for(path))
    given = sum(operand - NONE == TENSOR for operand in _operands(arguments))
    if path in CALLS and given > (CALLS[path].takes_tensor and (arguments.get(0) or NONE) - NONE == TENSOR):
        help = f"{help_for(path).partition(';')[0]}; NumPy stays in the graph if it is given `tensor.numpy()`"
        return split_at(node, "AJ201", f"`{name}` is given a tensor and runs on the host", help)
    return None


def _operands(arguments: Arguments) -> list[Type]:
    """The arguments, and what their lists and tuples hold."""
    operands = spread(arguments.all())
    return operands + [atom.element for atom in map(single, operands) if isinstance(atom, Container)]


def _uses_a_matrix(node: gast.AST, facts: Facts) -> bool:
    if isinstance(node, gast.BinOp):
        return is_matrix(facts.types[node])
    atom = single(facts.types[node])
    return isinstance(atom, Member) and atom.owner == MATRIX
