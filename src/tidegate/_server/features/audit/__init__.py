"""Each workspace's hash chain of control changes."""
