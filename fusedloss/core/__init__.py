"""What every layer uses: types, checks of single arguments, probes of torch, and arithmetic."""
