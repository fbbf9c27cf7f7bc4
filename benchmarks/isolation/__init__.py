"""One workspace misbehaves, while another keeps checking a limit that it has spent."""
