"""What inference must know about a scope before it runs it: who else can rebind a name or change its contents."""

from collections import defaultdict
from dataclasses import dataclass, field

import gast

from astjit.analysis.structure import FUNCTIONS, evaluated_parts, parameters

_SCOPES = (*FUNCTIONS, gast.ClassDef)
_COMPREHENSIONS = (gast.ListComp, gast.SetComp, gast.DictComp, gast.GeneratorExp)
_TESTS = (gast.BoolOp, gast.Compare, gast.If, gast.IfExp, gast.UnaryOp)
_READING_CALLS = frozenset({"enumerate", "isinstance", "len", "list", "max", "min", "sorted", "sum", "tuple", "zip"})
_READING_METHODS = frozenset({"append", "get", "items", "keys", "values"})  # inference follows `append` itself


@dataclass
class Names:
    sites: dict[str, list[gast.AST]] = field(default_factory=lambda: defaultdict(list))  # where each local is bound
    attribute_sites: dict[str, list[gast.AST]] = field(default_factory=lambda: defaultdict(list))
    declared: set[str] = field(default_factory=set)  # `global` and `nonlocal`, here or in an inner scope
    volatile: set[str] = field(default_factory=set)  # may be rebound behind this scope's back
    escaping: set[str] = field(default_factory=set)  # other code may get hold of the value
    mentioned: set[str] = field(default_factory=set)  # names and attributes, here or in an inner scope
    foreign_attributes: set[str] = field(default_factory=set)  # stored on something other than `self`
    doubtful: set[str] = field(default_factory=set)  # tested by `isinstance` or counted by `range`: maybe no tensor
    tested: set[str] = field(default_factory=set)  # compared, or taken for true or false
    yields: bool = False


def scan(scope: gast.AST, known: dict[gast.AST, Names]) -> Names:
    """The names of a module, class, function or lambda. `known` keeps those of inner scopes, to stay linear."""
    if scope in known:
        return known[scope]
    names = known[scope] = Names()
    for parameter in parameters(scope) if isinstance(scope, FUNCTIONS) else ():
        names.sites[parameter.id].append(parameter)
    own_declarations: set[str] = set()
    pending = [(node, scope) for node in (scope.body if isinstance(scope.body, list) else [scope.body])]
    while pending:
        node, parent = pending.pop()
        if isinstance(node, gast.Name):
            _note_name(names, node, parent)
            continue
        if isinstance(node, gast.Global | gast.Nonlocal):
            own_declarations.update(node.names)
        elif isinstance(node, _SCOPES):
            _note_scope(names, node, scan(node, known))
        else:
            _note_other(names, node)
        is_clause = isinstance(node, gast.comprehension)  # its target is not a local of the scope
        pending += [(child, node) for child in ([node.iter, *node.ifs] if is_clause else evaluated_parts(node))]
    names.declared |= own_declarations & names.sites.keys()
    names.volatile |= names.declared
    return names


def _note_name(names: Names, node: gast.Name, parent: gast.AST) -> None:
    names.mentioned.add(node.id)
    if isinstance(parent, _TESTS):
        names.tested.add(node.id)
    if not isinstance(node.ctx, gast.Load):
        names.sites[node.id].append(node)
    elif not _only_reads(node, parent):
        names.escaping.add(node.id)


def _only_reads(node: gast.Name, parent: gast.AST) -> bool:
    """Whether this use of a name leaves its value unchanged, and out of other code's reach."""
    if isinstance(parent, gast.Subscript):
        return parent.slice is node or isinstance(parent.ctx, gast.Load)
    if isinstance(parent, gast.Attribute):
        return parent.attr in _READING_METHODS
    if isinstance(parent, gast.Call):
        return isinstance(parent.func, gast.Name) and parent.func.id in _READING_CALLS
    if isinstance(parent, gast.Assign):
        return all(isinstance(target, gast.Tuple | gast.List) for target in parent.targets)
    return isinstance(parent, gast.For | gast.comprehension | gast.Return | gast.Starred | gast.Compare | gast.If)


def _note_scope(names: Names, node: gast.AST, inner: Names) -> None:
    if not isinstance(node, gast.Lambda):
        names.sites[node.name].append(node)
    names.declared |= inner.declared
    names.escaping |= inner.mentioned
    names.mentioned |= inner.mentioned
    names.foreign_attributes |= inner.foreign_attributes
    for attribute, sites in inner.attribute_sites.items() if not isinstance(node, gast.ClassDef) else ():
        names.attribute_sites[attribute] += sites


def _note_other(names: Names, node: gast.AST) -> None:
    if isinstance(node, gast.Attribute):
        names.mentioned.add(node.attr)
        if not isinstance(node.ctx, gast.Load):
            names.attribute_sites[node.attr].append(node)
            if not (isinstance(node.value, gast.Name) and node.value.id == "self"):
                names.foreign_attributes.add(node.attr)
    elif isinstance(node, gast.Call):
        first = node.args[0] if node.args else None
        called = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
        if isinstance(first, gast.Name) and called in ("isinstance", "is_tensor", "type"):
            names.doubtful.add(first.id)
        elif called == "range":
            names.doubtful.update(name for argument in node.args for name in _terms(argument))
        elif buffer := registered_name(node):
            names.attribute_sites[buffer].append(node.args[1])
    elif isinstance(node, gast.alias):
        names.sites[node.asname or node.name.partition(".")[0]].append(node)
    elif isinstance(node, gast.Yield | gast.YieldFrom):
        names.yields = True
    elif isinstance(node, _COMPREHENSIONS):
        inner = (part for part in gast.walk(node) if isinstance(part, gast.NamedExpr))
        names.volatile.update(part.target.id for part in inner)
    elif isinstance(node, gast.MatchAs | gast.MatchStar | gast.MatchMapping):
        captured = node.rest if isinstance(node, gast.MatchMapping) else node.name
        if captured:
            names.sites[captured].append(node)


def _terms(node: gast.AST) -> list[str]:
    if isinstance(node, gast.BinOp):
        return _terms(node.left) + _terms(node.right)
    return [node.id] if isinstance(node, gast.Name) else []


def registered_name(call: gast.Call) -> str:
    """The attribute that a call such as `self.register_buffer("mask", ...)` sets."""
    if getattr(call.func, "attr", None) in ("register_buffer", "add_parameter", "add_sublayer") and len(call.args) > 1:
        name = getattr(call.args[0], "value", None)
        return name if isinstance(name, str) else ""
    return ""
