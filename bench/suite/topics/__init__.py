"""One file for each part of the library, with its cases, rivals and targets. `cvar.py` is a short one to copy."""
