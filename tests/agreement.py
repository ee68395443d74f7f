"""Comparing a compiled function with eager, and seeing that it really was compiled."""

import itertools
import linecache

import paddle
from harness import difference, outcome, snapshot

import astjit
from astjit.runtime.api import compiled_of

_numbers = itertools.count()


def regions(compiled):
    paths = compiled_of(compiled).root.walk()
    return [region for path in paths for partition in path.partitions.values() for region in partition.regions]


def variants(compiled):
    return [variant for region in regions(compiled) for variant in region.variants]


def recordings(compiled):
    return sum(region.recordings for region in regions(compiled))


def assert_same(want, got):
    assert difference(snapshot(want), snapshot(got)) is None


def agree(function, *calls, rounds=4, **options):
    """Every call matches eager in every round, and the last round is replayed without a recording."""
    compiled = astjit.compile(function, **{"full_graph": True, **options})
    for _ in range(rounds):
        before = recordings(compiled)
        for arguments in calls:
            assert_same(outcome(function, *arguments), outcome(compiled, *arguments))
    assert recordings(compiled) == before
    assert is_compiled(compiled)
    return compiled


def load(text, **names):
    """Run source text as a module whose functions have source."""
    path = f"<generated {next(_numbers)}>"
    linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
    namespace = {"__name__": "generated", "paddle": paddle, **names}
    exec(compile(text, path, "exec"), namespace)
    return namespace


def is_compiled(compiled):
    """Whether a graph has been compiled, be it only to Paddle calls."""
    return any(variant.executable for variant in variants(compiled))


def ran_natively(compiled):
    return any(variant.executable and variant.executable.plan.native_calls for variant in variants(compiled))


def native_calls(compiled):
    return sum(variant.executable.plan.native_calls for variant in variants(compiled) if variant.executable)
