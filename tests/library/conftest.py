import paddle
import pytest

from astjit.backends.native import library


@pytest.fixture
def routines(monkeypatch):
    """The names of the routines chosen so far."""
    names = []
    select_routines = library.select_routines

    def spy(graph, frozen):
        selected = select_routines(graph, frozen)
        names.extend(node.target.name for node in selected.nodes() if node.op == "library")
        return selected

    monkeypatch.setattr(library, "select_routines", spy)
    paddle.seed(0)
    return names
