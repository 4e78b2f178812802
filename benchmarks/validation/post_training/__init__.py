"""Real TRL runs of SFT, DPO and GRPO, labelled by what they generate."""
