"""What inference tells the run time about a live function, before its first recording.

Loading inference costs more than rewriting a model does, so a function that names nothing but Paddle goes without it.
Whatever is missed that way, the recorder finds.
"""

import inspect
import linecache
from collections.abc import Collection, Mapping
from types import BuiltinFunctionType, FunctionType, ModuleType

import gast

from astjit.diagnostics.diagnostic import Diagnostic

_TELLING_NODES = (gast.ClassDef, gast.FormattedValue)
_TELLING_ATTRIBUTES = frozenset("apply backward clear_grad load minimize numpy register_hook save step tolist".split())
_TELLING_BUILTINS = (eval, exec, format, input, locals, open, print, repr, str)
_QUIET_PACKAGES = ("builtins", "math", "paddle")


def find_host_work(function: gast.FunctionDef, path: str, live: Mapping[str, object]) -> list[Diagnostic]:
    """The work in the function's own body that is sure, or all but sure, to run on the host when its line runs.

    `live` holds globals, builtins and closure variables. An entry named like a parameter is taken for the argument, so
    leave out any global that a parameter hides.
    """
    if not _may_leave_the_graph(function, live):
        return []
    from astjit.analysis.hostwork import host_work, presumed_backwards
    from astjit.analysis.inference.live import infer

    try:
        facts = infer(function, path, live)
        found = [*(work for work in host_work(facts) if work.certain), *presumed_backwards(function, facts)]
    except RecursionError:
        return []
    return [work.diagnostic(path, function.name, linecache.getlines(path)) for work in found]


def numpy_calls(function: gast.FunctionDef, live: Mapping[str, object]) -> set[gast.Call]:
    """The calls that go to a NumPy function, whatever the arguments of this function are."""
    if "numpy" not in map(package_of, live.values()):
        return set()
    from astjit.analysis.hostwork import calls_into_numpy
    from astjit.analysis.inference.live import infer

    try:
        return calls_into_numpy(infer(function, "", live, arguments=False))
    except RecursionError:
        return set()


def package_of(thing: object) -> str:
    """The top-level package of a module, a class or a function, or else of the thing's class."""
    if issubclass(type(thing), ModuleType):
        return str(getattr(thing, "__name__", "")).partition(".")[0]
    owner = thing if issubclass(type(thing), type | FunctionType | BuiltinFunctionType) else type(thing)
    return str(getattr(owner, "__module__", "")).partition(".")[0]


def _may_leave_the_graph(function: gast.FunctionDef, live: Mapping[str, object]) -> bool:
    """Whether the function names anything that makes inference worth loading."""
    nodes = list(gast.walk(function))
    attributes = {node.attr for node in nodes if isinstance(node, gast.Attribute)}
    if attributes & _TELLING_ATTRIBUTES or any(isinstance(node, _TELLING_NODES) for node in nodes):
        return True
    named = (live[node.id] for node in nodes if isinstance(node, gast.Name) and node.id in live)
    return not all(_is_quiet(thing, attributes) for thing in named)


def _is_quiet(thing: object, attributes: Collection[str]) -> bool:
    """Whether naming the thing means no host work. A Layer or a tensor is judged by the attributes that are read."""
    if any(thing is builtin for builtin in _TELLING_BUILTINS):
        return False
    if "paddle" not in map(package_of, type(thing).__mro__):
        return package_of(thing) in _QUIET_PACKAGES
    return all(package_of(inspect.getattr_static(thing, name, None)) in _QUIET_PACKAGES for name in attributes)
