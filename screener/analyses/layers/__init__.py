"""`screener layers`: which states make the best retrieval keys."""
