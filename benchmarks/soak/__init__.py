"""Two nodes under traffic and faults, and a checker for what they promised."""
