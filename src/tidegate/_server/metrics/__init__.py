"""`/metrics`: what each worker counts, summed over a node, and gauges from the database."""
