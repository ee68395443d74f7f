"""Writing LLVM IR, and making machine code of it."""
