"""Decides on HTTP requests. Every adapter drives the one `Enforcer`, which does no I/O."""
