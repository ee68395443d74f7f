"""Type inference: which expressions are tensors, NumPy arrays, NumPy numbers, Python scalars or containers of those.

It is an abstract interpretation of the syntax tree, and what it cannot prove is *unknown*. It takes for granted only
that annotations are true, that arrays hold numbers, that nobody patches or overrides NumPy and Paddle, and that a
module's globals and a class's attributes get their types from that module and that class.
"""
