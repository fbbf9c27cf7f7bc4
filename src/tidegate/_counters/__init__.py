"""Counter stores: where checks are decided."""
