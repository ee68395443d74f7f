"""What rewritten code calls: regions, the recorder, guards, the journal and the operand check."""
