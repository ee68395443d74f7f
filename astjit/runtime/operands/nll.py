"""A safe `nll_loss`. Its kernel writes outside its result on ordinary input, so refusing would be no cure."""

from typing import Any

import paddle

from astjit.bridge.paddle_api import own_functional as F


def nll_loss(
    input: Any, label: Any, weight: Any = None, ignore_index: int = -100, reduction: str = "mean", name: Any = None
) -> Any:
    """Reduce apart if a label is ignored: the kernel stores a zero at its position, even in a result of one number."""
    if reduction not in ("mean", "sum") or not isinstance(label, paddle.Tensor) or ignore_index not in label.numpy():
        return F.nll_loss(input, label, weight, ignore_index, reduction, name)
    total = F.nll_loss(input, label, weight, ignore_index, "none", name).sum()
    if reduction == "sum":
        return total
    counted = label[label != ignore_index]
    divisor = counted.shape[0] if weight is None else weight.detach()[counted].sum().item()
    return total / divisor if divisor else total
