"""The forward pass on reference text."""
