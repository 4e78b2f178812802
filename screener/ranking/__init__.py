"""One-off leaderboards: find the checkpoints, screen them, order them and test the order."""
