"""What a test says about a value, and what an annotation says."""

import ast
from collections.abc import Callable
from dataclasses import replace
from types import NoneType

import gast

from astjit.analysis.inference import library_rules
from astjit.analysis.inference.lattice import (
    A_NUMBER,
    A_TENSOR,
    AN_UNKNOWN,
    BOOL,
    FLOAT,
    INT,
    NEVER,
    NONE,
    UNKNOWN,
    Array,
    Atom,
    Container,
    Named,
    Plain,
    Type,
    container,
    each,
    join,
    literal,
    only,
    record,
    single,
)

NONE_TYPE = only(Named("types.NoneType"))


def truth(type_: Type) -> bool | None:
    """The outcome of `if value:`, where the type decides it."""
    atom = single(type_)
    if isinstance(atom, Plain) and (atom.value is not None or atom.kind is NoneType):
        return bool(atom.value)
    return True if atom and atom.is_own and atom.attribute("__len__") == atom.attribute("__bool__") == UNKNOWN else None


def outcome(type_: Type, classes: Type) -> Type:
    """The type of `isinstance(value, classes)`."""
    verdicts = {_is_instance(atom, classes) for atom in type_}
    return literal(verdicts.pop()) if verdicts in ({True}, {False}) else BOOL


def narrowed(type_: Type, classes: Type, passed: bool) -> Type:
    """The type of a value once `isinstance(value, classes)` has passed or failed."""

    def narrow(atom: Atom) -> Type:
        if _is_instance(atom, classes) is (not passed):
            return NEVER
        if passed and atom == AN_UNKNOWN:
            return join(*map(library_rules.instance_of, _listed(classes)))
        if isinstance(atom, Array) and not atom.sure and classes == only(Named("numpy.ndarray")):
            return only(replace(atom, sure=True) if passed else A_NUMBER)
        return only(atom)

    return each(type_, narrow)


def _listed(classes: Type) -> list[Atom | None]:
    atom = single(classes)
    return [single(item) for item in atom.items] if isinstance(atom, Container) and atom.items else [atom]


def _is_instance(atom: Atom, classes: Type) -> bool | None:
    verdicts = {_is_one(atom, single(library_rules.instance_of(class_))) for class_ in _listed(classes)}
    return True if True in verdicts else None if None in verdicts else False


def _is_one(atom: Atom, wanted: Atom | None) -> bool | None:
    if atom.is_own and isinstance(wanted, Plain):
        return False
    if not all(one in (A_TENSOR, A_NUMBER) or isinstance(one, Array | Plain | Container) for one in (atom, wanted)):
        return None
    if atom == A_NUMBER or (isinstance(atom, Array) and not atom.sure):
        may_be = wanted == A_NUMBER or wanted in FLOAT or (isinstance(wanted, Array) and atom != A_NUMBER)
        return None if may_be else False
    if isinstance(atom, Plain) and isinstance(wanted, Plain):
        return issubclass(atom.kind, wanted.kind)
    if isinstance(atom, Container) and isinstance(wanted, Container):
        return None if atom.kind == "iterable" else atom.kind == wanted.kind
    return isinstance(wanted, Array) if isinstance(atom, Array) else atom == wanted


def annotated(node: gast.AST | None, evaluate: Callable[[gast.AST], Type]) -> Type:
    """The type that an annotation declares. `evaluate` resolves the dotted names in it."""
    if isinstance(node, gast.Constant):
        if not isinstance(node.value, str):
            return NONE if node.value is None else UNKNOWN
        try:
            return annotated(gast.ast_to_gast(ast.parse(node.value.strip(), mode="eval").body), evaluate)
        except (SyntaxError, ValueError):
            return UNKNOWN
    if isinstance(node, gast.BinOp) and isinstance(node.op, gast.BitOr):
        return join(annotated(node.left, evaluate), annotated(node.right, evaluate))
    generic = node.value if isinstance(node, gast.Subscript) else node
    class_ = single(evaluate(generic)) if isinstance(generic, gast.Name | gast.Attribute) else None
    if not isinstance(class_, Named):
        return UNKNOWN
    written = [] if generic is node else getattr(node.slice, "elts", [node.slice])  # type: ignore[union-attr]
    if class_.path.partition(".")[0] in ("typing", "builtins", "collections") and written:
        return _generic(class_.path.rpartition(".")[2].lower(), written, evaluate)
    declared = library_rules.instance_of(class_)
    return INT | FLOAT if declared == FLOAT else declared


def _generic(name: str, written: list[gast.AST], evaluate: Callable[[gast.AST], Type]) -> Type:
    parts = [annotated(part, evaluate) for part in written]
    if name in ("optional", "union"):
        return join(*parts, NONE if name == "optional" else NEVER)
    if name == "tuple":
        return container(name, parts[0]) if getattr(written[-1], "value", None) is ... else record(name, parts)
    if name in ("dict", "list", "set"):
        return container(name, parts[-1])
    if name in ("generator", "iterable", "iterator", "sequence"):
        return container("iterable", parts[0])
    return parts[0] if name in ("annotated", "final") else UNKNOWN
