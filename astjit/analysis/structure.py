"""The parts of a syntax tree: ways to walk it, the blocks of a statement, and the parameters of a function."""

from collections.abc import Iterable, Iterator

import gast

FUNCTIONS = (gast.FunctionDef, gast.AsyncFunctionDef, gast.Lambda)


def walk_scope(nodes: Iterable[gast.AST]) -> Iterator[gast.AST]:
    """The nodes and their descendants, leaving out the bodies of nested functions and classes."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        yield node
        pending += evaluated_parts(node)


def levels(tree: gast.AST) -> Iterator[list[gast.AST]]:
    """The nodes at each depth, from the root down. It does not recurse, so no tree is too deep for it."""
    level = [tree]
    while level:
        yield level
        level = [child for node in level for child in gast.iter_child_nodes(node)]


def evaluated_parts(node: gast.AST) -> Iterable[gast.AST]:
    """The children of a node that run in the scope where it stands: of a definition, all but the body."""
    if isinstance(node, gast.ClassDef):
        return [*node.decorator_list, *node.bases, *node.keywords]
    if not isinstance(node, FUNCTIONS):
        return gast.iter_child_nodes(node)
    annotations = [parameter.annotation for parameter in parameters(node)]
    parts = [*getattr(node, "decorator_list", ()), *node.args.defaults, *node.args.kw_defaults, *annotations]
    return filter(None, [*parts, getattr(node, "returns", None)])


def blocks_of(statement: gast.AST) -> Iterator[list[gast.AST]]:
    """The lists of statements that a compound statement and its clauses hold. A definition has none."""
    if isinstance(statement, (*FUNCTIONS, gast.ClassDef)):
        return
    for owner in (statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
        yield from filter(None, (getattr(owner, label, None) for label in ("body", "orelse", "finalbody")))


def first_line(node: gast.AST) -> int:
    """The line on which a node starts, which for a definition is that of its first decorator."""
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def parameters(function: gast.AST) -> list[gast.Name]:
    arguments = function.args
    listed = [*arguments.posonlyargs, *arguments.args, arguments.vararg, *arguments.kwonlyargs, arguments.kwarg]
    return [parameter for parameter in listed if parameter is not None]


def defaults_of(function: gast.AST) -> dict[str, gast.AST]:
    """The expression of each parameter that has a default."""
    signature = function.args
    positional = [*signature.posonlyargs, *signature.args]
    written = [*zip(positional[::-1], signature.defaults[::-1]), *zip(signature.kwonlyargs, signature.kw_defaults)]
    return {parameter.id: value for parameter, value in written if value}
