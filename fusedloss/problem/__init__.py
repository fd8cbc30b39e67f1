"""The descriptions of a call: its inputs, the problem that they pose, its shards, and the jobs that solve it."""
