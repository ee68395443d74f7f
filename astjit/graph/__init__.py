"""The typed graph IR and the passes over it."""
