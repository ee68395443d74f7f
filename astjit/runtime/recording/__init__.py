"""One recording: an eager run that leaves behind a graph, the guards that it relied on and its effects."""
