"""The graph as plain data: its types, sizes and primitives, its text and its verifier. It imports no Paddle."""
