"""Finding the entry points of a project, each with the objects that it is called on.

What a method computes on depends on how its object was made, which may be in any function of any file. So every
function is inferred once, and each object that any run makes brings its converted methods as entry points of their own.
"""

from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

from astjit.analysis.entries import DEFAULT, as_method, conversions, forward_of, infer_converted
from astjit.analysis.inference.construction import is_telling
from astjit.analysis.inference.definitions import Class, Converter, Instance
from astjit.analysis.inference.injection import is_created, is_registered
from astjit.analysis.inference.lattice import single
from astjit.analysis.inference.names import scan
from astjit.analysis.inference.project import Project
from astjit.analysis.inference.whole_program import Facts, Function


@dataclass(frozen=True)
class Entry:
    """A function that is checked as a converter would see it."""

    function: Function
    how: Converter
    origin: str  # the file whose code makes it an entry point


class Survey:
    """Searches scopes, and then lists their entry points.

    `is_named` tells the functions that the user has named. `guard` takes the faults of the work on one file.
    """

    def __init__(
        self,
        project: Project,
        is_named: Callable[[Function], bool],
        guard: Callable[[str], AbstractContextManager[None]],
    ) -> None:
        self._project = project
        self._is_named = is_named
        self._guard = guard
        self._classes: dict[Class, None] = {}
        self._functions: list[Function] = []
        self._objects: dict[tuple[Instance, str], None] = {}  # each with a file that makes it
        self._converted: set[object] = set()
        self._called: set[object] = set()
        self._runs_read = 0

    def search(self, scope: Facts, lines: Container[int] | None = None, owner: Class | None = None) -> None:
        """Infer each function in and below a scope, or those on some of its lines."""
        for node, type_ in list(scope.definitions.items()):
            definition = single(type_)
            if lines is not None and node.lineno not in lines:
                continue
            if isinstance(definition, Class):
                self._classes[definition] = None
                self.search(definition.body, owner=definition)
            elif isinstance(definition, Function):
                if owner:
                    definition = as_method(definition, owner, Instance(owner))
                else:
                    self._functions.append(definition)
                if _is_followed_anyway(definition):
                    continue
                if inner := self._project.infer_alone(definition):
                    self.search(inner)

    def entries(self) -> Iterator[Entry]:
        """The entry points of all that was searched. Following them may bring more, so do that between two steps."""
        self._project.renew_budgets()
        yield from self._of_new_runs()
        for function in self._functions:
            if self._is_named(function) and function.node not in self._converted:
                yield Entry(function, DEFAULT, function.outer.path)
            elif function.node not in self._called and any(is_telling(type_) for _, type_ in function.defaults):
                with self._guard(function.outer.path):
                    infer_converted(function)  # for the objects that it makes of its defaults
        yield from self._of_new_runs()
        made = {instance.class_ for instance, _ in self._objects}
        inherited = {base for class_ in made for base in class_.lineage}
        for class_ in self._classes:
            path, found = class_.body.path, list[Entry]()
            with self._guard(path):
                if class_ not in made or is_registered(class_):
                    found += self._of_object(Instance(class_), path)
                if class_ not in inherited or is_registered(class_):
                    found += self._of_object(self._project.registry.by_default(class_), path)
            yield from found
        yield from self._of_new_runs()

    def _of_new_runs(self) -> Iterator[Entry]:
        while self._runs_read < len(self._project.finished):
            facts, found = self._project.finished[self._runs_read], []
            self._runs_read += 1
            with self._guard(facts.path):
                found = list(self._of_run(facts))
            yield from found

    def _of_run(self, facts: Facts) -> Iterator[Entry]:
        for function, how in conversions(facts):
            self._converted.add(function.node)
            yield Entry(function, how, facts.path)
        for site, (callees, _) in list(facts.applications.items()):
            self._called.update(callee.node for callee in callees if isinstance(callee, Function))
            if is_created(site) or any(isinstance(callee, Class) for callee in callees):
                for atom in facts.types.get(site, ()):
                    if isinstance(atom, Instance):
                        yield from self._of_object(atom, facts.path)

    def _of_object(self, instance: Instance, maker: str) -> Iterator[Entry]:
        """The entry points among an object's methods. `maker` is the file that makes it."""
        parts = [type_ for _, type_ in instance.given if is_telling(type_)]
        if (instance, maker) in self._objects or not (parts or instance.class_ in self._classes):
            return
        self._objects[instance, maker] = None
        instance.construction()  # which makes its parts, and may convert its methods
        home = instance.class_.body.path
        for base in instance.class_.lineage:
            if not isinstance(base, Class):
                continue
            for function, how in conversions(base.body):
                self._converted.add(function.node)
                method = as_method(function, base, instance) if function.node in base.body.definitions else function
                yield from (Entry(method, how, origin) for origin in ([home, maker] if parts else [home]))
            for named in map(single, base.body.definitions.values()):
                if isinstance(named, Function) and self._is_named(named) and named.node not in self._converted:
                    yield Entry(as_method(named, base, instance), DEFAULT, home)
        if forward := forward_of(instance):
            yield Entry(forward, DEFAULT, home)
        for part in (single(type_) for type_ in parts):  # the registry makes them with no call in the source
            if isinstance(part, Instance):
                yield from self._of_object(part, maker)


def _is_followed_anyway(function: Function) -> bool:
    """Whether it is a Layer's `forward` that defines nothing, so that a search would only infer it once more."""
    if function.node.name != "forward" or not (isinstance(function.owner, Class) and function.owner.is_layer):
        return False
    sites = scan(function.node, function.outer.program.names).sites.values()
    return not any(hasattr(site, "body") for bindings in sites for site in bindings)
