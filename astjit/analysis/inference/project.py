"""The static context of a file: its own top level, and the files that it imports, read but never run."""

import builtins
import os
import re
from dataclasses import dataclass
from pathlib import Path

import gast

from astjit.analysis.codebase import Codebase
from astjit.analysis.files import SourceFile, Unreadable, read
from astjit.analysis.inference import library_rules
from astjit.analysis.inference.definitions import resolved
from astjit.analysis.inference.injection import Registry
from astjit.analysis.inference.lattice import STR, UNKNOWN, Atom, Named, Type, only, single
from astjit.analysis.inference.names import scan
from astjit.analysis.inference.presumptions import presumed
from astjit.analysis.inference.statements import interpret
from astjit.analysis.inference.whole_program import Facts, Function, Program, Scope

_STAR_IMPORT = re.compile(r"import[\s\\]*\*")


class Project(Program):
    """A program whose modules are read from files. With `presumes`, it guesses as `presumptions` describes."""

    def __init__(self, codebase: Codebase | None = None, *, presumes: bool = False) -> None:
        super().__init__(self._run)
        self.presumes = presumes
        self.codebase = codebase or Codebase()
        self.registry = Registry(self.codebase, self.load)
        self.finished: list[Facts] = []  # every run of a module or a function, in the order in which they ended
        self.sources: dict[str, SourceFile] = {}
        self._modules: dict[str, Facts] = {}
        self.asking: set[tuple[Atom, str]] = set()  # imports can go round in a circle

    def load(self, path: str) -> Facts:
        """The facts of a file's top level. Raises Unreadable."""
        key = os.path.abspath(path)
        if key not in self._modules:
            source = self.sources[key] = read(path)
            facts = self._modules[key] = Facts(source.tree, _File(self, key), scan(source.tree, self.names))
            self._run(facts, None, {})
        return self._modules[key]

    def presumed(self, node: gast.AST, facts: Facts) -> Type:
        return self.registry.created(node, facts) or presumed(node, facts)

    def _run(self, facts: Facts, function: Function | None, arguments: dict[str, Type]) -> Facts:
        self.finished.append(interpret(facts, function, arguments))
        return facts


class _File(Scope):
    """What lies outside a module: its star imports, the builtins and the file system."""

    program: Project

    def lookup(self, name: str) -> Type:
        if starred := _from_stars(self.program.load(self.path), name):
            return starred
        if name in ("__name__", "__file__"):
            return STR
        return only(Named(f"builtins.{name}")) if hasattr(builtins, name) else UNKNOWN

    def imported(self, module: str, level: int) -> Type:
        folders, parts = Path(self.path).parents, module.split(".") if module else []
        if level:
            return _module_at(self.program, folders[min(level, len(folders)) - 1].joinpath(*parts)) or UNKNOWN
        if parts[0] not in library_rules.LIBRARIES:
            root = next((folder for folder in folders if not (folder / "__init__.py").is_file()), folders[0])
            installed = root.name.endswith("-packages")
            if not installed or Path(self.path).is_relative_to(root / parts[0]):
                for folder in (root, *(() if installed else (folders[0], Path.cwd(), *self.program.codebase.roots))):
                    if found := _module_at(self.program, folder.joinpath(*parts)):
                        return found
        return only(Named(module))


@dataclass(frozen=True)
class Module(Atom):
    project: Project
    stem: Path  # a package's folder, or a file without ".py"

    def defined(self, name: str) -> Type | None:
        """The type of a name that the module binds or imports with `*`. None if it has no such name."""
        text = self.project.codebase.text(path := _file_of(self.stem))
        if (self, name) in self.project.asking or not (name in text or _STAR_IMPORT.search(text)):
            return None  # the text alone spares parsing every module behind a package's star imports
        self.project.asking.add((self, name))
        try:
            facts = self.project.load(path)
            if name not in facts.names.sites:
                return _from_stars(facts, name)
            type_ = resolved(facts.lookup(name))
            return None if type_ == UNKNOWN and _module_at(self.project, self.stem / name) else type_
        except Unreadable:
            return None
        finally:
            self.project.asking.remove((self, name))

    def attribute(self, name: str) -> Type:
        return self.defined(name) or _module_at(self.project, self.stem / name) or UNKNOWN

    def __str__(self) -> str:
        return f"module {self.stem.name}"


def _file_of(stem: Path) -> str:
    package = stem / "__init__.py"
    return str(package) if os.path.isfile(package) else f"{stem}.py"


def _module_at(project: Project, stem: Path) -> Type | None:
    return only(Module(project, stem)) if os.path.isfile(_file_of(stem)) or os.path.isdir(stem) else None


def _from_stars(facts: Facts, name: str) -> Type | None:
    for module in map(single, reversed(facts.stars)) if not name.startswith("_") else ():
        if isinstance(module, Module) and (type_ := module.defined(name)):
            return type_
        if isinstance(module, Named) and library_rules.is_known(f"{module.path}.{name}"):
            return library_rules.attribute(module, name)
    return None
