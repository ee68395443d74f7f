"""`astjit.explain`: what became of a target's code, as data, as text and as a page."""
