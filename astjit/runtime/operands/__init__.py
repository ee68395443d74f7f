"""The operand check: the last thing between compiled code and a Paddle call that would kill the process."""

from astjit.runtime.operands.checked_calls import checked, checked_method, checked_node, quickened

__all__ = ["checked", "checked_method", "checked_node", "quickened"]
