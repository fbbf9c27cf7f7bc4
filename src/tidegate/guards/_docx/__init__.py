"""The .docx guard. `guard` runs in the caller; the rest runs in a child process."""
