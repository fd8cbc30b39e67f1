"""The descriptions of a call: its inputs, the problem that they pose, and the jobs that solve it."""
