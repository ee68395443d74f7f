"""The graph: typed values, nodes in blocks, and blocks in a tree.

It is plain data: whatever lives outside it, a weight as much as an argument, is one of its numbered inputs.

A graph holds the paths that recordings took. Paths part at a `Switch`, and meet again only by a `Jump`, back to an
enclosing `Loop` or on to the end of an enclosing `Join`. So a value is visible in the rest of its block and in every
block below it. A run that leaves the known paths *exits*: it undoes what it did and gives no result, and the statements
run as Python.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from astjit.diagnostics.diagnostic import Location
from astjit.ir.dtypes import ROW_MAJOR, DType, Layout, dtype_named


@dataclass(frozen=True)
class Varying:
    """A size known only at run time, which was `example` when recorded. Lowering replaces it by a `Value`."""

    example: int


@dataclass(frozen=True, init=False)
class TensorType:
    dtype: DType
    shape: tuple[Size, ...]
    requires_grad: bool
    device: str  # "numpy" for an ndarray
    layout: Layout

    def __init__(
        self, dtype: str, shape: Any, requires_grad: bool = False, device: str = "cpu", layout: Layout = ROW_MAJOR
    ) -> None:
        vars(self).update(
            dtype=dtype_named(dtype), shape=shape, requires_grad=requires_grad, device=device, layout=layout
        )

    @property
    def example_shape(self) -> tuple[int, ...]:
        return tuple(size if isinstance(size, int) else size.example for size in self.shape)

    @property
    def is_static(self) -> bool:
        return all(isinstance(size, int) for size in self.shape)


@dataclass(frozen=True)
class ScalarType:
    """A Python or NumPy number of exactly this class."""

    kind: type


@dataclass(frozen=True)
class ListType(ScalarType):
    """A Python list of one or more tensors that `item` describes. Like a number, it is in no kernel's memory."""

    item: TensorType  # it requires a gradient if any of them does


@dataclass(eq=False)
class Value:
    """A tensor, a number or a list: an input, a parameter or a node's result. It is defined once."""

    type: TensorType | ScalarType
    example: Any = None  # what a scalar was when recorded
    name: str = ""  # the user's name for an input or a loop variable
    is_weight: bool = False  # an input that is a Layer's parameter or buffer, which `freeze=True` may pack
    is_coarse: bool = False  # a weight whose elements seem to be exact in bfloat16; only a hint, which packing checks
    packed_as: tuple[Layout, ...] = ()  # the forms that other variants have made of a weight; only a hint
    is_strided: bool = False  # eager's may not be contiguous; for an input tensor only a hint, as no guard holds it

    @property
    def tensor(self) -> TensorType:
        assert isinstance(self.type, TensorType)
        return self.type


Size = int | Varying | Value


class Blank(Enum):
    TENSOR = "an argument that a call requires and never reads"


# What Paddle and NumPy call the first parameter of a function that takes a view or writes in place.
DATA_KEYWORDS = ("self", "input", "x", "arr", "data", "obj", "a", "ary", "array", "object", "m", "v")


@dataclass(eq=False)
class Node:
    """One call. `op` names an `OpDef`: of a recorded call ("paddle.add"), of a primitive ("add"), or of a pass's own.

    Arguments are constants and Values, nested in tuples, lists, dicts and slices. `result` mirrors what the call
    returns: a Value, or tuples and lists of Values and None.
    """

    op: str
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    result: Any = None
    callee: str = ""  # the name of the function that replays it, if the operation's name does not settle that
    location: Location | None = None
    grad_enabled: bool = False
    writes: tuple[Value, ...] = ()  # operands that the call changes in place

    @property
    def operands(self) -> list[Value]:
        """The Values that it reads. Its data comes first, even where all are given by keyword in another order."""
        if self.args:
            return _collect(self.kwargs.values(), _collect(self.args, []))
        data = {name: self.kwargs[name] for name in DATA_KEYWORDS if name in self.kwargs}
        return _collect((data | self.kwargs).values(), [])

    @property
    def results(self) -> list[Value]:
        return [self.result] if type(self.result) is Value else values_in(self.result)

    def copy(self) -> Node:
        """A shallow copy, made in a fifth of the time that `dataclasses.replace` takes."""
        node = object.__new__(Node)
        node.__dict__.update(self.__dict__)
        return node


@dataclass(eq=False)
class Return:
    """End the run, which gives `(index, *values)`. The index tells the caller which path it took."""

    index: int
    values: tuple[Value | None, ...]


@dataclass(eq=False)
class Switch:
    """Go on in the arm that equals the scalar `subject`, or exit if there is none."""

    subject: Value
    arms: dict[Any, Block]
    location: Location | None = None


@dataclass(eq=False)
class Loop:
    """Bind `params` to `initial` and run `body`, which also holds whatever follows the loop."""

    params: tuple[Value, ...]
    initial: tuple[Value, ...]
    body: Block
    location: Location | None = None

    @property
    def entry(self) -> Block:
        """The block that a jump leads to, in which the parameters are visible."""
        return self.body


@dataclass(eq=False)
class Join:
    """Run `body`, whose paths meet again at `after`. That sees the `params`, and nothing else that `body` defines."""

    params: tuple[Value, ...]
    body: Block
    after: Block
    location: Location | None = None
    label: Any = None  # what later recordings know it by

    @property
    def entry(self) -> Block:
        return self.after


@dataclass(eq=False)
class Jump:
    """Bind the parameters of an enclosing loop or join to `values`, all at once, and go on at its `entry`."""

    target: Target
    values: tuple[Value, ...]


Target = Loop | Join
End = Return | Switch | Loop | Join | Jump


@dataclass(eq=False)
class Block:
    """Nodes that run in order, and the terminator that says where the run goes on."""

    nodes: list[Node] = field(default_factory=list)
    end: End | None = None  # None while it is being built, or if its recording broke off

    @property
    def children(self) -> list[Block]:
        if isinstance(self.end, Switch):
            return list(self.end.arms.values())
        if isinstance(self.end, Join):
            return [self.end.body, self.end.after]
        return [self.end.body] if isinstance(self.end, Loop) else []

    @property
    def successors(self) -> list[Block]:
        """The blocks that may run next, other than by a jump back. They all come later in `Graph.blocks`."""
        if isinstance(self.end, Jump):
            return [self.end.target.after] if isinstance(self.end.target, Join) else []
        return [self.end.body] if isinstance(self.end, Join) else self.children

    @property
    def target(self) -> Target | None:
        """The loop or the join whose parameters its end binds."""
        return self.end.target if isinstance(self.end, Jump) else self.end if isinstance(self.end, Loop) else None

    @property
    def bindings(self) -> list[tuple[Value, Value]]:
        """Each of those parameters, with the value that this block gives it."""
        match self.end:
            case (Loop(initial=values) as target) | Jump(target, values):
                return list(zip(target.params, values))
        return []


@dataclass(eq=False)
class Graph:
    inputs: list[Value] = field(default_factory=list)
    body: Block = field(default_factory=Block)
    name: str = "graph"
    is_mixed: bool = False  # it is a part of one with several paths, whose examples may come from different runs

    def blocks(self) -> Iterator[Block]:
        """Every block, each before those below it, and a join's body before what follows that."""
        pending = [self.body]
        while pending:
            block = pending.pop()
            yield block
            pending.extend(reversed(block.children))

    def nodes(self) -> Iterator[Node]:
        return (node for block in self.blocks() for node in block.nodes)

    def loops(self) -> list[Loop]:
        return [block.end for block in self.blocks() if isinstance(block.end, Loop)]

    def targets(self) -> list[Target]:
        return [block.end for block in self.blocks() if isinstance(block.end, Target)]


_LEAVES = frozenset({int, float, bool, str, type(None)})  # most arguments, which every pass has to get past


def subscript_items(subscript: Any) -> tuple[Any, ...]:
    return subscript if isinstance(subscript, tuple) else (subscript,)


def leaves_of(tree: Any) -> list[Any]:
    """The items of nested tuples and lists, in order. Anything else is its own only leaf."""
    return [leaf for item in tree for leaf in leaves_of(item)] if isinstance(tree, tuple | list) else [tree]


def values_in(tree: Any) -> list[Value]:
    """The Values in nested arguments, in order."""
    return _collect((tree,), [])


def _collect(items: Iterable[Any], found: list[Value]) -> list[Value]:
    for item in items:
        if type(item) is Value:
            found.append(item)
        elif type(item) in _LEAVES:
            continue
        elif isinstance(item, (tuple, list)):
            _collect(item, found)
        elif isinstance(item, dict):
            _collect(item.values(), found)
        elif isinstance(item, slice):
            _collect((item.start, item.stop, item.step), found)
    return found


def map_values(function: Callable[[Value], Any], tree: Any) -> Any:
    """A copy of nested arguments, with each Value replaced."""
    kind = type(tree)
    if kind is Value:
        return function(tree)
    if kind is tuple or kind is list:
        return kind([item if type(item) in _LEAVES else map_values(function, item) for item in tree])
    if isinstance(tree, dict):
        return {key: map_values(function, item) for key, item in tree.items()}
    if kind is slice:
        return slice(*map_values(function, (tree.start, tree.stop, tree.step)))
    return tree
