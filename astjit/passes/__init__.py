"""Passes from graph to graph: purify, cut into segments, lower and simplify."""
