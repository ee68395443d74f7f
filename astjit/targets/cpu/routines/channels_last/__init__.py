"""Convolutions with frozen weights, on images whose channels lie last in memory.

Vectors then run along the channels, so they are full however small a plane is, and no window needs a shuffle.
`layout` chooses among the `methods` for each convolution, `orders` carries the layout through the rest of the graph,
and `placing` has the routines write straight into a concatenation.
"""
