"""The passes in their order, and the limits on what they take."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice

import gast

from astjit.analysis.cfg import control_flow
from astjit.analysis.integers import integer_names
from astjit.analysis.live_names import Liveness
from astjit.analysis.scopes import scope_of
from astjit.analysis.structure import levels, walk_scope
from astjit.transformers.base import Facts, RegionPlan, Transformer
from astjit.transformers.branches import BooleanOperators, Branches
from astjit.transformers.calls import Calls, NumPyCalls
from astjit.transformers.concurrency import Concurrency
from astjit.transformers.generators import Generators
from astjit.transformers.joins import Joins
from astjit.transformers.loops import Iteration, Loops
from astjit.transformers.operators import Operators, Subscripts
from astjit.transformers.partition import Partition
from astjit.transformers.state import Attributes, NonLocalState

Passes = Sequence[type[Transformer]]
PASSES: Passes = (
    Partition,
    NonLocalState,
    Concurrency,
    Branches,
    BooleanOperators,
    Joins,
    Loops,
    Iteration,
    Generators,
    NumPyCalls,
    Calls,
    Attributes,
    Subscripts,
    Operators,
)

MAX_NODES = 200_000
MAX_DEPTH = 100

_EVALUATORS = ("eval", "exec")
_FRAME_READERS = frozenset({"locals", "vars", "dir", "breakpoint", *_EVALUATORS})


class Unconvertible(Exception):
    """The function cannot be divided into regions."""

    def __init__(self, code: str, message: str, line: int) -> None:
        super().__init__(message)
        self.code = code
        self.line = line


@dataclass(frozen=True)
class Rewritten:
    tree: gast.FunctionDef
    regions: list[RegionPlan]


def rewrite(
    function: gast.FunctionDef,
    *,
    eager_lines: Collection[int] = (),
    numpy_calls: Collection[gast.Call] = (),
    shadowed: Collection[str] = (),
    free: Collection[str] = (),
    class_name: str = "",
    inline: bool = False,
    passes: Passes = PASSES,
) -> Rewritten:
    """Rewrite the tree in place: into regions and eager statements, or, if `inline`, for its caller's recording."""
    has_no_region = all(line in eager_lines for line in range(function.lineno, function.end_lineno + 1))
    constructs = check_convertible(function, inline or has_no_region)
    scope, flow = scope_of(function, free), control_flow(function)
    liveness = Liveness(flow, scope, is_exposed=not inline and any(map(_may_read_frame, walk_scope(function.body))))
    facts = Facts(constructs, scope, flow, liveness, class_name, eager_lines, numpy_calls, inline)
    facts.integers = () if inline else integer_names(function, scope, shadowed)
    for transformer in passes:
        transformer(facts).run(function)
    return Rewritten(function, facts.regions)


def check_convertible(function: gast.FunctionDef, keeps_locals: bool = False) -> set[type]:
    """Raise Unconvertible, or give the kinds of node in the function. Code with no region `keeps_locals` intact."""
    if isinstance(function, gast.AsyncFunctionDef):
        raise Unconvertible("AJ102", "a coroutine runs as it was written", function.lineno)
    nodes = _nodes_within_limits(function)
    if not keeps_locals:
        _check_frame_is_private(function)
    return set(map(type, nodes))


def too_large(line: int) -> Unconvertible:
    return Unconvertible("AJ302", f"the function has over {MAX_NODES:,} syntax nodes", line)


def _nodes_within_limits(function: gast.FunctionDef) -> list[gast.AST]:
    nodes = []
    for depth, level in enumerate(islice(levels(function), 1, None), 1):  # without the function itself
        nodes += level
        if len(nodes) > MAX_NODES:
            raise too_large(function.lineno)
        if depth == MAX_DEPTH:
            raise Unconvertible("AJ302", f"the function is nested over {MAX_DEPTH} levels deep", function.lineno)
    return nodes


def _check_frame_is_private(function: gast.FunctionDef) -> None:
    """Refuse a call that reads the frame, since a replayed region binds only the names that the source reads."""
    for node in walk_scope(function.body):
        if (reader := _called_builtin(node)) in _FRAME_READERS:
            given_namespace = len(node.args) > (reader in _EVALUATORS)
            if not given_namespace:
                raise Unconvertible("AJ102", f"`{reader}` can read any local variable", node.lineno)


def _may_read_frame(node: gast.AST) -> bool:
    """Whether only a run can tell: the namespace of an `eval` may be None, and a frame may be this function's own."""
    return _called_builtin(node) in _EVALUATORS or (isinstance(node, gast.Attribute) and node.attr == "f_locals")


def _called_builtin(node: gast.AST) -> str | None:
    """The `name` in a call of `name` or of `builtins.name`."""
    match node:
        case gast.Call(func=gast.Name(id=name) | gast.Attribute(value=gast.Name(id="builtins"), attr=name)):
            return str(name)
    return None
