"""What runs a graph: machine code for the CPU, or calls of Paddle on any device."""
