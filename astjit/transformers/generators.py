"""The pass for generators."""

import gast

from astjit.transformers.base import Transformer, is_asynchronous
from astjit.transformers.syntax import hook


class Generators(Transformer):
    """Shows the recorder what `yield from` iterates. A generator stays a real one, lazy and with all its methods.

    One that is made and consumed in a region runs its rewritten body under the recorder, and so fuses with its
    consumer. In any other, each `yield` is an eager statement.

    >>> show(Generators, "count = yield from rows")
    count = yield from rt.iterable(rows)
    """

    name = "generators"

    def visit_YieldFrom(self, node: gast.YieldFrom) -> gast.AST:
        node.value = hook("iterable", self.visit(node.value), at=node.value)
        return node

    def visit_GeneratorExp(self, node: gast.GeneratorExp) -> gast.AST:
        if is_asynchronous(node):
            return hook("unconverted", "an asynchronous generator", node, at=node)
        return self.generic_visit(node)
