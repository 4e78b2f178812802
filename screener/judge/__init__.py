"""A run's measurements and a policy in, judgements out. Nothing here reads or stores."""
