"""Trainers' own tensor names and settings, in transformers' terms."""
