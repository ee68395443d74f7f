"""Fusing primitives into loop nests."""
