"""Code that reads its frame finds every local there, although a replayed region binds only those that are needed."""

import builtins
import sys

import paddle
import pytest
from agreement import agree


def smooth(x):
    return paddle.tanh(x) * 2 + 1


def evaluates_in_no_namespace(x, namespace=None):
    y = smooth(x)  # noqa: F841
    return eval("x + y", namespace)


def evaluates_in_a_loop(x):
    seen = []
    for index in range(3):
        if index:
            y = smooth(x * index)  # noqa: F841
        seen.append(eval("y if index else x", None, None))
    return seen


def names_the_module_of_the_builtins(x):
    y = smooth(x)  # noqa: F841
    return builtins.eval("y"), sorted(builtins.locals())


def asks_its_frame(x):
    y = smooth(x)  # noqa: F841
    return sys._getframe().f_locals["y"]


@pytest.mark.parametrize(
    "function", [evaluates_in_no_namespace, evaluates_in_a_loop, names_the_module_of_the_builtins, asks_its_frame]
)
def test_a_local_that_no_name_reads_is_there(function):
    agree(function, (paddle.ones([3]),), full_graph=False)
