"""Foreseeing how a run divides a function and its helpers: which statements it leaves to Python, and why.

One split causes others. A region may write only into the arrays that it made, so a write stays in the graph only if no
eager statement, here or in a helper, comes between it and the making of its array.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import gast

from astjit.analysis.entries import infer_converted, targets
from astjit.analysis.hostwork import HostWork, array_write, host_work, is_array, spelling
from astjit.analysis.inference.lattice import NONE, Array, Container, Made, Member, Named, Type, single
from astjit.analysis.inference.whole_program import Facts, Function, matched
from astjit.analysis.likely import likely_work, lists_constants
from astjit.analysis.structure import blocks_of, walk_scope
from astjit.ops import CALLS

_COPY_AS_A_RULE = ("numpy.array", "numpy.asarray", "numpy.ascontiguousarray", "numpy.einsum", "numpy.meshgrid")
_VIEWS = {name for name, op in CALLS.items() if op.view and name.startswith("numpy.") and name not in _COPY_AS_A_RULE}
_CLAUSES = ("handlers", "cases")
_LATE_WRITE = "this writes into a NumPy array that was made before a split, so it runs as Python too"
_LATE_HELP = "make the array after the last split, or build a new value, as with `np.where`"


@dataclass(eq=False)
class Division:
    """The host work in one run of a function, and the division of each helper that it calls, where there is one."""

    facts: Facts
    work: list[HostWork] = field(default_factory=list)
    callees: dict[object, list[tuple[Function, "Division | None"]]] = field(default_factory=dict)  # by the call
    is_split: bool = False  # on its usual path


class Divisions:
    """Divides each run of a function once."""

    def __init__(self) -> None:
        self._known: dict[tuple[Facts, frozenset[str]], Division] = {}

    def of(self, facts: Facts, own: frozenset[str] = frozenset()) -> Division:
        """The division of a run. The parameters in `own` are arrays that its caller's region made."""
        if (facts, own) not in self._known:
            division = self._known[facts, own] = Division(facts)
            _Divider(self, division, own).run()
            if own and division.is_split:  # its regions are then its own, and every argument is from outside
                self._known[facts, own] = self.of(facts)
        return self._known[facts, own]


class _Divider:
    """Walks a function with the set of variables whose arrays the current region made, until no more splits appear."""

    def __init__(self, divisions: Divisions, division: Division, own: frozenset[str]) -> None:
        self._divisions = divisions
        self._division = division
        self._facts = facts = division.facts
        self._given = own
        self._writes = {node for node in facts.types if _is_write(node, facts)}
        self._working: set[gast.AST] = set()  # the nodes of the host work
        for work in host_work(facts):
            if not (work.node in self._writes and work.code == "AJ208") and not lists_constants(work.node, facts):
                self._add(work)
        for work in likely_work(facts):
            if work.node not in self._working:
                self._add(work)
        self._eager: set[gast.AST] = set()  # statements that run as Python for what their own lines do
        self._divided: set[gast.AST] = set()  # those, and the statements around them

    def run(self) -> None:
        facts, division, count = self._facts, self._division, -1
        passes_arrays = any(_may_be_array(one) for _, given in facts.applications.values() for one in given.all())
        if (self._writes or passes_arrays) and isinstance(facts.node.body, list):
            while count < len(self._eager):
                count = len(self._eager)
                self._block(facts.node.body, set(self._given))
        for site in facts.applications:
            if site not in division.callees:
                self._call(site, set())
        causes = filter(self._splits, [*self._working, *division.callees])
        division.is_split = any(not _is_in_an_early_exit(cause, facts) for cause in causes)

    def _add(self, work: HostWork) -> None:
        self._division.work.append(work)
        self._working.add(work.node)

    def _splits(self, node: object) -> bool:
        callees = self._division.callees.get(node, ())
        return node in self._working or any(division and division.is_split for _, division in callees)

    def _block(self, statements: list[gast.AST], own: set[str]) -> set[str]:
        for statement in statements:
            if statement in self._facts.types:
                own = self._statement(statement, own)
        return own

    def _statement(self, statement: gast.AST, own: set[str]) -> set[str]:
        """Look at a statement, and give the variables that hold the region's own arrays after it."""
        blocks = list(blocks_of(statement))
        inner = {node for block in blocks for node in block}.union(*(getattr(statement, n, ()) for n in _CLAUSES))
        header = [part for part in gast.iter_child_nodes(statement) if part not in inner]
        nodes = list(walk_scope(header if blocks else [statement]))
        own = set() if statement in self._eager else own
        for node in nodes:
            if node in self._facts.applications:
                self._call(node, own)
        is_eager_anyway = any(self._splits(node) for node in nodes if node not in self._writes)
        for write in self._writes.intersection(nodes) - self._working:
            self._write(write, own, is_eager_anyway)
        if any(map(self._splits, nodes)):
            self._eager.add(statement)
            self._divided.add(statement)
        else:
            own = self._bind(statement, own)

        after = set() if statement in self._eager else set(own)
        ends_region = False
        for block in blocks:  # an arm is judged as if it were the only one that ever runs
            after |= self._block(block, own if self._divided.isdisjoint(block) else set())
            if not self._divided.isdisjoint(block):
                self._divided.add(statement)
                ends_region |= not isinstance(block[-1], gast.Return | gast.Raise)
        return set() if ends_region else after

    def _write(self, node: gast.AST, own: set[str], is_eager_anyway: bool) -> None:
        """Report a write into an array that is not the region's own."""
        array = node.target if isinstance(node, gast.AugAssign) else node.value
        if self._is_own(array, own):
            return
        if not self._is_own(array, self._made_here):
            self._add(array_write(node))
        elif not is_eager_anyway and _is_divided_again(self._facts):
            self._add(HostWork(node, "AJ208", _LATE_WRITE, _LATE_HELP))

    @cached_property
    def _made_here(self) -> set[str]:
        """The variables that would hold the region's own arrays, were the function never split."""
        own: set[str] = set()
        for node in self._facts.types:
            own |= self._bind(node, own)
        return own

    def _bind(self, statement: gast.AST, own: set[str]) -> set[str]:
        if isinstance(statement, gast.For):
            pairs = [(statement.target, statement.iter)]
        elif isinstance(statement, gast.Assign | gast.AnnAssign) and statement.value:
            pairs = [(target, statement.value) for target in getattr(statement, "targets", None) or [statement.target]]
        else:
            return own
        made, lost = set[str](), set[str]()
        for target, value in pairs:
            if parts := getattr(target, "elts", None):
                values = getattr(value, "elts", ())
                pairs += zip(parts, values if len(values) == len(parts) else [value] * len(parts))
            elif isinstance(target, gast.Name | gast.Attribute):
                (made if self._is_own(value, own) else lost).add(spelling(target))
        return own - lost | made

    def _is_own(self, node: gast.AST, own: set[str]) -> bool:
        """Whether the region may write into an array: it made it, or it is a plain subscript of one that it made."""
        types = self._facts.types
        if isinstance(node, gast.Name | gast.Attribute):
            return spelling(node) in own
        if isinstance(node, gast.Subscript):
            indices = getattr(node.slice, "elts", [node.slice])
            copies = any(isinstance(single(types.get(index)), Array | Container) for index in indices)
            return copies or self._is_own(node.value, own)
        if isinstance(node, gast.Call) and node in self._facts.applications:
            return not _gives_a_view(self._facts.applications[node][0])
        return True

    def _call(self, site: object, own: set[str]) -> None:
        """Divide the user's functions that a call or a decorator runs. One that is given too much does not run."""
        callee, arguments = self._facts.applications[site]
        found = self._division.callees[site] = []
        for function in targets(callee):
            if function.eager or (
                len(arguments.positional) > len(function.positional) and not function.node.args.vararg
            ):
                continue
            if any(isinstance(atom, Made) for atom in callee):
                facts = infer_converted(function)
            else:
                facts = self._facts.program.infer(function, matched(function, arguments))
            given = frozenset(self._own_parameters(site, function, own))
            found.append((function, self._divisions.of(facts, given) if facts else None))

    def _own_parameters(self, site: object, function: Function, own: set[str]) -> Iterator[str]:
        if not isinstance(site, gast.Call):
            return
        pairs = [*zip(function.positional, site.args), *((k.arg, k.value) for k in site.keywords)]
        for name, value in pairs:
            if _may_be_array(self._facts.types[value]) and self._is_own(value, own):
                yield name


def _is_write(node: gast.AST, facts: Facts) -> bool:
    """Whether the node writes into an array. A number takes no subscript, so a value that may be either is an array."""
    if isinstance(node, gast.Subscript):
        return isinstance(node.ctx, gast.Store) and _may_be_array(facts.types[node.value])
    if not isinstance(node, gast.AugAssign) or isinstance(node.target, gast.Subscript):
        return False
    return is_array(facts.types[node]) or (_may_be_array(facts.types[node]) and _is_subscripted(node.target, facts))


def _is_subscripted(variable: gast.AST, facts: Facts) -> bool:
    owners = (node.value for node in facts.types if isinstance(node, gast.Subscript))
    return any(isinstance(owner, type(variable)) and spelling(owner) == spelling(variable) for owner in owners)


def _may_be_array(type_: Type) -> bool:
    return isinstance(single(type_ - NONE), Array)


def _gives_a_view(callee: Type) -> bool:
    atom = single(callee)
    if isinstance(atom, Member) and isinstance(atom.owner, Array):
        atom = Named(f"numpy.{atom.name}")
    return isinstance(atom, Named) and atom.path in _VIEWS


def _is_in_an_early_exit(node: object, facts: Facts) -> bool:
    """Whether the node is in an `if` with no `else` that returns, as for an empty input. Most runs never get there."""
    exits = (one.body for one in facts.types if isinstance(one, gast.If) and not one.orelse)
    line = getattr(node, "lineno", 0)
    return any(isinstance(body[-1], gast.Return) and body[0].lineno <= line <= body[-1].end_lineno for body in exits)


def _is_divided_again(facts: Facts) -> bool:
    """Whether a run makes regions of a function that has an eager statement. An installed one must use Paddle."""
    while isinstance(facts.outer, Facts):
        facts = facts.outer
    imports = (node for node in facts.types if isinstance(node, gast.Import | gast.ImportFrom))
    return "-packages" not in facts.path or any("paddle" in gast.unparse(node) for node in imports)
