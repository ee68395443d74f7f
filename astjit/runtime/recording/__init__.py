"""One recording: an eager run that leaves behind a graph, the guards it relied on and a journal of its effects."""
