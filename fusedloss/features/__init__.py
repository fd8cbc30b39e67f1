"""What is built on the plain losses: tails, the adaptive loss and process groups."""
