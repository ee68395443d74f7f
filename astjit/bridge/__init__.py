"""The only code that touches Paddle's private interfaces."""
