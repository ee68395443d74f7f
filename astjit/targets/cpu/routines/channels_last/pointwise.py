"""A 1 x 1 convolution, as the linear layer that it is if its weight suits paired terms, and else by `direct`.

Trained convolutions often have dead channels, and so do not suit. Both routines read the same panels.
"""

from astjit.targets.cpu.routines.channels_last import direct
from astjit.targets.cpu.routines.code import Code, Pointer, compiled, round_up
from astjit.targets.cpu.routines.epilogue import LAYOUT_LENGTH, MOST_OPERANDS, Header
from astjit.targets.cpu.routines.products.matmul import Product


@compiled
def routine(code: Code, context: Pointer, buffers: Pointer, sizes: Pointer) -> None:
    """It takes what `direct` does, after the sizes of the product. That routine and `linear` end its context."""
    product, links = sizes.read(Product), len(direct.Links._fields)
    *_, layouts = direct.read_sizes(sizes + len(product))
    usual = buffers.follow(1, code.dtype)[round_up(product.columns, code.panel) * (product.depth + 1)]
    with code.when(usual.compare("eq", 0.0)):
        code.ret(code.invoke(context[links], context, buffers, sizes + len(product)))
    own = code.variable(0, len(product) + len(Header._fields) + (MOST_OPERANDS + 1) * LAYOUT_LENGTH)
    words = (layouts.read(Header).result + 1) * LAYOUT_LENGTH + len(Header._fields)
    code.copy(own.address, sizes.address, 8 * len(product))
    code.copy((own + len(product)).address, layouts.address, words * 8)
    code.ret(code.invoke(context[links + 1], context, buffers, own))
