"""The passes for state that outlives the call: globals, imports and attributes."""

from collections.abc import Iterator

import gast

from astjit.analysis.scopes import mangle, names_in
from astjit.analysis.structure import parameters
from astjit.transformers.base import Transformer
from astjit.transformers.syntax import hook, is_hook, name, place, statement, view


class NonLocalState(Transformer):
    """Declares the globals that recorded code reads and writes, so that they are guarded before they are used.

    What is written is compared at the region's end, so every form of binding is covered. Closure variables are
    found the same way, from the function that is called.

    >>> show(NonLocalState, "global calls\\ncalls += 1\\ny = x * GAIN")
    rt.reads("GAIN", "calls")
    rt.writes("calls")
    global calls
    calls += 1
    y = x * GAIN
    """

    name = "state"

    def run(self, function: gast.FunctionDef) -> None:
        super().run(function)
        for block in [function] if self.facts.inline else self.facts.recordings:
            used, at = names_in(block.body), block.body[0]
            for kind, found in (("writes", used.written), ("reads", used.read | used.written)):
                stored = [mangle(n, self.facts.class_name) for n in sorted(found) if self.is_global(n)]
                if stored:
                    block.body.insert(0, statement(hook(kind, *stored, at=at)))

    def is_global(self, identifier: str) -> bool:
        return self.facts.scope.is_global(identifier) and not identifier.startswith("$") and identifier != "__class__"

    def visit_Import(self, node: gast.Import) -> list[gast.AST]:
        """Guard the entries of `sys.modules` that the import reads, since a module may be replaced later."""
        modules = {module for alias in node.names for module in (alias.name, alias.name.partition(".")[0])}
        return [statement(hook("imports", *sorted(modules), at=node)), node]

    def visit_ImportFrom(self, node: gast.ImportFrom) -> list[gast.AST]:
        """Also guard the attributes of the module that are imported, since they may be patched."""
        module = "." * node.level + (node.module or "")
        result = [statement(hook("imports", module, at=node)), node]
        for alias in node.names:
            target = name(alias.asname or alias.name, node, gast.Store)
            result.append(place(gast.Assign([target], hook("imported", module, alias.name, at=node), None), node))
        return result

    def visit_FunctionDef(self, node: gast.FunctionDef) -> list[gast.AST]:
        """Make constant what the annotations read, since they are not rewritten."""
        annotations = filter(None, [node.returns, *(parameter.annotation for parameter in parameters(node))])
        paths = [
            ".".join(mangle(part, self.facts.class_name) for part in path)
            for annotation in annotations
            for path in _dotted_names(annotation)
        ]
        return [*[statement(hook("annotates", *dict.fromkeys(paths), at=node))] * bool(paths), self.generic_visit(node)]

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_ClassDef(self, node: gast.ClassDef) -> list[gast.AST]:
        return [statement(hook("unconverted", "a class statement", at=node)), node]


def _dotted_names(node: gast.AST, attributes: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    if isinstance(node, gast.Name):
        yield node.id, *attributes
    elif isinstance(node, gast.Attribute):
        yield from _dotted_names(node.value, (node.attr, *attributes))
    else:
        for child in gast.iter_child_nodes(node):
            yield from _dotted_names(child)


class Attributes(Transformer):
    """Reads, writes and deletes attributes through a view of their owner, which guards reads and logs writes.

    Python's own syntax stays, and with it the order of evaluation and the mangling of private names.

    >>> show(Attributes, "self.last = self.head.weight")
    rt(self).last = rt(rt(self).head).weight
    """

    name = "attributes"

    def visit_Attribute(self, node: gast.Attribute) -> gast.AST:
        self.generic_visit(node)
        if not is_hook(node.value, "on", "numpy"):  # those read the attribute too
            node.value = view(node.value, at=node)
        return node

    def visit_With(self, node: gast.With) -> gast.With:
        """Show the recorder each manager, since `with` looks up two of its attributes and calls them."""
        self.generic_visit(node)
        for item in node.items:
            item.context_expr = hook("context", item.context_expr, at=item.context_expr)
        return node
