"""NumPy's rows of the operation table: functions and array methods that draw nothing and call nothing back.

Any of them may raise or warn for some values, so all are fallible. A call that would write into an array says so
through `writes`, which keeps it out of the graph.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from astjit.ops.registry import Writes, argument, declare

_SIZE_KEYWORDS = """
    axes axis axis1 axis2 bins destination indices_or_sections k M N n num offset pad_width repeats reps shape source
"""
_MOST_POSITIONS = 16


def _out_at(position: int) -> Writes:
    def written(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        out = argument(args, kwargs, position, "out")
        return [] if out is None else [out]

    return written


def _declare(namespace: str, names: str, data: int | None = None, out: int | None = None, **facts: Any) -> None:
    """The first `data` parameters hold data and the others may be sizes; `out` is that parameter's position."""
    if data is not None:
        facts["sized_by"] = (*range(data, _MOST_POSITIONS), *_SIZE_KEYWORDS.split())
    if out is not None:
        facts["writes"] = _out_at(out)
    declare(namespace, names, fallible=True, **facts)


declare("Tensor", "numpy")

# The recorder's own calls, which give a changed copy of their first operand where the program wrote into it.
CHANGED = "changed."
_declare("changed", "setitem iadd isub imul itruediv ifloordiv imod ipow iand ior ixor ilshift irshift")

_declare(
    "numpy",
    """abs absolute arccos arccosh arcsin arcsinh arctan arctanh bitwise_not cbrt ceil cos cosh deg2rad degrees exp exp2
    expm1 fabs floor invert isfinite isinf isnan isneginf isposinf log log10 log1p log2 logical_not negative
    positive rad2deg radians reciprocal rint sign signbit sin sinh sqrt square tan tanh trunc""",
    out=1,
)
_declare(
    "numpy",
    """add arctan2 around bitwise_and bitwise_or bitwise_xor copysign divide dot equal float_power floor_divide fmax
    fmin fmod greater greater_equal heaviside hypot left_shift less less_equal logaddexp logical_and logical_or
    logical_xor matmul maximum minimum mod multiply not_equal outer power remainder right_shift round subtract
    true_divide""",
    out=2,
)
_declare("numpy", "clip", out=3)
_declare("numpy", "cross digitize inner interp isclose isin kron searchsorted sinc tril triu")
_declare("numpy", "where", sized_when=lambda args, kwargs: len(args) == 1)
_declare("numpy", "nan_to_num", writes=lambda args, kwargs: [] if argument(args, kwargs, 1, "copy", True) else args[:1])

_declare("numpy", "all amax amin any argmax argmin concatenate max min nanmax nanmin ptp stack", data=1, out=2)
_declare("numpy", "cumprod cumsum mean nansum prod std sum var", data=1, out=3)
_declare("numpy", "trace", data=1, out=5)
_declare("numpy", "take", data=2, out=3)
_declare("numpy", "append take_along_axis tensordot", data=2)
_declare(
    "numpy",
    """argsort column_stack copy count_nonzero diff dstack full_like hstack ones_like pad repeat roll sort tile vstack
    zeros_like""",
    data=1,
)
_declare("numpy.linalg", "det inv solve")
_declare("numpy.linalg", "norm", data=1)
_declare("ndarray", "flatten")

_declare("numpy", "arange eye full identity indices linspace logspace ones tri tril_indices triu_indices zeros", data=0)
_declare("numpy", "argwhere bincount flatnonzero nonzero unique", sized_by_values=True)

# Results that may share memory with the first operand
_declare("numpy", "array asarray ascontiguousarray atleast_1d atleast_2d einsum meshgrid", view=True)
_declare(
    "numpy",
    """array_split broadcast_to diag diagonal expand_dims flip fliplr flipud moveaxis ravel reshape rot90 split squeeze
    swapaxes transpose""",
    data=1,
    view=True,
)
_declare("ndarray", "T mT astype", view=True)
