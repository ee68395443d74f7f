"""`optimizer.step()` as one native call, which works in place on Paddle's own parameters and accumulators."""

from astjit.runtime.optimizers.step import fused_steps, in_place_of

__all__ = ["fused_steps", "in_place_of"]
