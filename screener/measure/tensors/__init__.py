"""Every tensor's values, read once."""
