"""Renders a checkpoint's chat template, without torch."""
