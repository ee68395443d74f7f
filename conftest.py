import pytest
from pass_examples import show


@pytest.fixture(autouse=True)
def _show_in_doctests(doctest_namespace):
    doctest_namespace["show"] = show
