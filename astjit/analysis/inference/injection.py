"""PaddleDetection's registry, through which a class names the classes of its parts in strings."""

import contextlib
import os
from collections.abc import Callable

import gast

from astjit.analysis.codebase import Codebase
from astjit.analysis.files import Unreadable
from astjit.analysis.inference.construction import constructed
from astjit.analysis.inference.definitions import Class, Instance
from astjit.analysis.inference.lattice import UNKNOWN, Arguments, Type, constant, literal, only, single
from astjit.analysis.inference.whole_program import Facts
from astjit.analysis.structure import defaults_of


class Registry:
    """The classes under `@register`, and the objects that `create` makes of them where no configuration has a say."""

    def __init__(self, codebase: Codebase, load: Callable[[str], Facts]) -> None:
        self._codebase = codebase
        self._load = load

    def created(self, node: gast.AST, facts: Facts) -> Type | None:
        """The type of a call such as `create("ATSSAssigner")`. None for any other expression."""
        class_ = self._named(facts.types[node.args[0]], facts) if is_created(node) else None
        return only(self.by_default(class_)) if class_ else None

    def by_default(self, class_: Class, around: tuple[Class, ...] = ()) -> Instance:
        """The object of a class, registered or not, whose constructor gets its defaults. It is a part of `around`."""
        initializer, parts = Instance(class_).initializer, {}
        if not initializer or not is_registered(class_):
            return constructed(class_, Arguments())
        injected, written = _injected(class_), defaults_of(initializer.node)
        for name, default in initializer.defaults:
            if name not in injected or isinstance(single(default), Instance):
                continue
            part = self._named(_name_in_dict(written[name]) or default, class_.body)
            is_new = part not in (*around, class_)
            parts[name] = only(self.by_default(part, (*around, class_))) if part and is_new else UNKNOWN
        return constructed(class_, Arguments((), parts))

    def _named(self, value: Type, near: Facts) -> Class | None:
        """The registered class that a value stands for: itself, or its name."""
        atom = single(value)
        if isinstance(atom, Class):
            return atom if is_registered(atom) else None
        if not isinstance(name := constant(value), str):
            return None
        paths = [near.path, *self._codebase.class_files.get(name, ())]
        for path in sorted(paths, key=lambda path: os.path.relpath(path, near.path).count(os.pardir)):
            with contextlib.suppress(Unreadable):
                for class_ in map(single, self._load(path).definitions.values()):
                    if isinstance(class_, Class) and class_.body.qualified_name == name and is_registered(class_):
                        return class_
        return None


def is_created(node: gast.AST) -> bool:
    """Whether it is a call of a function that is named like the registry's `create`."""
    return isinstance(node, gast.Call) and _last_name(node.func) == "create" and bool(node.args)


def is_registered(class_: Class) -> bool:
    return any(_last_name(decorator) == "register" for decorator in class_.body.node.decorator_list)


def _injected(class_: Class) -> set[str]:
    """The parameters that `create` makes objects for: those that `__inject__` or `from_config` spells out."""
    bodies = [base.body for base in class_.lineage if isinstance(base, Class)]
    found: set[str] = set()
    for member in ("__inject__", "from_config"):
        body = next((body for body in bodies if member in body.names.sites), None)
        for statement in body.node.body if body else ():
            if member in map(_last_name, getattr(statement, "targets", [getattr(statement, "target", statement)])):
                found.update(node.value for node in gast.walk(statement) if isinstance(node, gast.Constant))
    return found


def _name_in_dict(default: gast.AST) -> Type | None:
    """The name in a default such as `{"name": "ATSSAssigner", "topk": 9}`."""
    for key, value in zip(default.keys, default.values) if isinstance(default, gast.Dict) else ():
        if getattr(key, "value", None) == "name" and isinstance(value, gast.Constant):
            return literal(value.value)
    return None


def _last_name(node: gast.AST) -> str | None:
    return getattr(node, "id", None) or getattr(node, "attr", None) or getattr(node, "name", None)
