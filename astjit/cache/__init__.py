"""What one process keeps for the next: bytes in `store`, and on top of it the results of pure work in `requests`."""
