"""Policy packs: loading, checking and evaluating their rules."""
