"""`OpDef`, the one record of all that is known about an operation, and `OPS`, which holds each under its name.

A recorded call's name is a dotted path: "paddle.add", "F.relu", "paddle.linalg.inv", "_C_ops.rnn", "Tensor.clone",
"operator.add", "numpy.exp". "paddle.add" also serves the method `Tensor.add` and every alias of the function, and
"numpy.sum" the method `ndarray.sum`, unless the method has a definition of its own. A call that gives Python values,
takes a callback, warns on every use or has an effect that `OpDef` cannot state has none, and so runs as Python. One
that gives a view of each of its operands, as `paddle.atleast_2d` does, has none either, and its body is recorded.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Literal, TypeVar

from astjit.ir.graph import DATA_KEYWORDS, Node, Value

Function = TypeVar("Function", bound=Callable[..., Any])
Writes = Callable[[Sequence[Any], Mapping[str, Any]], Sequence[Any]]
Condition = Callable[[Sequence[Any], Mapping[str, Any]], bool]

LAYER = 6  # the `calls` of a function that runs several operations, and much Python between them
EACH = "each"  # in a `written_part`: on this axis an element lies where its index does, as in `put_along_axis`


class Kind(Enum):
    OPERATOR = auto()  # one of Python's, on tensors or arrays
    PADDLE = auto()
    NUMPY = auto()
    AUTOGRAD = auto()  # `paddle.grad`
    PURE = auto()  # the pure form of a call that writes or draws
    ARRAY = auto()  # a NumPy call, on tensors that stand for its arrays
    OWN = auto()  # a call that astjit adds
    PRIMITIVE = auto()  # on tensors or on numbers
    NATIVE = auto()  # a call of machine code


@dataclass(eq=False)
class OpDef:
    namespace: str
    attribute: str
    kind: Kind

    # Effects. A wrong one gives a silently wrong replay.
    random: bool = False  # it may draw from Paddle's random stream
    fallible: bool = False  # it may raise for some values, so it runs even when its result is unused
    fails_when: Callable[[Node], bool] | None = None  # the same, for some nodes of a primitive
    writes: Writes | None = None  # given the arguments, those that it changes in place
    written_part: Callable[..., tuple[Any, ...] | None] | None = None  # the subscript that a write keeps within
    untracked: bool = False  # autograd does not record its write
    keeps_statistics: bool = False  # it writes running statistics, as BatchNorm does
    uninitialized: bool = False  # its result holds whatever was in memory
    takes_array: bool = False  # its data may be a NumPy array
    takes_tensor: bool = False  # of a NumPy call: its first operand may be a tensor, which it only turns into an array

    # Results that share memory with the first tensor operand
    view: bool = False  # a result may
    view_when: Callable[[Node], bool] | None = None  # ... but only for these nodes
    shares: bool = False  # ... and surely does, wherever strides can describe it
    converts: bool = False  # ... but only if the dtype stays
    strides: Literal["", "permuted", "picked"] = ""  # why the view may not be contiguous
    reads_strides: bool = False  # its result, or whether it raises, depends on how its operand lies in memory
    may_do_nothing: bool = False  # at some values of an integer argument it gives its operand itself

    # Sizes of results
    sized_by_values: bool = False  # they may depend on the values in its tensor operands
    sized_by: tuple[int | str, ...] = ()  # ... or only on tensors given for these parameters (positions and keywords)
    sized_when: Condition | None = None  # ... or only in the forms of the call for which this holds
    sized_by_floats: bool = False  # a float may decide one, as a step or a scale does
    gives_counts: bool = False  # its results of under two axes hold sizes, such as how many boxes each image keeps

    # What eager's autograd does with it
    saves: Literal["unknown", "nothing", "operands", "factors"] = "unknown"  # factors: both, unless one is a number
    saves_result: bool = True
    selects: bool = False  # it reads only as much of its operand as it gives
    takes_none: bool | Callable[[Node], bool] = False  # its backward takes a missing gradient for zeros
    takes_list: bool = False  # its backward goes into all members of a list, or into none

    # What it costs in eager
    calls: float = 1  # how many plain calls' worth of overhead
    is_series: bool = False  # each element takes several times as long as an addition
    passes: int = 0  # simple passes over its operands and results; by default two for those of `F`, and else one
    extra_work: Callable[[Node], float] | None = None  # what native code spares besides, in elements of such a pass

    # How to compute it
    decomposition: Callable[..., Any] | None = None  # the call in primitives, under its own signature
    takes_empty: bool = False  # it is used even if a size that varies was recorded as 0, unless gradients are
    gradient: tuple[Callable[..., Any] | None, ...] | None = None  # of a primitive: a rule for each operand
    python: Callable[..., Any] | None = None  # what replays it, if that is no function of Paddle's or NumPy's
    respell: Callable[[Node, set[Value]], None] | None = None  # edits a node, given the values that are used
    warns: tuple[int, ...] | None = None  # of an array form that may warn: operands that are finite if its result is

    # Its other forms
    pure: OpDef | None = None  # writes nothing, and gives its results and then the new value of each written operand
    assignment: Callable[..., Any] | None = None  # gives the `Write` that it makes, if that is to a part of its operand
    on_arrays: OpDef | None = None
    original: OpDef | None = None  # what a pure or an array form stands for
    out_of_place: str = ""  # the function that gives what this one writes

    @property
    def name(self) -> str:
        return f"{self.namespace}.{self.attribute}" if self.namespace else self.attribute

    def is_sized(self, args: Sequence[Any], kwargs: Mapping[str, Any], holds_tensor: Callable[[Any], bool]) -> bool:
        """Whether the shape of this call's result may depend on the values in a tensor."""
        if self.sized_by_values or (self.sized_when is not None and self.sized_when(args, kwargs)):
            return True
        given = (*enumerate(args), *kwargs.items())
        return any(holds_tensor(value) for parameter, value in given if parameter in self.sized_by)


OPS: dict[str, OpDef] = {}
CALLS: dict[str, OpDef] = {}  # those that a program calls by name, or by an operator

_KINDS = {
    **dict.fromkeys(("numpy", "numpy.linalg", "ndarray", "changed"), Kind.NUMPY),
    **dict.fromkeys(("", "scalar"), Kind.PRIMITIVE),
    "operator": Kind.OPERATOR,
    "astjit": Kind.OWN,
}


def define(name: str, kind: Kind | None = None, **facts: Any) -> OpDef:
    """Add one operation. The facts are fields of `OpDef`."""
    assert name not in OPS, f"{name} is defined twice"
    namespace, _, attribute = name.rpartition(".")
    OPS[name] = op = OpDef(namespace, attribute, kind or _KINDS.get(namespace, Kind.PADDLE), **facts)
    if op.kind in (Kind.OPERATOR, Kind.PADDLE, Kind.NUMPY):
        CALLS[name] = op
    return op


def declare(namespace: str, names: str, **facts: Any) -> None:
    """Add operations that have no decomposition, and so are replayed as calls. Names are separated by spaces."""
    for name in names.split():
        define(f"{namespace}.{name}", **facts)


def operation(*names: str, **facts: Any) -> Callable[[Function], Function]:
    """Add operations, with the decorated function as their decomposition."""

    def register(function: Function) -> Function:
        for name in names:
            define(name, decomposition=function, **facts)
        return function

    return register


def pure_form(name: str) -> Callable[[Function], Function]:
    """Give an operation that writes or draws a pure form, with the decorated function as its decomposition."""

    def register(function: Function) -> Function:
        op = OPS[name]
        like = OPS.get(op.out_of_place, op)
        facts = {fact: getattr(like, fact) for fact in ("saves", "takes_none", "calls")}
        op.pure = define(f"pure.{name}", Kind.PURE, decomposition=function, original=op, fallible=op.fallible, **facts)
        return function

    return register


# The keywords, aliases included, through which Paddle takes a size or an axis. Most of them accept a tensor.
_SIZE_KEYWORDS = """
    axes axis axis1 axis2 bins chunks col destination dilation dilations dim dim0 dim1 dim2 dims end ends frame_length
    groups hop_length k keepdim kernel_size kernel_sizes length maxlen n n_fft normalized_shape num num_classes
    num_columns num_or_indices num_or_sections num_rows num_samples offset out_shape out_size output_size output_sizes
    pad padding paddings perm r repeat_times repeats row s scale_factor sections shape shape_or_dtype size sizes
    source split_size_or_sections split_sizes start start_axis start_dim end_dim starts step steps stop stop_axis
    stride strides window_length m indices_or_sections
"""
_MOST_POSITIONS = 16  # sizes may be spread out, as in `x.reshape(a, b, c)`


def after(operands: int, keywords: str = _SIZE_KEYWORDS) -> tuple[int | str, ...]:
    """The `sized_by` of a function whose leading parameters are data, and whose others may be sizes or axes."""
    return (*range(operands, _MOST_POSITIONS), *keywords.split())


def argument(args: Sequence[Any], kwargs: Mapping[str, Any], position: int, keyword: str, default: Any = None) -> Any:
    """What a call gives for one parameter."""
    return args[position] if position < len(args) else kwargs.get(keyword, default)


def first(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
    """The `writes` of an ordinary in-place operation."""
    return args[:1] or [kwargs[name] for name in DATA_KEYWORDS if name in kwargs][:1]


def first_if(position: int, keyword: str) -> Writes:
    """The `writes` of a function that works in place when a flag says so."""
    return lambda args, kwargs: first(args, kwargs) if argument(args, kwargs, position, keyword) else []


def given_at(position: int, keyword: str) -> Writes:
    """The `writes` of a function that writes into an optional argument, such as `out`."""
    return lambda args, kwargs: [out for out in [argument(args, kwargs, position, keyword)] if out is not None]
