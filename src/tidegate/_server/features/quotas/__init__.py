"""Quotas and credits: their durable books, grants, status and statements."""
