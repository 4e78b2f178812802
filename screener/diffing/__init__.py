"""What changed between two checkpoints: settings, tensors, predictions and findings."""
