"""Writes a captured graph as a standard Paddle static model."""
