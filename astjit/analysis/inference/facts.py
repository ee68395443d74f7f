"""Scopes, and what inference concluded about one of them."""

from typing import TYPE_CHECKING

import gast

from astjit.analysis.inference.lattice import NEVER, UNKNOWN, Arguments, Plain, Type, join, lasting, single
from astjit.analysis.inference.names import Names

if TYPE_CHECKING:
    from astjit.analysis.inference.program import Program


class Scope:
    """Where a function finds the names that are not its own."""

    def __init__(self, program: "Program", path: str) -> None:
        self.program = program
        self.path = path

    def lookup(self, name: str) -> Type:
        raise NotImplementedError

    def imported(self, module: str, level: int) -> Type:
        """The module that an import statement in this scope names."""
        raise NotImplementedError

    @property
    def foreign_attributes(self) -> set[str]:
        """The attributes that the file stores on objects other than `self`."""
        return set()


class Facts(Scope):
    """The result of running a module, a class body, or a function on arguments of given types."""

    def __init__(self, node: gast.AST, outer: Scope, names: Names, qualified_name: str = "") -> None:
        super().__init__(outer.program, outer.path)
        self.node = node
        self.outer = outer
        self.names = names
        self.qualified_name = qualified_name
        self.types: dict[gast.AST, Type] = {}  # of each expression and binding that can be reached
        self.applications: dict[gast.AST, tuple[Type, Arguments]] = {}  # calls and decorators: callee, arguments
        self.definitions: dict[gast.AST, Type] = {}  # functions and classes, before their decorators
        self.settled: set[gast.AST] = set()  # bindings whose types are final although the run is not over
        self.final: dict[str, Type] = {}  # the names at the end, and the attributes of `self` as "self.name"
        self.stars: list[Type] = []  # the modules of `from module import *`
        self.returns = NEVER
        self.done = False

    def stored(self, sites: list[gast.AST]) -> Type:
        """All that these bindings can ever store."""
        if not self.done and not self.settled.issuperset(sites):
            return UNKNOWN
        return join(*(self.types.get(site, NEVER) for site in sites))

    def lookup(self, name: str) -> Type:
        if name not in self.names.sites:
            return self.outer.lookup(name)
        if name in self.names.volatile:
            return UNKNOWN
        if not self.done or not isinstance(self.node, gast.Module | gast.ClassDef):
            return lasting(self.stored(self.names.sites[name]))
        type_ = self.final.get(name) or self.stored(self.names.sites[name]) or UNKNOWN
        is_constant = name.isupper() and isinstance(self.node, gast.Module) and isinstance(single(type_), Plain)
        return type_ if is_constant else lasting(type_)

    def imported(self, module: str, level: int) -> Type:
        return self.outer.imported(module, level)

    @property
    def foreign_attributes(self) -> set[str]:
        return self.outer.foreign_attributes if isinstance(self.outer, Facts) else self.names.foreign_attributes
