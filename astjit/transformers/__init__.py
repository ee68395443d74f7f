"""The passes that rewrite a function into calls on the run time. Nothing here imports Paddle."""

from astjit.transformers.display import unparse
from astjit.transformers.rewriting import PASSES, Rewritten, Unconvertible, rewrite

__all__ = ["PASSES", "Rewritten", "Unconvertible", "rewrite", "unparse"]
