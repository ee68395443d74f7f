"""The functions of a file, and which of them are converted: by a decorator, by a call, or as a Layer's `forward`."""

from collections.abc import Iterator
from dataclasses import replace

from astjit.analysis.inference.definitions import Class, Converter, Instance, called_function
from astjit.analysis.inference.expressions import converted, converter
from astjit.analysis.inference.lattice import TENSOR, UNKNOWN, Arguments, Array, Made, Type, only, single
from astjit.analysis.inference.names import scan
from astjit.analysis.inference.presumptions import presume_tensors
from astjit.analysis.inference.program import Facts, Function, matched
from astjit.analysis.scopes import parameters

DEFAULT = Converter(to_static=False, full_graph=False)

Entry = tuple[Function, Converter]


def infer_converted(function: Function, how: Converter = DEFAULT) -> Facts | None:
    """The facts of a function that is given tensors."""
    program = function.outer.program
    types = presume_tensors(function, scan(function.node, program.names), matched(function, Arguments(open=True)))
    facts = program.infer(function, types)
    if facts and how.to_static:  # it turns array arguments into tensors
        names = (name for name in parameters(function.node) if any(isinstance(a, Array) for a in facts.types[name]))
        return program.infer(function, types | {name.id: TENSOR for name in names})
    return facts


def functions(scope: Facts, owner: Class | None = None) -> Iterator[Function]:
    """The functions that a scope defines, with the methods of its classes, but not what those functions define."""
    for definition in map(single, list(scope.definitions.values())):
        if isinstance(definition, Class):
            yield from functions(definition.body, definition)
        elif isinstance(definition, Function):
            yield _as_member(definition, owner)


def entries(scope: Facts, owner: Class | None = None, *, search: bool = True) -> Iterator[Entry]:
    """The converted functions in and below a scope. Without `search`, functions are searched only for classes."""
    program = scope.program
    for callee, arguments in list(scope.applications.values()):
        if how := converter(single(callee), arguments):
            for function in targets(converted(arguments) or UNKNOWN):
                yield _as_member(function, owner if function.node in scope.definitions else None), how
    for definition in map(single, list(scope.definitions.values())):
        if isinstance(definition, Class):
            yield from entries(definition.body, definition, search=search)
            yield from _forward(definition)
        elif isinstance(definition, Function) and (search or scan(definition.node, program.names).defines_classes):
            inner = program.infer_alone(_as_member(definition, owner))
            yield from entries(inner, search=search) if inner else ()


def targets(callee: Type) -> Iterator[Function]:
    """The user's functions that a call runs: itself, its `forward`, or those of the Layers in a container."""
    for atom in callee:
        if isinstance(atom, Made):
            yield from targets(atom.parts)
        elif function := called_function(atom):
            yield function


def _forward(class_: Class) -> Iterator[Entry]:
    if not class_.is_layer:
        return
    found = single(class_.member("forward", only(Instance(class_))))
    if not isinstance(found, Function):  # it is behind a decorator that inference cannot see through
        methods = (method for method in functions(class_.body, class_) if method.owner is class_)
        found = next((method for method in methods if method.node.name == "forward"), None)
    if found and not found.eager:
        yield found, DEFAULT


def _as_member(function: Function, owner: Class | None) -> Function:
    if owner is None:
        return function
    decorators = {getattr(node, "id", "") for node in getattr(function.node, "decorator_list", ())}
    receiver = None if "staticmethod" in decorators else only(owner if "classmethod" in decorators else Instance(owner))
    return replace(function, receiver=receiver, owner=owner)
