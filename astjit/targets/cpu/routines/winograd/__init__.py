"""What Winograd's convolution needs for images in either order: its `schemes`, and the `runs` of its tiles."""
