"""3 x 3 convolutions and both their gradients by Winograd's F(4 x 4, 3 x 3), with live weights and NCHW images.

That takes 36 multiplications for 16 results, in place of 144. A tile is transposed on its way in and out, so that
vectors run along the channels. The scheme subtracts, so each routine looks at what it has computed (`doubting.py`), and
may have the direct routine do all the work again. That one takes the same arguments, and comes last in the context.
"""
