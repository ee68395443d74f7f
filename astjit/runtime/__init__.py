"""What rewritten code calls: regions, the recorder and its models, guards, and the operand check."""
