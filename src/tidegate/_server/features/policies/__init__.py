"""Each project's policy."""
