"""The types of real objects. They are read from classes and dictionaries, so no property or hook ever runs."""

import builtins
import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import gast

from astjit.analysis.inference import library_rules, numpy_rules
from astjit.analysis.inference.definitions import LAYER_METHODS
from astjit.analysis.inference.lattice import (
    MOST_ITEMS,
    NUMBER,
    TENSOR,
    UNKNOWN,
    Array,
    Atom,
    Made,
    Member,
    Named,
    Plain,
    Type,
    container,
    lasting,
    only,
    record,
)
from astjit.analysis.inference.statements import interpret
from astjit.analysis.inference.whole_program import Facts, Function, Program, Scope
from astjit.analysis.source import find_source
from astjit.analysis.structure import parameters

_PUBLIC_MODULES = (
    *("paddle.nn.functional", "paddle", "scipy.optimize", "scipy.special", "scipy.spatial.distance", "cv2", "time"),
    *("random", "numpy.fft", "numpy.linalg", "numpy.random", "numpy", "math", "builtins"),
)
_PLAIN = (bool, int, float, complex, str, bytes, slice, types.NoneType, types.EllipsisType)
_LIBRARY_CLASSES = {
    ("numpy.random._generator", "Generator"): numpy_rules.STREAM,
    ("numpy.random.mtrand", "RandomState"): numpy_rules.STREAM,
    ("random", "Random"): Made("random.Random"),
    ("logging", "Logger"): Made("logging.Logger"),
    ("_io", "TextIOWrapper"): Made("io.IOBase"),
    ("paddle.optimizer.optimizer", "Optimizer"): Made("paddle.optimizer.Optimizer"),
}
_CALL_DEPTH = 3  # every helper that is followed is parsed while the user waits for the first call


def infer(function: gast.FunctionDef, path: str, live: Mapping[str, object], *, arguments: bool = True) -> Facts:
    """The facts of a live function. With `arguments`, an entry of `live` named like a parameter is its argument."""
    program = Program(interpret, _CALL_DEPTH)
    given = [parameter.id for parameter in parameters(function) if arguments and parameter.id in live]
    called = Function(function, _LiveScope(program, path, live), function.name)
    facts = program.infer(called, {name: classify(live[name], program) for name in given})
    assert facts is not None
    return facts


class _LiveScope(Scope):
    def __init__(self, program: Program, path: str, *namespaces: Mapping[str, object]) -> None:
        super().__init__(program, path)
        self._namespaces = namespaces
        self._types: dict[str, Type] = {}

    def lookup(self, name: str) -> Type:
        if name not in self._types:
            found = next((namespace for namespace in self._namespaces if name in namespace), None)
            self._types[name] = UNKNOWN if found is None else lasting(classify(found[name], self.program))
        return self._types[name]

    def imported(self, module: str, level: int) -> Type:
        return only(Named(module)) if not level and module.partition(".")[0] in library_rules.LIBRARIES else UNKNOWN


class _Object(Atom):
    """One of the user's modules, classes or instances."""

    def __init__(self, value: object, program: Program) -> None:
        self._value = value
        self._program = program

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Object) and other._value is self._value

    def __hash__(self) -> int:
        return id(self._value)

    def attribute(self, name: str) -> Type:
        value, is_class = self._value, issubclass(type(self._value), type)
        lineage = _lineage(value if is_class else type(value))
        if name == "apply" and is_class and ("paddle.autograd.py_layer", "PyLayer") in lineage:
            return only(Member(Made("paddle.autograd.PyLayer"), name))
        if isinstance(inspect.getattr_static(type(value), "__getattribute__"), types.FunctionType):
            return UNKNOWN
        own = {} if is_class else _own_attributes(value)
        found = inspect.getattr_static(value, name, own)
        if ("paddle.nn.layer.layers", "Layer") in lineage and not is_class:
            if name in LAYER_METHODS:
                return only(Member(Made("paddle.nn.Layer"), name))
            stores = (own.get(store, {}) for store in ("_parameters", "_sub_layers", "_buffers"))
            found = next((store[name] for store in stores if name in store), own) if found is own else found
        if found is own:
            return UNKNOWN
        is_descriptor = inspect.getattr_static(type(found), "__get__", None) is not None
        if own.get(name) is not found and not is_class and type(found) is types.FunctionType:
            found = types.MethodType(found, value)
        elif own.get(name) is not found and ("builtins", "type") not in _lineage(type(found)) and is_descriptor:
            return UNKNOWN
        return lasting(classify(found, self._program))

    def __str__(self) -> str:
        return type(self._value).__name__


def classify(value: Any, program: Program, depth: int = 2) -> Type:
    """The type of a real object, looking `depth` levels into containers."""
    kind = type(value)
    if any(kind is plain for plain in _PLAIN):
        return only(Plain(kind))
    if kind is tuple or kind is list or kind is dict:
        keys = tuple(value) if kind is dict and len(value) <= MOST_ITEMS else None
        if not depth or len(value) > MOST_ITEMS or any(type(key) is not str for key in keys or ()):
            return container(kind.__name__)
        items = value.values() if kind is dict else value
        return record(kind.__name__, [classify(item, program, depth - 1) for item in items], keys)
    if kind is types.GeneratorType:
        return container("generator")
    if kind is types.ModuleType and value.__name__.partition(".")[0] in library_rules.LIBRARIES:
        return only(Named(value.__name__))
    lineage = _lineage(kind)
    if lineage[0] == ("numpy", "ndarray"):
        return only(Array(value.ndim, exact=True)) if value.dtype.kind in "biufc" else UNKNOWN
    if ("numpy", "generic") in lineage:
        return NUMBER if value.dtype.kind in "biufc" else UNKNOWN
    if ("paddle", "Tensor") in lineage:
        return TENSOR
    if path := _public_name(value):
        return only(Named(path))
    if kind is types.FunctionType or kind is types.MethodType:
        return _function(value, program)
    if made := next((_LIBRARY_CLASSES[class_] for class_ in lineage if class_ in _LIBRARY_CLASSES), None):
        return only(made)
    if lineage[0][0].startswith("paddle.nn.") and library_rules.is_known(f"paddle.nn.{lineage[0][1]}"):
        return only(Made(f"paddle.nn.{lineage[0][1]}"))
    return UNKNOWN if kind is types.BuiltinFunctionType else only(_Object(value, program))


def _function(value: Any, program: Program) -> Type:
    function = value.__func__ if type(value) is types.MethodType else value
    if type(function) is not types.FunctionType:
        return UNKNOWN
    module = str(function.__globals__.get("__name__"))
    if module.partition(".")[0] in library_rules.LIBRARIES:
        is_named = function is value and module.startswith(("numpy.", "scipy.", "logging"))
        return only(Named(f"{module}.{function.__name__}")) if is_named else UNKNOWN
    tree = _tree(function.__code__)
    if tree is None:
        return UNKNOWN
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # the cell is empty
            cells[name] = cell.cell_contents
    scope = _LiveScope(program, function.__code__.co_filename, cells, function.__globals__, vars(builtins))
    found = Function(tree, program.scopes.setdefault(function, scope), function.__qualname__)
    return only(found if function is value else replace(found, receiver=classify(value.__self__, program)))


@functools.lru_cache(maxsize=256)
def _tree(code: types.CodeType) -> gast.FunctionDef | None:
    source = find_source(code)
    return source and source.tree()


def _lineage(class_: Any) -> list[tuple[str, str]]:
    """The module and the name of each base class, read past any metaclass."""

    def read(base: type, name: str) -> Any:
        with contextlib.suppress(AttributeError):  # some extension types have no module
            return vars(type)[name].__get__(base)

    return [(str(read(base, "__module__")), read(base, "__name__")) for base in read(class_, "__mro__")]


def _own_attributes(value: object) -> dict[str, Any]:
    if not isinstance(inspect.getattr_static(type(value), "__dict__", None), property):
        with contextlib.suppress(AttributeError):
            return object.__getattribute__(value, "__dict__")
    return {}


def _public_name(value: object) -> str:
    """A library's function under the name that its users know, whatever it was imported as."""
    return _public_names(tuple(name for name in _PUBLIC_MODULES if name in sys.modules)).get(id(value), ("",))[0]


@functools.lru_cache(maxsize=1)
def _public_names(modules: tuple[str, ...]) -> dict[int, tuple[str, object]]:
    """The modules' public callables by their ids. Holding each one keeps its id from being reused."""
    return {
        id(value): (f"{module}.{name}", value)
        for module in modules
        for name, value in sorted(vars(sys.modules[module]).items(), key=lambda item: len(item[0]))
        if callable(value) and not name.startswith("_")
    }
