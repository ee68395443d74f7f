"""Facts about source code. Nothing here changes a tree, runs user code or imports Paddle."""
