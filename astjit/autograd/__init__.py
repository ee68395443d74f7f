"""Differentiating a graph, and joining the result to Paddle's autograd."""
