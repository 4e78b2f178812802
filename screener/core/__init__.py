"""Plain types, settings and errors, which every other package may use."""
