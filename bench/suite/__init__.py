"""The benchmark suite: fusedloss beside its rivals, held against the targets."""
