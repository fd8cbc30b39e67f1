"""What can be learned about the kernels with no GPU: their machine code, their traffic and their Python time."""
