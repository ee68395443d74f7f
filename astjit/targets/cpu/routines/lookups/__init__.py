"""Routines in which data decides what is read: `blending`, `sorting` and `suppression`. `calls` is their pass."""
