"""Files that people write by hand or export from other tools."""
