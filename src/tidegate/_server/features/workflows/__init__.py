"""Tenants' HTTP targets, and the runs that are admitted, recorded and dispatched to them."""
