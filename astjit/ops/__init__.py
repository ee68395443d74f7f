"""The operation table. It is keyed by name and imports no Paddle."""

from astjit.ops import catalogue, numpy_catalogue  # noqa: F401  (they fill the table)
from astjit.ops.registry import TABLE, Op

__all__ = ["TABLE", "Op"]
