"""`screener demo`: a short real run that goes wrong, under watch."""
