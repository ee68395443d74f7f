"""Matrix products, convolutions and pooling: routines that generated code calls, and the pass that chooses them."""
