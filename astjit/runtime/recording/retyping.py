"""A write that changes a tensor's type, as by giving it a history, where another Value may be that very tensor.

A join's parameter or an item of a followed list may be, on this run or on another, and would keep the old type.
"""

from typing import Any

from astjit.ir.graph import Value
from astjit.ir.rewrite import is_tensor
from astjit.passes.lists import item_of
from astjit.runtime.recording import joins, lists
from astjit.runtime.recording.recorder import Recorder


def require_one_value(recorder: Recorder, tensor: Any) -> None:
    """Give up the joins and the lists that could hand this tensor on."""
    value = recorder.value_of(tensor)
    is_new = value in joins.new_tensors(recorder.trace.since_last_jump(), with_views=False)

    def may_be(other: Value) -> bool:
        ours, its = value.tensor, other.tensor
        return not is_new and (ours.dtype, len(ours.shape)) == (its.dtype, len(its.shape))

    params = (param for join in dict.fromkeys(recorder.trace.joins) for param in join.params)
    recorder.lineage.claim(*filter(may_be, filter(is_tensor, params)))
    for known in recorder.gathering.lists.values():
        is_in_reach = recorder.lineage.shares_input(value) or not recorder.outside.entry(known.items)
        if (is_in_reach and may_be(item_of(known.value))) or any(item is tensor for item in known.items):
            lists.give_up(recorder, known)
