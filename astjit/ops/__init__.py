"""The operation table. It is keyed by name and imports no Paddle."""

from astjit.ops import catalogue  # noqa: F401  (fills the table)
from astjit.ops.table import TABLE, Op

__all__ = ["TABLE", "Op"]
