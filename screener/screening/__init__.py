"""The one path from a checkpoint to a stored judgement."""
