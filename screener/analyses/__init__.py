"""Analyses of one model: rogue dimensions, hard examples and retrieval layers."""
