"""What every benchmark shares: its command line, rounds, tables and HTTP load."""
