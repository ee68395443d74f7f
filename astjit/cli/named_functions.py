"""The functions that `FILE:FUNCTION` names, for `astjit check` and `astjit dump`."""

import difflib
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import gast

from astjit.cli.terminal import UsageError, shown

_DEFINITIONS = (gast.FunctionDef, gast.AsyncFunctionDef)


@dataclass(frozen=True)
class Definition:
    """A function in a file's tree, with the scopes around it."""

    node: gast.FunctionDef
    enclosing: tuple[gast.AST, ...]  # classes and functions

    @property
    def name(self) -> str:
        return ".".join(scope.name for scope in (*self.enclosing, self.node))

    @property
    def outer_functions(self) -> list[gast.AST]:
        return [scope for scope in self.enclosing if isinstance(scope, _DEFINITIONS)]


def definitions_in(node: gast.AST, enclosing: tuple[gast.AST, ...] = ()) -> Iterator[Definition]:
    """Every function below a node, at any depth."""
    for label in ("body", "handlers", "cases", "orelse", "finalbody"):
        for child in getattr(node, label, []):
            if isinstance(child, _DEFINITIONS):
                yield Definition(child, enclosing)
            opens_scope = isinstance(child, (*_DEFINITIONS, gast.ClassDef))
            yield from definitions_in(child, (*enclosing, child) if opens_scope else enclosing)


def split(target: str) -> tuple[str, str]:
    """The path and the function's name, if any, in an argument. A path may have a colon of its own."""
    path, colon, name = target.rpartition(":")
    if not colon or os.path.lexists(target) or not (os.path.exists(path) or re.fullmatch(r"[\w.*?]+", name)):
        return target, ""
    if os.path.isdir(path) or not path or not name:
        raise UsageError(f"{target}: name a function as FILE:FUNCTION, as in model.py:Net.forward")
    return path, name


def named(names: Collection[str], wanted: str, path: str) -> list[str]:
    """Of a file's qualified names: the one that is wanted, the methods of that class, or the one that ends like it."""
    if wanted in names:
        return [wanted]
    if methods := [name for name in names if name.rpartition(".")[0] == wanted]:
        return methods
    if len(ending := sorted({name for name in names if name.endswith(f".{wanted}")})) > 1:
        raise UsageError(f"{shown(path)}: {wanted} may be any of {', '.join(ending)}")
    return ending


def no_such_function(names: Collection[str], wanted: str, path: str) -> UsageError:
    close = difflib.get_close_matches(wanted, names, 1)
    hint = f"; did you mean {close[0]}?" if close else ""
    return UsageError(f"{shown(path)}: there is no function {wanted}{hint}")
