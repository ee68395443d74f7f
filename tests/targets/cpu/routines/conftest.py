import paddle
import pytest

from astjit.targets.cpu import routines as package


@pytest.fixture
def routines(monkeypatch):
    """The names of the routines chosen so far."""
    names = []
    select_routines = package.select_routines

    def spy(graph, frozen):
        selected = select_routines(graph, frozen)
        names.extend(node.target.name for node in selected.nodes() if node.op == "library")
        return selected

    monkeypatch.setattr(package, "select_routines", spy)
    paddle.seed(0)
    return names
