"""Child processes that do the work which hostile input can make endless or huge."""
