"""Finding a live function's source, and compiling a changed tree in its place.

Source is trusted only if compiling it gives the live code again, so a file edited after import is never mistaken for
what runs. Both compilations put the function in a *scaffold*: its enclosing classes and functions, emptied. That gives
it the same qualified name, private names and free variables as the original.
"""

import __future__

import ast
import contextlib
import copy
import functools
import inspect
import linecache
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

import gast

from astjit.analysis.structure import first_line

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef


@dataclass(frozen=True)
class FunctionSource:
    """A function's definition, with all that it takes to compile it again by itself."""

    definition: ast.FunctionDef  # bare: no decorators, defaults or annotations
    enclosing: tuple[Definition, ...]
    imported: tuple[str, ...]  # CPython compiles `name.method()` differently when the module imports `name`
    path: str
    free: tuple[str, ...]
    flags: int

    @property
    def class_name(self) -> str:
        """The class that mangles this function's private names."""
        return next((scope.name for scope in reversed(self.enclosing) if isinstance(scope, ast.ClassDef)), "")

    def tree(self) -> gast.FunctionDef:
        """A new tree, which the caller may change."""
        return gast.ast_to_gast(self.definition)

    def compile(self, definition: ast.FunctionDef) -> CodeType:
        """The code of `definition`, as if it stood where the function does."""
        imports = [ast.Import([ast.alias(name)]) for name in self.imported]
        module = ast.Module([*map(ast.fix_missing_locations, imports), self._scaffold(definition)], [])
        with _no_syntax_warnings():
            code = compile(module, self.path, "exec", self.flags, dont_inherit=True)
        for name in [*map(_name_of, self.enclosing), definition.name]:
            code = _nested(_nested(code, f"<generic parameters of {name}>") or code, name)
        return code

    def _scaffold(self, statement: ast.stmt) -> ast.stmt:
        free = [name for name in self.free if name != "__class__" or not self.class_name]
        for scope in reversed(self.enclosing):
            if isinstance(scope, ast.ClassDef):
                statement = _replace(scope, bases=[], keywords=[], body=[statement], decorator_list=[])
            else:
                parameters = [ast.copy_location(ast.arg(name), scope) for name in free]
                arguments = ast.arguments([], parameters, None, [], [], None, [])
                statement = _replace(_bare(scope), args=arguments, body=[statement])
                free = []
        return statement


def find_source(code: CodeType, module_globals: dict[str, Any] | None = None) -> FunctionSource | None:
    """The source that compiles to this very code, or None."""
    for _ in range(2):
        lines = linecache.getlines(code.co_filename, module_globals)
        texts = _excerpt(lines, code.co_firstlineno), "".join(lines)
        for source in (candidate for text in texts for candidate in _candidates(code, text)):
            with contextlib.suppress(SyntaxError):
                if _fingerprint(source.compile(source.definition)) == _fingerprint(code):
                    return source
        linecache.checkcache(code.co_filename)  # the cached text may be older than a reloaded module
    return None


def _excerpt(lines: list[str], line: int) -> str:
    """A file's imports and the one top-level definition around a line, as far as the left margin tells.

    It is only a guess, which saves parsing thousands of lines for each of Paddle's Layers.
    """
    starts = [index for index, text in enumerate(lines) if text.startswith(("def ", "class ", "@"))]
    start = max((index for index in starts if index < line), default=None)
    if start is None:
        return ""
    headers = (index for index in starts if index >= start and not lines[index].startswith("@"))
    header = next(headers, start)
    stop = next((index for index in starts if index > header), len(lines))
    return "".join([*lines[: starts[0]], "\n" * (start - starts[0]), *lines[start:stop]])


def _candidates(code: CodeType, text: str) -> Iterator[FunctionSource]:
    module = _parse(text)
    used = tuple(sorted(set(_imports(module)).intersection(_names(code))))
    flags = code.co_flags & __future__.annotations.compiler_flag
    for node, enclosing in _functions_at(code.co_firstlineno, module):
        # An interactive shell compiles each statement apart from the imports above it.
        for imports in dict.fromkeys([used, ()]) if _name_of(node) == code.co_name else ():
            yield FunctionSource(_bare(node), enclosing, imports, code.co_filename, code.co_freevars, flags)


@functools.lru_cache(maxsize=32)
def _parse(text: str) -> ast.Module:
    try:
        with _no_syntax_warnings():
            return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def _imports(node: ast.AST) -> Iterator[str]:
    """The names that a module binds by importing."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.alias):
            yield child.asname or child.name.partition(".")[0]
        elif not isinstance(child, Definition | ast.expr):
            yield from _imports(child)


def _functions_at(
    line: int, module: ast.Module
) -> Iterator[tuple[ast.FunctionDef | ast.Lambda, tuple[Definition, ...]]]:
    """The functions that start on a line, each with the scopes around it."""
    pending: list[tuple[Any, tuple[Definition, ...]]] = [(module, ())]
    while pending:
        node, enclosing = pending.pop()
        if isinstance(node, ast.FunctionDef | ast.Lambda) and first_line(node) == line:
            yield node, enclosing
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.stmt) or first_line(child) <= line <= (child.end_lineno or line):
                is_inside = isinstance(node, Definition) and (isinstance(child, ast.stmt) or child is node.body)
                pending.append((child, (*enclosing, node) if is_inside else enclosing))


def _bare(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> ast.FunctionDef:
    """The function without what its enclosing scope evaluates. A lambda becomes a `def`."""
    arguments = copy.deepcopy(_replace(node.args, defaults=[], kw_defaults=[None] * len(node.args.kwonlyargs)))
    for parameter in ast.iter_child_nodes(arguments):
        vars(parameter)["annotation"] = None
    body = [ast.copy_location(ast.Return(node.body), node.body)] if isinstance(node, ast.Lambda) else node.body
    blank: Any = ast.parse("def blank(): pass").body[0]
    fields = {"name": _name_of(node), "args": arguments, "body": body, "type_params": getattr(node, "type_params", [])}
    return _replace(ast.copy_location(blank, node), **fields, lineno=first_line(node))


def _replace(node: Any, **fields: Any) -> Any:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def _name_of(scope: Definition) -> str:
    return "<lambda>" if isinstance(scope, ast.Lambda) else scope.name


def _nested(code: CodeType, name: str) -> CodeType | None:
    return next((inner for inner in code.co_consts if isinstance(inner, CodeType) and inner.co_name == name), None)


def _names(code: CodeType) -> Iterator[str]:
    yield from (*code.co_names, *code.co_varnames, *code.co_freevars, *code.co_cellvars)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _fingerprint(value: Any) -> Any:
    """What decides a code object's behaviour, without its positions."""
    if isinstance(value, CodeType):
        signature = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount
        names = value.co_names, value.co_varnames, value.co_freevars, value.co_cellvars
        instructions = value.co_code, getattr(value, "co_exceptiontable", b"")
        return instructions, signature, names, value.co_flags & ~inspect.CO_NESTED, _fingerprint(value.co_consts)
    if isinstance(value, tuple | frozenset):
        return type(value)(map(_fingerprint, value))
    return type(value), value if isinstance(value, int) else repr(value)


@contextlib.contextmanager
def _no_syntax_warnings() -> Iterator[None]:
    """Hide the warnings that the user saw on import. `catch_warnings` would make once-only warnings show again."""
    filters: Any = warnings.filters
    entries = [("ignore", None, category, None, 0) for category in (SyntaxWarning, DeprecationWarning)]
    filters[:0] = entries
    try:
        yield
    finally:
        for entry in entries:
            with contextlib.suppress(ValueError):
                filters.remove(entry)
