"""The CPU engine: the torch formulas, run block by block so that temporaries stay in the cache."""
