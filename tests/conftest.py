import os
import tempfile

import paddle
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=2000, derandomize=False)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

# Machine code made by tests stays out of the user's own cache.
_cache = tempfile.TemporaryDirectory(prefix="astjit-tests-")
os.environ.setdefault("ASTJIT_CACHE_DIR", _cache.name)


def _requires_grad_(tensor):
    tensor.stop_gradient = False
    return tensor


if not hasattr(paddle.Tensor, "requires_grad_"):  # new in Paddle 3.3
    paddle.Tensor.requires_grad_ = _requires_grad_
