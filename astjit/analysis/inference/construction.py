"""The objects that the static tools know by what their constructors were given."""

from dataclasses import replace

import gast

from astjit.analysis.inference.definitions import Class, Instance
from astjit.analysis.inference.lattice import (
    A_TENSOR,
    NONE,
    Arguments,
    Array,
    Atom,
    Container,
    Made,
    Named,
    Type,
    only,
    shared,
    single,
)
from astjit.analysis.inference.names import scan
from astjit.analysis.inference.whole_program import Function, matched


def constructed(class_: Class, arguments: Arguments) -> Instance:
    """The object that a call of the class makes.

    It remembers the arguments that tell what its methods compute on, and no sizes or flags. So objects that differ
    only in those are one atom, whose methods are inferred once.
    """
    if not class_.body.program.presumes:
        return Instance(class_)
    given = {name: shared(type_) for name, type_ in _bound(class_, arguments).items()}
    kept = {name for name, type_ in given.items() if is_telling(type_) or (type_ == NONE and _chooses(class_, name))}
    return Instance(class_, frozenset((name, given[name]) for name in kept))


def is_telling(type_: Type) -> bool:
    """Whether a value is a callable, an object, a tensor or an array, or holds one."""
    return any(map(_tells, type_))


def _tells(atom: Atom) -> bool:
    if isinstance(atom, Container):
        return is_telling(atom.element)
    return atom == A_TENSOR or isinstance(atom, Array | Class | Function | Instance | Made | Named)


def _chooses(class_: Class, name: str) -> bool:
    """Whether a constructor may put something else in the place of a parameter that is None."""
    bodies = (base.body for base in class_.lineage if isinstance(base, Class))
    initializers = (node for body in bodies for node in body.names.sites.get("__init__", ()))
    return any(name in scan(node, class_.body.program.names).tested for node in initializers if hasattr(node, "args"))


def _bound(class_: Class, arguments: Arguments) -> dict[str, Type]:
    """The type of each parameter of the constructor. Keywords that go to `**` keep their names, and `*` is "*"."""
    initializer = single(class_.member("__init__", only(Instance(class_))))
    if not isinstance(initializer, Function):
        names = _fields(class_)
        defaults = {name: class_.member(name, None) for name in names if not arguments.open}
        return {n: t for n, t in defaults.items() if t} | dict(zip(names, arguments.positional)) | arguments.keywords
    types = arguments.keywords | matched(initializer, arguments)
    if rest := initializer.node.args.vararg:
        types["*"] = matched(initializer, replace(arguments, open=False))[rest.id]
    return {name: type_ for name, type_ in types.items() if type_ != initializer.receiver}


def _fields(class_: Class) -> list[str]:
    """The annotated names of a class with no `__init__`, which a dataclass or a NamedTuple takes as parameters."""
    bodies = (base.body.node.body for base in reversed(class_.lineage) if isinstance(base, Class))
    targets = (node.target for body in bodies for node in body if isinstance(node, gast.AnnAssign))
    return list(dict.fromkeys(target.id for target in targets if isinstance(target, gast.Name)))
