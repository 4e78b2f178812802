"""From a checkpoint's tensors to facts about it. Nothing here judges or stores."""
