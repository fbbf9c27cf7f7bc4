"""The limits page: every limit in force, read from the code that enforces it."""
