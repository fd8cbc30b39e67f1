"""Losses on an engine: which jobs a problem needs, and the autograd functions that run them."""
