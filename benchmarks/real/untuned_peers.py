"""The entries of `untuned.py` on the runtimes of `vision_peers.py`."""

import functools

import vision_peers

peer = functools.partial(vision_peers.peer, suite="untuned")
