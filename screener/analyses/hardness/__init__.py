"""`screener hardness`: which examples a model finds hard."""
