"""Attention as one routine: `finding` is the pass, `blocked` takes any number of queries, and `decoding` a few."""
