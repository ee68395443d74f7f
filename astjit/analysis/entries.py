"""The functions of a scope, and which of them are converted: by a decorator, by a call, or as a Layer's `forward`."""

from collections.abc import Iterator
from dataclasses import replace

from astjit.analysis.inference.definitions import Class, Converter, Instance, called_function
from astjit.analysis.inference.expressions import converted, converter
from astjit.analysis.inference.lattice import TENSOR, UNKNOWN, Array, Made, Type, only, single
from astjit.analysis.inference.signatures import presumed_parameters
from astjit.analysis.inference.whole_program import Facts, Function
from astjit.analysis.structure import parameters

DEFAULT = Converter(to_static=False, full_graph=False)


def infer_converted(function: Function, how: Converter = DEFAULT) -> Facts | None:
    """The facts of a function that is given tensors."""
    program, types = function.outer.program, presumed_parameters(function)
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
            yield as_method(definition, owner, Instance(owner)) if owner else definition


def conversions(scope: Facts) -> Iterator[tuple[Function, Converter]]:
    """The functions that the decorators and calls in a scope's own statements convert."""
    for callee, arguments in list(scope.applications.values()):
        if how := converter(single(callee), arguments):
            yield from ((function, how) for function in targets(converted(arguments) or UNKNOWN))


def targets(callee: Type) -> Iterator[Function]:
    """The user's functions that a call runs: itself, its `forward`, or those of the Layers in a container."""
    for atom in callee:
        if isinstance(atom, Made):
            yield from targets(atom.parts)
        elif function := called_function(atom):
            yield function


def forward_of(layer: Instance) -> Function | None:
    """The `forward` of an object, if it is a Layer and that is not marked eager."""
    class_ = layer.class_
    if not class_.is_layer:
        return None
    found = single(class_.member("forward", only(layer)))
    if not isinstance(found, Function):  # it is behind a decorator that inference cannot see through
        methods = (method for method in functions(class_.body, class_) if method.owner is class_)
        found = next((as_method(one, class_, layer) for one in methods if one.node.name == "forward"), None)
    return found if found and not found.eager else None


def as_method(function: Function, owner: Class, instance: Instance) -> Function:
    """A function in the body of `owner`, as it is called on an object."""
    decorators = {getattr(node, "id", "") for node in getattr(function.node, "decorator_list", ())}
    receiver = instance.class_ if "classmethod" in decorators else instance
    return replace(function, receiver=None if "staticmethod" in decorators else only(receiver), owner=owner)
