import gast
import pytest

from astjit.analysis.cfg import control_flow
from astjit.analysis.live_names import Liveness
from astjit.analysis.scopes import mangle, scope_of


def at_marker(body):
    """The live and the possibly unbound locals where `HERE` stands."""
    function = gast.parse("def f(p):\n" + "".join(f"    {line}\n" for line in body.split("|"))).body[0]
    scope, flow = scope_of(function), control_flow(function)
    liveness = Liveness(flow, scope)
    here = next(node for node in flow.spans if getattr(getattr(node, "value", None), "id", "") == "HERE")
    point = flow.spans[here].entry
    live = {name for name in scope.local if liveness.is_live(name, point)}
    return live, {name for name in live if liveness.may_be_unbound(name, point)}


@pytest.mark.parametrize(
    ("body", "live", "unbound"),
    [
        ("a = 1|b = 2|HERE|b = 3|return a + b", "a", ""),
        ("if p:|    a = 1|HERE|return a", "a", "a"),
        ("a = 0|while p:|    b = a|    HERE|    a = b|return 0", "b p", ""),
        ("for i in p:|    pass|HERE|return i", "i", "i"),
        ("a = 0|try:|    HERE|    a = g()|except E:|    return a", "a", ""),
        ("a = 0|try:|    HERE|    return 1|finally:|    g(a)", "a", ""),
        ("with p:|    a = g()|HERE|return a", "a", "a"),
        ("a = 0|HERE|p and (a := 1)|return a", "a p", ""),
        ("a = 0|g = lambda: a|HERE|a = 1", "a", ""),
        ("a = 0|HERE|return [a for a in p]", "p", ""),
        ("match p:|    case None: pass|    case [a]: pass|HERE|return a", "a", "a"),
        ("a = 0|while True:|    HERE|    if p: break|else:|    a = 1|return a", "a p", ""),
    ],
)
def test_liveness(body, live, unbound):
    assert at_marker(body) == (set(live.split()), set(unbound.split()))


def test_scope_sorts_names_by_where_they_live():
    function = gast.parse("def f(p):\n global g\n nonlocal n\n g = n = a = 1\n return (a + p for _ in q)").body[0]
    scope = scope_of(function, free=["q"])
    assert (scope.local, scope.captured, scope.free) == ({"p", "a"}, {"p", "a"}, {"n", "q"})
    assert scope.is_global("g")


def test_private_names_are_mangled():
    assert [mangle(name, "_Net") for name in ("__gain", "__len__", "_x")] == ["_Net__gain", "__len__", "_x"]
