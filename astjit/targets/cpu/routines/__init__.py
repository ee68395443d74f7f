"""Routines for the heavy operations, which generated code calls, and the passes that choose them.

Each family has a package: `products`, `attention`, `lookups`, and for convolutions and pooling `channels_first` and
`channels_last`, which share the schemes in `winograd`. Beside them lies what they have in common:

- for choosing: `selection` runs `canonical`, `packing`, `choices` and `absorption`, which edit through `editor`;
- for writing code: `code`, `epilogue`, `tiles` and `transposing`;
- for packed weights: `pages`.
"""
