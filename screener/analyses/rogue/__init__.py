"""`screener rogue`: the dimensions that rule each layer's cosines."""
