"""Running a graph as calls of Paddle and NumPy."""
