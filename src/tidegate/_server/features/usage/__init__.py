"""Allowed and denied calls, kept as rollups."""
