"""The types. A type is the set of atoms that a value may be, so the empty set says that no value gets here."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from types import NoneType
from typing import Any

_MOST_ATOMS = 8
MOST_ITEMS = 16
_DEEPEST_CONTAINER = 4


class Atom:
    """One thing that a value may be."""

    @property
    def is_own(self) -> bool:
        """Whether it is one of the user's functions, classes or objects, in a program that presumes."""
        return False

    def attribute(self, name: str) -> "Type":
        """Atoms that stand for the user's modules, classes and objects know their own attributes."""
        return UNKNOWN


Type = frozenset[Atom]


@dataclass(frozen=True)
class Kind(Atom):
    """An atom of which only the name is known."""

    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Array(Atom):
    """An ndarray. NumPy turns most results without axes into numbers, so the rank decides what a value is."""

    rank: int = 0  # at least
    exact: bool = False  # ... and at most
    sure: bool = True  # otherwise it may be a NumPy number
    presumed: bool = False  # it has axes, unless the tensor or shape that it came from had none

    @property
    def has_axes(self) -> bool:
        return self.rank > 0 or self.presumed

    def __str__(self) -> str:
        if not self.sure:
            return "ndarray or NumPy number"
        return f"ndarray[{self.rank}{'' if self.exact else '+'}d]" if self.rank or self.exact else "ndarray"


@dataclass(frozen=True)
class Plain(Atom):
    """A Python scalar, string, slice, None or Ellipsis, with its value where that is known."""

    kind: type
    value: Any = None

    def __str__(self) -> str:
        return "None" if self.kind is NoneType else self.kind.__name__


@dataclass(frozen=True)
class Container(Atom):
    kind: str  # tuple, list, set, dict, generator, or any other iterable
    element: Type  # of a dict, the values
    items: tuple[Type, ...] | None = None  # one by one, where the length is known
    keys: tuple[Any, ...] | None = None  # a dict's, beside its items
    depth: int = field(default=1, compare=False)

    def __str__(self) -> str:
        if self.kind == "tuple" and self.items:
            return f"tuple[{', '.join(map(describe, self.items))}]"
        return self.kind if self.element in (UNKNOWN, NEVER) else f"{self.kind}[{describe(self.element)}]"


@dataclass(frozen=True)
class Named(Atom):
    """Whatever a library calls by this dotted path: "numpy.random", "paddle.add", "builtins.print"."""

    path: str

    def __str__(self) -> str:
        return self.path.removeprefix("builtins.")


@dataclass(frozen=True)
class Made(Atom):
    """An instance of the library class with this dotted path."""

    path: str
    parts: Type = frozenset()  # the Layers that a container of Layers was built from

    def __str__(self) -> str:
        return self.path.rpartition(".")[2]


@dataclass(frozen=True)
class Member(Atom):
    """An attribute, as a rule a method, of a tensor, an array or another library object."""

    owner: Atom
    name: str

    def __str__(self) -> str:
        return f"{self.owner}.{self.name}"


def only(atom: Atom) -> Type:
    return frozenset((atom,))


AN_UNKNOWN, A_TENSOR, A_NUMBER = Kind("unknown"), Kind("Tensor"), Kind("NumPy number")
NEVER: Type = frozenset()
UNKNOWN, TENSOR, NUMBER = only(AN_UNKNOWN), only(A_TENSOR), only(A_NUMBER)
BOOL, INT, FLOAT, STR, SLICE, NONE = (only(Plain(kind)) for kind in (bool, int, float, str, slice, NoneType))


@dataclass(frozen=True)
class Arguments:
    """The types of a call's arguments."""

    positional: tuple[Type, ...] = ()
    keywords: dict[str, Type] = field(default_factory=dict)
    open: bool = False  # `*` or `**` may add any others

    def get(self, position: int | None, name: str = "") -> Type | None:
        """The type of an argument, or None if it is surely not given."""
        if position is not None and position < len(self.positional):
            return self.positional[position]
        return self.keywords.get(name, UNKNOWN if self.open else None)

    def after(self, receiver: Type) -> "Arguments":
        return replace(self, positional=(receiver, *self.positional))

    def all(self) -> list[Type]:
        return [*self.positional, *self.keywords.values()]


def literal(value: object) -> Type:
    return only(Plain(type(value), value))


def single(type_: Type | None) -> Atom | None:
    """The type's one atom, or None unless it has exactly one."""
    return next(iter(type_)) if type_ and len(type_) == 1 else None


def constant(type_: Type | None) -> Any:
    """The one value that a type allows, or None."""
    atom = single(type_)
    return atom.value if isinstance(atom, Plain) else None


def record(kind: str, items: Iterable[Type], keys: tuple[Any, ...] | None = None) -> Type:
    """A container whose items are known one by one."""
    known = tuple(items)
    return container(kind, join(*known)) if len(known) > MOST_ITEMS else container(kind, join(*known), known, keys)


def container(
    kind: str, element: Type = UNKNOWN, items: tuple[Type, ...] | None = None, keys: tuple[Any, ...] | None = None
) -> Type:
    parts = items or (element,)
    depth = 1 + max((atom.depth for part in parts for atom in part if isinstance(atom, Container)), default=0)
    is_too_deep = depth > _DEEPEST_CONTAINER
    return only(Container(kind, UNKNOWN) if is_too_deep else Container(kind, element, items, keys, depth))


def join(*types: Type) -> Type:
    """The least type that covers all of them. It keeps one array, and one atom of each Python type."""
    atoms = NEVER.union(*types)
    if len(atoms) < 2:
        return atoms
    families: dict[object, Atom] = {}
    for atom in atoms:
        family = atom.kind if isinstance(atom, Plain | Container) else Array if isinstance(atom, Array) else atom
        families[family] = _merge(families[family], atom) if family in families else atom
    return frozenset(families.values()) if len(families) <= _MOST_ATOMS else UNKNOWN


def _merge(a: Any, b: Any) -> Atom:
    if isinstance(a, Plain):
        return Plain(a.kind)
    if isinstance(a, Array):
        rank = min(a.rank, b.rank)
        exact = a.exact and b.exact and a.rank == b.rank
        return Array(rank, exact, a.sure and b.sure, presumed=not rank and a.has_axes and b.has_axes)
    if a.items is not None and b.items is not None and len(a.items) == len(b.items) and a.keys == b.keys:
        return next(iter(record(a.kind, map(join, a.items, b.items), a.keys)))
    return next(iter(container(a.kind, join(a.element, b.element))))


def each(type_: Type, rule: Callable[[Any], Type]) -> Type:
    """Apply a rule for atoms to a type."""
    return rule(next(iter(type_))) if len(type_) == 1 else join(*map(rule, type_))


def shared(type_: Type) -> Type:
    """What is still known of a value once other code can reach it: nothing about what its lists and dicts hold.

    One that holds only the user's own callables and objects is presumed to go on holding those.
    """

    def forget(atom: Atom) -> Type:
        if not isinstance(atom, Container):
            return only(atom)
        if atom.kind in ("list", "dict", "set") and not (atom.element and all(one.is_own for one in atom.element)):
            return container(atom.kind)
        return held(atom)

    return each(type_, forget)


def held(atom: Container) -> Type:
    """What is still known of a container that is safe from other code, when what it holds is not."""
    if atom.items is None:
        return container(atom.kind, shared(atom.element))
    return record(atom.kind, map(shared, atom.items), atom.keys)


def without_values(type_: Type) -> Type:
    return each(type_, lambda atom: only(Plain(atom.kind) if isinstance(atom, Plain) else atom))


def lasting(type_: Type) -> Type:
    """The type of a variable that outlives a call, from all that is ever stored in it.

    None alone is a placeholder for what other code will store. An array beside something else says nothing about
    which of them a given read finds.
    """
    others = type_ - NONE
    if not others or (len(others) > 1 and any(isinstance(atom, Array) for atom in others)):
        return UNKNOWN
    return without_values(shared(type_))


def describe(type_: Type) -> str:
    return " | ".join(sorted(map(str, type_))) or "never"
