"""Everything between the public names and the kernels. Nothing here is public."""
