"""The rows of the operation table, grouped by their effects."""

from collections.abc import Mapping, Sequence
from typing import Any

from astjit.ops.table import declare, first

declare("operator", "add sub mul truediv matmul neg pos abs invert and_ or_ xor lshift rshift eq ne lt le gt ge")
declare("operator", "floordiv mod pow", fallible=True)
declare("operator", "getitem", view=True, fallible=True)
declare("operator", "setitem", writes=first, fallible=True)

declare("Tensor", "clone cpu")
declare("Tensor", "detach T mT contiguous astype", view=True)
declare("Tensor", "set_stop_gradient", writes=first)

declare(
    "paddle",
    """abs add all amax amin any argmax argmin argsort assign bmm ceil clip concat cos cumsum divide equal erf exp expm1
    flip floor fmax fmin full_like greater_equal greater_than isfinite isinf isnan less_equal less_than log log1p
    logical_and logical_not logical_or logsumexp matmul max maximum mean min minimum multiply nan_to_num not_equal
    ones_like pow prod reciprocal roll round rsqrt scale sign sin sort sqrt square stack std subtract sum tanh
    to_tensor tril triu var where zeros_like""",
)
declare("paddle", "cast chunk flatten split squeeze t transpose unbind unsqueeze", view=True)
declare("paddle", "reshape expand broadcast_to", view=True, sized_by=(1, "shape"))
declare("paddle", "zeros ones full", sized_by=(0, "shape"))
declare("paddle", "arange linspace nonzero masked_select unique", sized_by_values=True)
declare("paddle", "gather index_select take_along_axis", fallible=True)
declare("paddle", "rand randn uniform", random=True, sized_by=(0, "shape"))
declare("paddle", "add_ scale_ clip_", writes=first)

declare(
    "F",
    """adaptive_avg_pool2d avg_pool2d conv2d conv2d_transpose gelu hardsigmoid hardswish layer_norm leaky_relu linear
    log_softmax max_pool2d mse_loss relu relu6 sigmoid silu softmax softplus""",
)
declare("F", "embedding cross_entropy one_hot", fallible=True)
declare("F", "dropout", random=True)


def _running_statistics(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
    named = dict(zip(("x", "running_mean", "running_var", "weight", "bias", "training"), args)) | dict(kwargs)
    frozen = named.get("use_global_stats")
    updates = named.get("training", False) if frozen is None else not frozen
    return [named["running_mean"], named["running_var"]] if updates else []


declare("F", "batch_norm", writes=_running_statistics)
