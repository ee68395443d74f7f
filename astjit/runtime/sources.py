"""Which functions are rewritten, and their source and rewritten code, kept for as long as the original lives."""

import ast
import builtins
import functools
import importlib
import inspect
import linecache
import marshal
import sys
import types
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import gast

from astjit import worker
from astjit.analysis import forecast
from astjit.analysis.scopes import mangle, names_in
from astjit.analysis.source import FunctionSource, find_source
from astjit.analysis.structure import walk_scope
from astjit.bridge.paddle_api import PADDLE_FOLDER
from astjit.cache.requests import Request
from astjit.ir.rewrite import reachable
from astjit.runtime import kinds
from astjit.runtime.recording.context import OWN_FOLDER, is_standard
from astjit.runtime.recording.recorder import MAX_OPERATIONS
from astjit.transformers import Rewritten, Unconvertible, rewrite
from astjit.transformers.binding import compile_tree, link
from astjit.transformers.rewriting import MAX_NODES, too_large

T = TypeVar("T")

# The standard modules whose Python is recorded like the user's. The others talk to the world.
_RECORDED_STANDARD = frozenset(
    "abc collections collections.abc contextlib copy copyreg dataclasses enum functools typing".split()
)
_HOST_PACKAGES = frozenset({"numpy", "scipy", "torch", "pandas", "matplotlib", "PIL", "cv2", "tqdm", "sklearn"})
_HOST_PADDLE = (
    "paddle.optimizer",
    "paddle.distributed.communication",
    "paddle.io",
    "paddle.jit",
    "paddle.framework.io",
)
_COMPILED_PADDLE = ("paddle.nn.layer", "paddle.vision.models", "paddle.distributed.parallel")
_OPERATIONS = (ast.BinOp, ast.UnaryOp, ast.AugAssign, ast.Compare, ast.Call)


@dataclass
class Original:
    """What is known of one code object. It must not refer to the code, or neither would ever be freed."""

    found: FunctionSource | None
    line: int

    @property
    def source(self) -> FunctionSource:
        if self.found is None:
            problem = "the function has no source, or its file has changed since it was loaded"
            raise Unconvertible("AJ101", problem, self.line)
        return self.found

    def rewritten(
        self, live: Mapping[str, Any], *, eager_lines: Collection[int] = (), inline: bool = False
    ) -> Rewritten:
        tree = self.tree()
        return rewrite(
            tree,
            eager_lines=eager_lines,
            numpy_calls=forecast.numpy_calls(tree, live),
            shadowed=[name for name, thing in live.items() if thing is not vars(builtins).get(name)],
            free=self.source.free,
            class_name=self.source.class_name,
            inline=inline,
        )

    def lines_that_read(self, lines: range, name: str) -> list[int]:
        names = (node for node in ast.walk(self.source.definition) if isinstance(node, ast.Name) and node.id == name)
        return sorted({node.lineno for node in names if isinstance(node.ctx, ast.Load) and node.lineno in lines})

    def tree(self) -> gast.FunctionDef:
        """A new tree. A size that converting or recording would take seconds to reveal is refused at once."""
        if self._node_counts.total() > MAX_NODES + 1:
            raise too_large(self.line)
        if sum(self._node_counts[kind] for kind in _OPERATIONS) > MAX_OPERATIONS:
            raise Unconvertible("AJ303", f"the function has over {MAX_OPERATIONS:,} operators and calls", self.line)
        return _within_limits(self.source.tree, self.line)

    @functools.cached_property
    def _node_counts(self) -> Counter[type]:
        return Counter(map(type, islice(ast.walk(self.source.definition), MAX_NODES + 2)))

    def compile(self, rewritten: Rewritten, objects: Mapping[str, Any]) -> types.CodeType:
        return link(self.unlinked(rewritten), objects)

    def unlinked(self, rewritten: Rewritten) -> types.CodeType:
        return _within_limits(lambda: compile_tree(self.source, rewritten.tree), self.line)


class Inlined(NamedTuple):
    """A function's code as it runs under its caller's recorder."""

    code: types.CodeType
    rebinds: frozenset[str]  # closure variables
    cleans_up: bool  # whether, as a generator, it may still act when it is dropped half way


_originals: dict[int, Original] = {}
_inlined: dict[int, Inlined] = {}


def inlined(function: types.FunctionType) -> Inlined:
    """Raises Unconvertible if the function cannot be rewritten."""
    return _inlined.get(id(function.__code__)) or worker.run(_load_inlined, function)


def _load_inlined(function: types.FunctionType) -> Inlined:
    """Take it from the disk cache, if this very code was rewritten there while its file had this very text."""
    code = function.__code__
    if id(code) not in _inlined:
        text = "".join(linecache.getlines(code.co_filename, function.__globals__))
        request = Request("inlined", gast.__version__, code, text)
        marshalled, rebinds, cleans_up = request.answer(_inline, function)
        hooks = importlib.import_module("astjit.runtime.hooks")  # they are built on this module
        _inlined[id(code)] = Inlined(link(marshal.loads(marshalled), {"rt": hooks}), rebinds, cleans_up)
        weakref.finalize(code, _inlined.pop, id(code), None)
    return _inlined[id(code)]


def _inline(function: types.FunctionType) -> tuple[bytes, frozenset[str], bool]:
    original = original_of(function)
    body = original.tree().body
    rebinds = frozenset(mangle(name, original.source.class_name) for name in names_in(body).declared_nonlocal)
    cleans_up = any(isinstance(node, gast.Try | gast.TryStar | gast.With) for node in walk_scope(body))
    return marshal.dumps(original.unlinked(original.rewritten(live_names(function), inline=True))), rebinds, cleans_up


def original_of(function: types.FunctionType) -> Original:
    return _originals.get(id(function.__code__)) or worker.run(_register, function.__code__, function.__globals__)


def _register(code: types.CodeType, namespace: dict[str, Any]) -> Original:
    if id(code) not in _originals:
        _originals[id(code)] = Original(_find(code, namespace), code.co_firstlineno)
        weakref.finalize(code, _originals.pop, id(code), None)
    return _originals[id(code)]


def _find(code: types.CodeType, namespace: dict[str, Any]) -> FunctionSource | None:
    if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE):
        return None
    if code.co_filename.startswith("<frozen") and code.co_filename not in linecache.cache:
        lines = linecache.getlines(namespace.get("__file__", ""))
        linecache.cache[code.co_filename] = (0, None, lines, code.co_filename)
    return find_source(code, namespace)


def _within_limits(action: Callable[[], T], line: int) -> T:
    try:
        return action()
    except (RecursionError, SyntaxError) as error:  # CPython allows 20 nested blocks, and a region adds one
        if isinstance(error, SyntaxError) and "nested" not in error.msg:
            raise
        raise Unconvertible("AJ302", "the function is nested too deeply to rewrite", line) from None


def instantiate(code: types.CodeType, function: types.FunctionType) -> types.FunctionType:
    """The function, with other code."""
    twin = types.FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    twin.__qualname__ = function.__qualname__
    return twin


def live_names(function: types.FunctionType) -> dict[str, Any]:
    """The objects behind the globals, builtins and closure variables that a function mentions."""
    code = function.__code__
    nested = reachable([code], lambda outer: filter(inspect.iscode, outer.co_consts))
    mentioned = {name for inner in nested for name in inner.co_names}
    scopes = (getattr(function, "__builtins__", {}), function.__globals__)
    live = {name: scope[name] for scope in scopes for name in mentioned - set(code.co_varnames) if name in scope}
    cells = zip(code.co_freevars, map(kinds.cell_contents, function.__closure__ or ()))
    return live | {name: contents for name, contents in cells if contents is not kinds.MISSING}


def module_name(function: types.FunctionType) -> str:
    return str(function.__globals__.get("__name__", ""))


def belongs_to_module(function: types.FunctionType) -> bool:
    """Whether it is a function or a method that an imported module defines, so that holding it keeps nothing alive."""
    if "<" in function.__qualname__ or function.__dict__ or function.__code__.co_freevars not in ((), ("__class__",)):
        return False
    module = sys.modules.get(module_name(function))
    return type(module) is types.ModuleType and vars(module) is function.__globals__


def can_record(function: types.FunctionType) -> bool:
    """Whether a region follows a call into this function."""
    module, path = module_name(function), function.__code__.co_filename
    if is_standard(path):
        return module in _RECORDED_STANDARD or module.startswith("test.")  # CPython's tests are programs
    return not (
        path.startswith(OWN_FOLDER) or module.partition(".")[0] in _HOST_PACKAGES or module.startswith(_HOST_PADDLE)
    )


def is_worth_compiling(function: types.FunctionType) -> bool:
    """Whether an eager statement's call is compiled in its turn. An installed library must be one that uses Paddle."""
    path, wrapped = function.__code__.co_filename, vars(function).get("__wrapped__")
    if type(wrapped) is types.FunctionType and wrapped is not function and can_record(function):
        return is_worth_compiling(wrapped)
    if path.startswith(PADDLE_FOLDER):
        calls_kernels = "_C_ops" in function.__code__.co_names  # which must not go without the operand check
        return module_name(function).startswith(_COMPILED_PADDLE) and (function.__name__ == "forward" or calls_kernels)
    if is_standard(path) or not can_record(function):
        return False
    return "-packages" not in path or any(
        forecast.package_of(thing) == "paddle" for thing in list(function.__globals__.values())
    )
