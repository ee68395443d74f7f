import paddle
import pytest

from astjit.targets.cpu.routines import selection


@pytest.fixture
def routines(monkeypatch):
    """The names of the routines chosen so far."""
    names = []
    select_routines = selection.select_routines

    def spy(*arguments):
        selected = select_routines(*arguments)
        names.extend(node.kwargs["routine"].name for node in selected[0].nodes() if node.op == "routine")
        return selected

    monkeypatch.setattr(selection, "select_routines", spy)
    paddle.seed(0)
    return names
