"""Drops what generated code does not need, and names its variables.

A variable is one `ast.Name` object, wherever it appears. A name is used again once its value is dead, so that an eager
run holds no more tensors than the model's source would.
"""

import ast
import itertools
from collections import Counter
from collections.abc import Container, Iterator

Body = list[ast.stmt]


def tidy(body: Body, variables: set[ast.Name], taken: Container[str]) -> Body:
    """The body, in which each of the variables gets its present name with a number after it."""
    reads = Counter(name for statement in body for name in _reads(statement, variables))
    body = _without_dead(body, reads, variables)
    _name(_lifetimes(body, variables), taken)
    return _without_idle(body)


def _names(tree: ast.AST, variables: set[ast.Name]) -> list[ast.Name]:
    return [each for each in ast.walk(tree) if isinstance(each, ast.Name) and each in variables]


def _is_binding(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name | ast.Tuple)


def _reads(statement: ast.stmt, variables: set[ast.Name]) -> Iterator[ast.Name]:
    if isinstance(statement, ast.If | ast.While):
        yield from _names(statement.test, variables)
        for inner in (*statement.body, *statement.orelse):
            yield from _reads(inner, variables)
    else:
        yield from _names(statement.value if _is_binding(statement) else statement, variables)  # type: ignore[attr-defined]


def _without_dead(body: Body, reads: Counter[ast.Name], variables: set[ast.Name]) -> Body:
    kept = []
    for statement in reversed(body):
        if isinstance(statement, ast.If | ast.While):
            statement.orelse = _without_dead(statement.orelse, reads, variables)
            statement.body = _without_dead(statement.body, reads, variables)
        bound = _names(statement.targets[0], variables) if _is_binding(statement) else []  # type: ignore[attr-defined]
        if bound and not any(reads[name] for name in bound):
            reads.subtract(_reads(statement, variables))
        else:
            kept.append(statement)
    return kept[::-1]


def _lifetimes(body: Body, variables: set[ast.Name]) -> dict[ast.Name, list[int]]:
    """The first and the last moment at which each variable matters, in the order of the first."""
    spans: dict[ast.Name, list[int]] = {}
    clock = itertools.count()

    def mention(tree: ast.AST) -> None:
        now = next(clock)
        for name in _names(tree, variables):
            spans.setdefault(name, [now, now])[1] = now

    def follow(statements: Body) -> None:
        for statement in statements:
            start = next(clock)
            if isinstance(statement, ast.If | ast.While):
                mention(statement.test)
                follow([*statement.body, *statement.orelse])
            elif isinstance(statement, ast.Assign):
                mention(statement.value)
                mention(statement.targets[0])
            else:
                mention(statement)
            if isinstance(statement, ast.While):  # the next round needs whatever came from before the loop
                end = next(clock)
                for span in spans.values():
                    span[1] = end if span[0] < start < span[1] else span[1]

    follow(body)
    return spans


def _name(spans: dict[ast.Name, list[int]], taken: Container[str]) -> None:
    busy_until: dict[str, int] = {}
    for variable, (first, last) in spans.items():
        candidates = (f"{variable.id}{number}" for number in itertools.count())
        variable.id = next(name for name in candidates if name not in taken and busy_until.get(name, -1) < first)
        busy_until[variable.id] = last


def _without_idle(body: Body) -> Body:
    """The body less each `t0 = t0`."""
    kept = []
    for statement in body:
        match statement:
            case ast.Assign([ast.Name(target)], ast.Name(source)) if target == source:
                continue
            case ast.If() | ast.While():
                statement.body = _without_idle(statement.body) or [ast.Pass()]
                statement.orelse = _without_idle(statement.orelse)
        kept.append(statement)
    return kept
