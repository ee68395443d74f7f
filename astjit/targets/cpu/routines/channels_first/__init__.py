"""Convolutions, pooling and their gradients, on images in Paddle's order (NCHW) and with weights as they lie.

`sliding` and `weight_gradient` take any of the `windows`, on the copy that `staging` makes. `winograd` stands in for
them at 3 x 3, and `unfolding` makes a product instead, by way of `folding`. A window within one channel is one of the
`stencils`, of which `rolling` computes the common ones with no copy. `pooling` chooses between those and `boxes`.
"""
