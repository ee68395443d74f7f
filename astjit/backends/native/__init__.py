"""A fusing compiler from graphs of primitives to machine code."""
