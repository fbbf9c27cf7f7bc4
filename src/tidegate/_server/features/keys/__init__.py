"""Tenants' API keys."""
