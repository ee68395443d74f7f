import dataclasses
import os
import tempfile
import threading

import paddle
import pytest
from hypothesis import HealthCheck, settings

import astjit
from astjit import cores
from astjit.cache import requests
from astjit.compiler import frozen
from astjit.export import exporting
from astjit.ir import verify
from astjit.runtime.recording import sharing
from astjit.targets.cpu.llvm import target

settings.register_profile(
    "quick", max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=2000, derandomize=False)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

verify.checks_passes = True

# Tests neither read nor fill the user's own cache. In this process they share only machine code, which is found by its
# text: a plan is found by its graph, and would hide what a test has replaced in the compiler.
requests.is_enabled = False
_cache = tempfile.TemporaryDirectory(prefix="astjit-tests-")
os.environ["ASTJIT_CACHE_DIR"] = _cache.name


@pytest.fixture(autouse=True, scope="session")
def _poisoned():
    """Idle lanes, scratch, arenas and fresh results hold NaN in every test that does not name a CPU of its own."""
    with target.targeting(dataclasses.replace(target.host(), poisons=True)):
        yield


@pytest.fixture(autouse=True)
def _grad_mode_restored():
    """A graph that a test runs by itself ends in the grad mode that it was compiled for."""
    with paddle.set_grad_enabled(paddle.is_grad_enabled()):
        yield


@pytest.fixture(autouse=True)
def _without_onnx(monkeypatch):
    """Where paddle2onnx is installed, every export would try it, and wait for a new process after each abort."""
    monkeypatch.setattr(exporting, "has_onnx", lambda: False)


@pytest.fixture
def serving():
    """No gradients, a fixed seed, and no weight packed yet."""
    paddle.seed(0)
    frozen.forget_packed_weights()
    with paddle.no_grad():
        yield


@pytest.fixture
def threads(monkeypatch):
    """`astjit.set_num_threads`, until the test ends."""
    monkeypatch.setattr(cores.chosen, "value", 0)
    return astjit.set_num_threads


@pytest.fixture
def alone(monkeypatch):
    """The test runner may have threads of its own."""
    others, count = threading.active_count() - 1, threading.active_count
    monkeypatch.setattr(threading, "active_count", lambda: count() - others)
    main = threading.current_thread()
    monkeypatch.setattr(threading, "main_thread", lambda: main)
    assert sharing.is_alone()


def _requires_grad_(tensor):
    tensor.stop_gradient = False
    return tensor


if not hasattr(paddle.Tensor, "requires_grad_"):  # new in Paddle 3.3
    paddle.Tensor.requires_grad_ = _requires_grad_


# Parts of the ids of tests that cannot pass on Paddle 3.2, and why.
ON_PADDLE_3_2 = {
    "the call is new in Paddle 3.3": [
        *("paddle.greater(x", "other=y", "x.clamp(", "split_with_sizes([", "F.swiglu", "x.gather(1,", "x.gather(dim"),
        *("F.scaled_dot_product_attention(heads", "F.dropout-f(3, 4), 0.5, None, True, True"),
        *("new_weights[out into a view", "each_spelling_is_one_routine[causal"),
        "test_hooks_that_come_and_go[options1",
    ],
    "gradients across dtypes stay in Paddle": ["test_native_gradient_is_eagers[cast"],
    "the step matches eager, but is fused": ["test_a_strided_parameter_is_left_to_paddle"],
    "Paddle 3.2 cannot pickle a parameter": [
        "own_settings[pickled",
        "test_new_pickles_name",
        "test_outermost.py::test_the_layer_is_left_as_it_was",
        "test_copies_and_pickles_keep_it",
        "test_a_pickled_method_keeps_it",
        "unchanged_script_the_same_results",
    ],
    "the call stays in Paddle": [
        "test_grid_sample['nearest",
        "test_the_nearest_pixels",
        "places, 'nearest",
        "[nearest_grid",
    ],
    "a new `.data` changes more than the values": ["uses_the_new_weights[data"],
    "Paddle 3.2 cannot save this model": ["test_export.py::test_sizes_that_depend_on_values"],
}


def pytest_collection_modifyitems(items):
    for reason, parts in ON_PADDLE_3_2.items() if paddle.__version__.startswith("3.2.") else ():
        for item in items:
            if any(part in item.nodeid for part in parts):
                item.add_marker(pytest.mark.xfail(reason=reason))
