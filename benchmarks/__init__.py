"""Tidegate beside its peers. Run `benchmarks/setup` once, then `python -m benchmarks.<name>`."""
